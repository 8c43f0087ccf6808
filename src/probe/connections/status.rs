//! Reads a process's credentials and state from `status`, which every user may read.

use std::io;
use std::ops::RangeInclusive;
use std::sync::LazyLock;

use nix::libc::{SIGINT, SIGTERM};
use rustix::fs::CWD;

use crate::model::{Termination, Uid};
use crate::probe::proc::ProcessFolder;
use crate::probe::sys::{self, leading_number, line_after, number_after, words};

const EVERY_UID: RangeInclusive<Uid> = 0..=Uid::MAX;

#[derive(Debug, PartialEq)]
pub struct Status {
    /// The users that the process runs as, can become, or can override with a capability.
    pub uids: Vec<RangeInclusive<Uid>>,
    pub is_asleep: bool,
    pub termination: Termination,
    pub code_bytes: u64,
}

impl Status {
    /// Fails with ESRCH if `status` has no memory fields, as for a zombie or a process that is exiting.
    pub fn read(process: &ProcessFolder) -> io::Result<Self> {
        static OWN_UID_MAP: LazyLock<Option<Vec<u8>>> =
            LazyLock::new(|| sys::read_all(CWD, c"/proc/self/uid_map").ok());
        // For a process in shmwarden's own user namespace, uid_map shows the parent namespace's uids, not the uids that
        // shmwarden sees. Ignore such a map.
        let foreign_uid_map =
            || sys::read_all(process, c"uid_map").ok().filter(|map| OWN_UID_MAP.as_ref() != Some(map));
        Self::parse(&sys::read_all(process, c"status")?, foreign_uid_map).ok_or(rustix::io::Errno::SRCH.into())
    }

    fn parse(text: &[u8], foreign_uid_map: impl FnOnce() -> Option<Vec<u8>>) -> Option<Self> {
        let bits = |key| u64::from_str_radix(str::from_utf8(line_after(text, key)?).ok()?.trim(), 16).ok();
        let has_both = |signals: u64| [SIGINT, SIGTERM].iter().all(|signal| signals >> (signal - 1) & 1 != 0);
        let termination = match (bits("SigIgn:")?, bits("SigBlk:")?) {
            (ignored, _) if has_both(ignored) => Termination::Ignored,
            (ignored, blocked) if has_both(ignored | blocked) => Termination::Blocked,
            _ => Termination::Accepted,
        };
        let own_uids = words(line_after(text, "Uid:")?).filter_map(leading_number);
        let mut uids: Vec<_> = own_uids.map(|uid| uid as Uid..=uid as Uid).collect();
        uids.dedup();
        // Several capabilities give access to other users' files, but only within the user namespace. The
        // namespace's root regains all capabilities on `exec`.
        let map = foreign_uid_map().map(|map| parse_uid_map(&map));
        let is_own = |uid: Uid| uids.contains(&(uid..=uid));
        let is_root = is_own(0) || map.iter().flatten().any(|(inner, outer)| *inner == 0 && is_own(*outer.start()));
        if bits("CapPrm:")? != 0 || is_root {
            uids.extend(map.map_or(vec![EVERY_UID], |map| map.into_iter().map(|(_, outer)| outer).collect()));
        }
        Some(Self {
            uids,
            is_asleep: line_after(text, "State:")?.trim_ascii_start().starts_with(b"S"),
            termination,
            code_bytes: (number_after(text, "VmExe:")? + number_after(text, "VmLib:")?) * 1024,
        })
    }
}

/// Each line's first uid inside the namespace, and its uids as shmwarden sees them.
fn parse_uid_map(uid_map: &[u8]) -> Vec<(u64, RangeInclusive<Uid>)> {
    let numbers: Vec<_> = words(uid_map).filter_map(leading_number).collect();
    let range =
        |&[inner, first, count]: &[u64; 3]| (inner, first as Uid..=(first + count - 1).try_into().unwrap_or(Uid::MAX));
    numbers.as_chunks().0.iter().map(range).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn status(uids: &str, capabilities: &str, ignored: &str, uid_map: Option<&str>) -> Status {
        let text = format!(
            "State:\tS (sleeping)\nUid:\t{uids}\nVmExe:\t1 kB\nVmLib:\t2 kB\nSigBlk:\t0002\nSigIgn:\t{ignored}\nCapPrm:\t{capabilities}\n"
        );
        Status::parse(text.as_bytes(), || uid_map.map(Into::into)).unwrap()
    }

    #[test]
    fn capabilities_reach_the_users_of_the_user_namespace_and_no_others() {
        let rootless = Some("0 1000 1\n1 100000 65536\n");
        assert_eq!(status("100005 100005 7 7", "0", "0", rootless).uids, [100_005..=100_005, 7..=7]);
        assert_eq!(status("1000 1000 1000 1000", "0", "0", rootless).uids[2], 100_000..=165_535, "its root");
        assert_eq!(status("1000 1000 1000 1000", "ff", "0", rootless).uids[1..], [1000..=1000, 100_000..=165_535]);
        assert_eq!(status("1000 1000 1000 1000", "02", "0", None).uids[1], EVERY_UID);
    }

    #[test]
    fn both_signals_must_be_ignored_or_blocked() {
        let termination = |ignored| status("1 1 1 1", "0", ignored, None).termination;
        assert_eq!(
            ["4002", "4000", "0002"].map(termination),
            [Termination::Ignored, Termination::Blocked, Termination::Accepted]
        );
    }
}
