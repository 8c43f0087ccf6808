//! The wording for each cause: its summary, how to verify it, and what will not help.

use super::evidence::{KeptTensors, WorkerMemory};
use super::finding::Check;
use super::log::LogMatch;
use crate::forecast::Forecast;
use crate::model::{Cause, Resource, Usage};
use crate::producers::torch_name::is_generated;
use crate::text;

pub const PIN_MEMORY_NOTE: &str = "The error is in the pin_memory thread because that thread receives the batches. Some \
    users see it only with pin_memory=True, for no known reason. Count the mappings before you turn off pinning.";

pub const RESCUE_NOTE: &str =
    "--rescue moves only PyTorch's tensors, and only in processes that keep LD_PRELOAD and their user.";

pub const OTHER_MAPPED_FILE: &str = "The bus error came from a mapped file outside /dev/shm, which may have been truncated, or \
    may be on a full disk or a failing network share.";

/// `None` for a cause whose summary depends on the error text.
pub fn summary(cause: Cause) -> Option<&'static str> {
    Some(match cause {
        Cause::ShmFull => "/dev/shm ran out of space.",
        Cause::ShmInodes => "/dev/shm ran out of inodes, which limit the number of files of any size.",
        Cause::FdLimit => "A process reached its limit on open files.",
        Cause::SystemFdLimit => "The node reached its limit on open files.",
        Cause::MapCount => "A process reached the limit on memory mappings. Memory itself did not run out.",
        Cause::AddressSpace => "A process reached its limit on address space.",
        Cause::MemoryLimit => "The job reached its memory limit, and the kernel killed a process.",
        Cause::NodeMemory => "The node ran out of memory.",
        Cause::StaleName => "An earlier process left a file in /dev/shm with the name that the job chose.",
        Cause::RemovedExternally => "Something removed the job's files from /dev/shm while it ran.",
        Cause::Permission => "The job may not create or open its files in /dev/shm.",
        Cause::EmptyTensor => "The job tried to share a tensor that has no elements.",
        Cause::ShmMissing => "There is no usable /dev/shm where the job runs.",
        Cause::SysvLimit => "The job reached a limit on System V shared memory, which is separate from /dev/shm.",
        Cause::ShmQuota => "The user reached their quota on /dev/shm. The mount itself may have room.",
        Cause::ShmNotShared => {
            "The two processes each have a /dev/shm of their own, so one cannot open the other's files."
        }
        Cause::NameClash => "Several processes of the job created the same name in /dev/shm.",
        Cause::ProcessLimit => "The job reached the limit on processes and threads.",
        Cause::TempFolder => {
            "The temporary folder (TMPDIR) does not suit the sockets that pass tensors between processes."
        }
        Cause::ForkserverFds => "Too many tensors were sent to a new worker at once.",
        Cause::CudaIpc => "Two processes could not share a tensor that is on the GPU.",
        Cause::Killed => "Another process or the scheduler killed the job. The kernel's OOM killer did not.",
        Cause::NotSharedMemory | Cause::LibraryFault | Cause::Orphans | Cause::Uncollected | Cause::AgentLimited => {
            return None;
        }
    })
}

/// Says when steady growth will reach the limit.
pub fn describe_growth(resource: Resource, usage: Usage, growth_per_second: f64) -> String {
    let exhaustion_seconds = usage.free() as f64 / growth_per_second;
    let forecast = Forecast { exhaustion_seconds, growth_per_second, usage, shared_memory: false, is_leak: true };
    let (growth, left) = (forecast.growth_text(resource), text::duration(forecast.time_left()));
    format!("Usage grows by {growth}, and at that rate reaches the limit in {left}.")
}

pub fn describe_kept(kept: KeptTensors) -> String {
    format!(
        "Process {} kept {} ({}) that other processes sent{}.",
        kept.pid,
        text::counted(kept.count.to, "tensor"),
        text::bytes(kept.bytes),
        if kept.count.to > kept.count.from { ", and their number grew steadily" } else { "" },
    )
}

pub fn describe_worker_memory(memory: WorkerMemory) -> String {
    let (from, to) = (text::bytes(memory.bytes.from), text::bytes(memory.bytes.to));
    let how = if memory.is_copy_of_parent { ", as it copied the main process's objects" } else { "" };
    let time = text::duration(memory.bytes.elapsed);
    format!("The private memory of worker {} grew from {from} to {to} in {time}{how}.", memory.pid)
}

