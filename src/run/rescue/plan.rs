//! Decides what `--rescue` changes, and words the line that says so.

use crate::diagnosis::sizing;
use crate::model::SharedUsage;
use crate::text;

/// These run the job as their descendant, but with a new environment.
const DROP_ENVIRONMENT: [&str; 2] = ["sudo", "podman"];

#[derive(Clone, Copy, Default)]
pub struct Facts<'a> {
    /// The file name of the command.
    pub program: &'a str,
    pub is_static: bool,
    pub client: Option<&'a str>,
    /// An outer `run --rescue` has preloaded the library.
    pub is_nested: bool,
    /// /dev/shm is missing, or this user may not write there.
    pub shm_is_unusable: bool,
    pub usage: SharedUsage,
    pub soft_fds: u64,
    pub hard_fds: u64,
}

pub enum Tensors {
    /// A static program ignores `LD_PRELOAD`, but it may be a launcher such as `uv`.
    Move {
        free_bytes: u64,
        static_program: Option<String>,
    },
    AlreadyMoved,
    /// /dev/shm is large. It stays in use, since its size also keeps a leak from using up the memory.
    Stay,
    Cannot(String),
}

pub struct Plan {
    pub tensors: Tensors,
    /// The soft limit before and after.
    pub fd_limit: Option<(u64, u64)>,
}

impl Plan {
    pub fn new(facts: &Facts) -> Self {
        let launcher = facts.client.or(Some(facts.program).filter(|program| DROP_ENVIRONMENT.contains(program)));
        if let Some(name) = launcher {
            let reason = format!("{name} starts the job elsewhere, so have {name} start `shmwarden run --rescue`");
            return Self { tensors: Tensors::Cannot(reason), fd_limit: None };
        }
        let tensors = match sizing::small_shm_free_bytes(&facts.usage) {
            _ if facts.is_nested => Tensors::AlreadyMoved,
            _ if facts.shm_is_unusable => Tensors::Cannot("it is not writable, and Python's locks need it".into()),
            Some(free_bytes) => {
                Tensors::Move { free_bytes, static_program: facts.is_static.then(|| facts.program.into()) }
            }
            None => Tensors::Stay,
        };
        Self {
            tensors,
            fd_limit: Some((facts.soft_fds, facts.hard_fds.min(sizing::MAX_RESCUE_FDS))).filter(|(from, to)| to > from),
        }
    }

    pub fn describe(&self) -> String {
        let tensors = match &self.tensors {
            Tensors::Move { free_bytes, .. } if *free_bytes < sizing::MIN_RESCUE_FREE_BYTES => format!(
                "moves PyTorch's tensors, but cannot help Python's locks, and /dev/shm has only {} free for them; \
                 `shmwarden doctor` shows what fills it",
                text::bytes(*free_bytes)
            ),
            Tensors::Move { free_bytes, static_program: None } => {
                format!("keeps PyTorch's tensors in memory outside /dev/shm ({} free)", text::bytes(*free_bytes))
            }
            Tensors::Move { static_program: Some(program), .. } => format!(
                "cannot help {}, which is statically linked, but moves the tensors of the programs that it starts",
                text::printable(program)
            ),
            Tensors::AlreadyMoved => "is already in effect".into(),
            Tensors::Stay => "leaves tensors in /dev/shm, which is large".into(),
            Tensors::Cannot(reason) => format!("cannot help with /dev/shm: {reason}"),
        };
        let fds = self.fd_limit.map(|(from, to)| {
            format!(". It raises the limit on open files from {} to {}", text::number(from), text::number(to))
        });
        format!("--rescue {tensors}{}.", fds.unwrap_or_default())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Usage;

    fn mebibytes(used: u64, limit: u64) -> Option<Usage> {
        Some(Usage { used: used << 20, limit: limit << 20 })
    }

    #[test]
    fn tensors_move_only_out_of_a_shm_that_fills_long_before_the_memory() {
        for (shm_bytes, shm_quota, cgroup_memory, expected) in [
            (mebibytes(0, 64), None, None, "outside /dev/shm (64 MiB free)"),
            (mebibytes(0, 2048), None, mebibytes(0, 4096), "outside /dev/shm (2.0 GiB free)"),
            (mebibytes(8100, 8192), None, None, "outside /dev/shm (92 MiB free)"),
            (mebibytes(0, 8192), mebibytes(28, 128), None, "outside /dev/shm (100 MiB free)"),
            (mebibytes(64, 64), None, None, "cannot help Python's locks, and /dev/shm has only 0 B free"),
            (mebibytes(100, 8192), None, None, "which is large"),
            (mebibytes(0, 2048), None, mebibytes(0, 2048), "which is large"),
            (None, None, None, "which is large"),
        ] {
            let node_memory = mebibytes(0, 16_384);
            let usage = SharedUsage { shm_bytes, shm_quota, cgroup_memory, node_memory, ..SharedUsage::default() };
            let said = Plan::new(&Facts { usage, ..Facts::default() }).describe();
            assert!(said.contains(expected), "{usage:?}: {said}");
        }
    }

    #[test]
    fn the_soft_limit_rises_to_the_hard_one_up_to_a_million_and_never_falls() {
        for (soft_fds, hard_fds, expected) in [
            (1024, 4096, Some((1024, 4096))),
            (1024, 1 << 30, Some((1024, 1 << 20))),
            (1024, 1024, None),
            (1 << 30, 1 << 30, None),
        ] {
            assert_eq!(Plan::new(&Facts { soft_fds, hard_fds, ..Facts::default() }).fd_limit, expected);
        }
    }

    #[test]
    fn the_line_names_what_keeps_it_from_helping() {
        let usage = SharedUsage { shm_bytes: mebibytes(0, 64), ..SharedUsage::default() };
        let usual = Facts { program: "python", usage, soft_fds: 1024, hard_fds: 4096, ..Facts::default() };
        for (facts, expected, raises_limit) in [
            (usual, "(64 MiB free). It raises the limit on open files from 1,024 to 4,096.", true),
            (Facts { client: Some("docker"), ..usual }, "have docker start `shmwarden run --rescue`.", false),
            (Facts { program: "sudo", ..usual }, "have sudo start", false),
            (Facts { program: "uv", is_static: true, ..usual }, "cannot help uv, which is statically linked", true),
            (Facts { shm_is_unusable: true, ..usual }, "cannot help with /dev/shm: it is not writable", true),
            (Facts { is_nested: true, ..usual }, "is already in effect", true),
        ] {
            let plan = Plan::new(&facts);
            assert!(plan.describe().contains(expected), "{}", plan.describe());
            assert_eq!(plan.fd_limit.is_some(), raises_limit, "{expected}");
        }
    }
}
