//! Identifies the namespaces of shmwarden and of other processes.

use std::os::fd::AsFd;
use std::sync::LazyLock;

use rustix::fs::CWD;

use super::sys;

/// The kernel gives its initial namespaces fixed numbers.
const INITIAL_PID_NAMESPACE: u32 = 0xefff_fffc;
const INITIAL_USER_NAMESPACE: u32 = 0xefff_fffd;

/// The number in a link such as `/proc/self/ns/pid`.
pub fn id(at: impl AsFd, link: impl rustix::path::Arg) -> Option<u32> {
    let target = rustix::fs::readlinkat(at, link, Vec::new()).ok()?;
    let number = target.as_bytes().split(|&byte| byte == b'[').nth(1)?;
    sys::leading_number(number)?.try_into().ok()
}

/// Whether /proc shows this process's own PID namespace.
pub fn proc_is_own() -> bool {
    static IS_OWN: LazyLock<bool> = LazyLock::new(|| {
        let status = std::fs::read("/proc/self/status").unwrap_or_default();
        sys::line_after(&status, "NStgid:").is_some_and(|pids| sys::words(pids).count() == 1)
    });
    *IS_OWN
}

pub fn own_pid_namespace() -> Option<u32> {
    id(CWD, c"/proc/self/ns/pid")
}

/// `None` before Linux 5.6, which has no time namespaces.
pub fn own_time_namespace() -> Option<u32> {
    id(CWD, c"/proc/self/ns/time")
}

/// Inside a user namespace, capabilities and ids give no rights over the node.
pub fn is_in_user_namespace() -> bool {
    id(CWD, c"/proc/self/ns/user").is_some_and(|namespace| namespace != INITIAL_USER_NAMESPACE)
}

/// Whether shmwarden and its /proc are both in the initial PID namespace.
pub fn is_whole_node() -> bool {
    proc_is_own() && own_pid_namespace() == Some(INITIAL_PID_NAMESPACE)
}