pub fn check(cause: Cause, matches: &[&LogMatch]) -> Option<Check> {
    // A name from the log scanner has only letters, digits and `/._-+`, so it needs no quoting.
    let name = matches.iter().find_map(|found| found.names.first());
    let path = |otherwise| format!("/dev/shm/{}", name.map_or(otherwise, String::as_str));
    let (command, summary) = match cause {
        Cause::ShmFull => ("df -h /dev/shm".into(), "Where the job runs, see whether /dev/shm is small or fills up"),
        Cause::ShmInodes => ("df -i /dev/shm".into(), "Where the job runs, see whether IFree is near 0"),
        Cause::FdLimit => (
            "ulimit -n; ls /proc/PID/fd | wc -l".into(),
            "While the job runs, see whether its open files grow toward the limit",
        ),
        Cause::SystemFdLimit => ("cat /proc/sys/fs/file-nr".into(), "See whether the first number is near the last"),
        Cause::MapCount => (
            "cat /proc/sys/vm/max_map_count; wc -l /proc/PID/maps".into(),
            "While the job runs, see whether its mappings grow toward the limit",
        ),
        Cause::AddressSpace => {
            ("ulimit -v".into(), "Where the job runs, see whether this prints a number or \"unlimited\"")
        }
        Cause::MemoryLimit | Cause::NodeMemory => (
            "dmesg -T | grep -i 'out of memory'".into(),
            "On the node, look for the kill. \"Memory cgroup\" means the job's limit, and a plain \"Out of memory\" means the node's memory",
        ),
        Cause::StaleName => {
            (format!("ls -l {}", path("")), "Where the job ran, see whether the file is there and older than the job")
        }
        Cause::RemovedExternally if name.is_some_and(|name| !is_generated(name)) => (
            "ls -l /dev/shm".into(),
            "While the job runs, see whether the file is created under this exact name before the job opens it",
        ),
        Cause::RemovedExternally => (
            "systemd-analyze cat-config systemd/logind.conf | grep RemoveIPC".into(),
            "On the node, check logind, which removes a user's files at logout unless this prints RemoveIPC=no",
        ),
        Cause::Permission | Cause::ShmMissing => (
            format!("ls -ld {}; grep ' /dev/shm ' /proc/mounts", path("")),
            "Where the job runs, check the owner, the mode and the mount",
        ),
        Cause::EmptyTensor => (
            "print([name for name, tensor in model.state_dict().items() if tensor.numel() == 0])".into(),
            "In Python, before share_memory(), list the empty tensors",
        ),
        Cause::SysvLimit => ("ipcs -lm; ipcs -um".into(), "Where the job runs, compare the limits with what is in use"),
        Cause::ShmQuota => ("shmwarden doctor".into(), "As the job's user, see how much of the quota is in use"),
        Cause::ShmNotShared => {
            ("stat -c %d /dev/shm".into(), "In both containers, see whether this prints the same number")
        }
        Cause::ProcessLimit => (
            "ulimit -u; cat /sys/fs/cgroup/pids.max; ps -L -u \"$(id -u)\" | wc -l".into(),
            "While the job runs, see whether the threads are near either limit",
        ),
        Cause::TempFolder => (
            "echo \"$TMPDIR\"; df -T \"${TMPDIR:-/tmp}\"".into(),
            "Where the job runs, see the folder and its file system",
        ),
        Cause::NameClash
        | Cause::ForkserverFds
        | Cause::CudaIpc
        | Cause::Killed
        | Cause::NotSharedMemory
        | Cause::LibraryFault
        | Cause::Orphans
        | Cause::Uncollected
        | Cause::AgentLimited => {
            return None;
        }
    };
    Some(Check { summary: summary.into(), command })
}

pub fn will_not_help(cause: Cause) -> Vec<String> {
    const SYSTEM_V: &str =
        "kernel.shmmax, kernel.shmmni or what `ipcs -lm` shows: those are System V settings, unrelated to /dev/shm.";
    const LARGER_SHM: &str = "A larger /dev/shm (--shm-size): its size is not what ran out.";
    let advice: &[&str] = match cause {
        Cause::ShmFull => &[
            "Pointing PyTorch elsewhere, with TMPDIR or the file_system strategy: its tensors always go to /dev/shm.",
            SYSTEM_V,
        ],
        Cause::FdLimit => &[SYSTEM_V, LARGER_SHM],
        Cause::SystemFdLimit => &["A higher ulimit -n: this limit applies to the whole node."],
        Cause::MapCount => &[
            "More RAM or swap, or a larger /dev/shm: the limit counts mappings, not bytes.",
            "A higher ulimit -n, or the file_system strategy: each tensor is still one mapping.",
        ],
        Cause::AddressSpace => &["More RAM or swap, or a larger /dev/shm: the limit is on addresses, used or not."],
        Cause::MemoryLimit | Cause::NodeMemory => {
            &["A larger /dev/shm (--shm-size): what is stored there counts as memory too."]
        }
        Cause::StaleName => &[
            "Fewer workers: that only changes which pids are used.",
            "A higher ulimit -n, or another sharing strategy: the name is taken either way.",
        ],
        Cause::EmptyTensor => &["A higher limit, or more memory: no mapping can have a size of 0."],
        Cause::ForkserverFds => &["A higher ulimit -n: this limit is fixed in Python."],
        Cause::Killed => &["More memory, or fewer workers: the kernel did not kill the job for lack of memory."],
        Cause::ShmInodes
        | Cause::ShmQuota
        | Cause::ShmNotShared
        | Cause::NameClash
        | Cause::ProcessLimit
        | Cause::TempFolder
        | Cause::CudaIpc
        | Cause::RemovedExternally
        | Cause::Permission
        | Cause::SysvLimit => &[LARGER_SHM],
        Cause::NotSharedMemory => &["A larger /dev/shm (--shm-size, --ipc=host): this error is not about /dev/shm."],
        Cause::ShmMissing | Cause::LibraryFault | Cause::Orphans | Cause::Uncollected | Cause::AgentLimited => &[],
    };
    advice.iter().map(|&text| text.into()).collect()
}
