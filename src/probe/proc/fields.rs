//! Parses the needed fields of `stat`, `status`, `limits` and `cgroup`.

use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;

use crate::model::{Pid, Uid};
use crate::probe::sys::{self, leading_number, line_after, words};
use crate::text;

const PF_KTHREAD: u64 = 0x0020_0000;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Stat {
    pub command: String,
    pub state: u8,
    pub parent: Pid,
    pub kernel_thread: bool,
    pub start_ticks: u64,
    pub virtual_bytes: u64,
    pub resident_bytes: u64,
}

impl Stat {
    pub fn read(at: impl AsFd, path: impl rustix::path::Arg) -> io::Result<Self> {
        Self::parse(sys::read_once(at, path, &mut [0; 1536])?).ok_or_else(|| super::malformed("stat"))
    }

    fn parse(text: &[u8]) -> Option<Self> {
        // The command may hold any bytes, brackets included.
        let (open, close) = (memchr::memchr(b'(', text)?, memchr::memrchr(b')', text)?);
        let mut fields = words(&text[close + 1..]);
        let state = fields.next()?[0];
        let mut number_after = |skipped| leading_number(fields.nth(skipped)?);
        Some(Self {
            command: text::from_bytes(text.get(open + 1..close)?).into_owned(),
            state,
            parent: number_after(0)? as Pid,
            kernel_thread: number_after(4)? & PF_KTHREAD != 0,
            start_ticks: number_after(12)?,
            virtual_bytes: number_after(0)?,
            resident_bytes: number_after(0)?.saturating_mul(rustix::param::page_size() as u64),
        })
    }

    pub fn is_dead(&self) -> bool {
        matches!(self.state, b'Z' | b'X')
    }
}

#[derive(Debug, PartialEq, Eq)]
pub struct Status {
    /// The file system uid, which owns the files that the process creates.
    pub uid: Uid,
    /// The pid in the process's innermost PID namespace.
    pub own_pid: Pid,
}

impl Status {
    pub(super) fn parse(text: &[u8]) -> Option<Self> {
        let last_of = |key| leading_number(words(line_after(text, key)?).last()?);
        Some(Self { uid: last_of("Uid:")? as Uid, own_pid: last_of("NStgid:").or_else(|| last_of("Tgid:"))? as Pid })
    }
}

/// A process's resource limits. `None` means unlimited.
#[derive(Debug, PartialEq, Eq)]
pub struct Limits {
    pub open_fds: Option<u64>,
    pub open_fds_hard: Option<u64>,
    pub address_space: Option<u64>,
}

impl Limits {
    pub(super) fn parse(text: &[u8]) -> Self {
        let limit = |key, column| leading_number(words(line_after(text, key)?).nth(column)?);
        Self {
            open_fds: limit("Max open files", 0),
            open_fds_hard: limit("Max open files", 1),
            address_space: limit("Max address space", 0),
        }
    }
}

/// The path in the hierarchy with the memory controller, and the path in cgroup v1's freezer hierarchy if that says more.
pub type CgroupPaths = (Arc<str>, Option<Arc<str>>);

/// On a hybrid host the unified hierarchy may name only the runtime.
pub(super) fn cgroups(text: &[u8]) -> CgroupPaths {
    let text = text::from_bytes(text);
    let lines = || text.lines().filter_map(|line| line.split_once(':')?.1.split_once(':'));
    let with = |wanted: &str| {
        lines().find(|(controllers, _)| controllers.split(',').any(|name| name == wanted)).map(|(_, path)| path)
    };
    let memory = with("memory").or_else(|| with("")).or_else(|| with("name=systemd")).unwrap_or("/");
    (memory.into(), with("freezer").filter(|&path| path != "/" && path != memory).map(Into::into))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_command_cannot_forge_the_fields_after_it() {
        let stat =
            Stat::parse(b"7 (a) Z 1 (\xff) S 6 7 7 0 -1 4194304 1 0 0 0 30 12 0 0 20 -5 1 0 4321 8192 0 99").unwrap();
        let expected = Stat {
            command: "a) Z 1 (\\xff".into(),
            state: b'S',
            parent: 6,
            kernel_thread: false,
            start_ticks: 4321,
            virtual_bytes: 8192,
            resident_bytes: 0,
        };
        assert_eq!(stat, expected);
    }

    #[test]
    fn status_gives_the_innermost_pid_and_the_file_system_user() {
        let status = Status::parse(b"Name:\tUid: 9\nTgid:\t500\nUid:\t1\t2\t3\t100000\nNStgid:\t500\t20\t1\n");
        assert_eq!(status, Some(Status { uid: 100_000, own_pid: 1 }));
    }

    #[test]
    fn the_memory_hierarchy_names_the_cgroup() {
        assert_eq!(&*cgroups(b"5:cpu,memory:/slurm/job_1\n0::/system.slice/slurmd.service\n").0, "/slurm/job_1");
        assert_eq!(&*cgroups(b"1:name=systemd:/x\n0::/a.slice:cri-containerd:b\n").0, "/a.slice:cri-containerd:b");
    }

    #[test]
    fn the_freezers_path_is_kept_only_if_it_says_more() {
        for (freezer, kept) in [("/slurm/uid_7/job_1", true), ("/", false), ("/a.service", false)] {
            let found = cgroups(format!("6:freezer:{freezer}\n5:memory:/a.service\n").as_bytes());
            assert_eq!(found, ("/a.service".into(), kept.then(|| freezer.into())));
        }
    }

    #[test]
    fn damaged_files_never_panic() {
        let mut random = fastrand::Rng::with_seed(2);
        let samples =
            ["stat", "status", "limits", "cgroup"].map(|file| std::fs::read(format!("/proc/self/{file}")).unwrap());
        let mut parsed = 0;
        for _ in 0..4000 {
            let mut text = random.choice(&samples).unwrap().clone();
            for _ in 0..3 {
                let at = random.usize(..text.len());
                text[at] = random.choice(b"() \n:9\xff".iter().copied()).unwrap();
            }
            text.truncate(random.usize(..=text.len()));
            parsed += usize::from(Stat::parse(&text).is_some()) + usize::from(Status::parse(&text).is_some());
            let _ = (Limits::parse(&text), cgroups(&text));
        }
        assert!(parsed > 100, "the damage was too heavy to reach the later fields");
    }
}
