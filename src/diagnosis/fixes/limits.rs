//! Raising a limit, in the form that each place takes.

use super::Case;
use crate::diagnosis::sizing::{self, flag_size, quantity};
use crate::diagnosis::{Fix, Language, Place};
use crate::text;

const AMPLE_FDS: u64 = 65_536;
/// `fs.nr_open`'s default, above which not even root can go.
const MAX_FDS: u64 = 1 << 20;
const AMPLE_MAPPINGS: u64 = 1 << 20;

impl Case<'_> {
    /// The place, or where that is not known, the `usual` ones.
    fn places(&self, usual: &[Place]) -> Vec<Place> {
        if self.place == Place::Unknown { usual.to_vec() } else { vec![self.place.clone()] }
    }

    pub(super) fn in_container(&self) -> bool {
        matches!(self.place, Place::Docker | Place::Compose | Place::Podman | Place::Kubernetes | Place::Airflow)
    }

    pub fn larger_shm(&self, bytes: u64) -> Vec<Fix> {
        let (size, quantity) = (flag_size(bytes), quantity(bytes));
        let flag = |id, tool| {
            Fix::advice(
                id,
                format!("Start a new container with a larger /dev/shm, or with --ipc=host; add to {tool} run"),
            )
            .paste(Language::Flags, format!("--shm-size={size}"))
        };
        let compose = || {
            Fix::advice("compose_shm_size", "With Compose, add to the service")
                .paste(Language::Yaml, format!("shm_size: {size}"))
        };
        let remount = |summary| {
            Fix::advice("remount", summary).shell(self.as_root(&format!("mount -o remount,size={size} /dev/shm")))
        };
        let for_place = |place| {
            match place {
            // From inside, a Compose service looks like any other container.
            Place::Docker => vec![flag("docker_shm_size", "docker"), compose()],
            Place::Compose => vec![compose()],
            Place::Podman => vec![flag("podman_shm_size", "podman")],
            Place::Kubernetes => vec![
                Fix::advice("kubernetes_empty_dir", "In Kubernetes, mount a memory volume at /dev/shm; it counts toward the pod's memory limit").paste(
                    Language::Yaml,
                    format!(
                        "volumes:  # in the pod's spec\n  - {{name: shm, emptyDir: {{medium: Memory, sizeLimit: {quantity}}}}}\n\
                         volumeMounts:  # in the container\n  - {{name: shm, mountPath: /dev/shm}}"
                    ),
                ),
            ],
            Place::Airflow => vec![
                Fix::advice("airflow_empty_dir", "In Airflow, give the task's pod a memory volume at /dev/shm").python(format!(
                    "from kubernetes.client import models as k8s\n\
                     memory = k8s.V1EmptyDirVolumeSource(medium=\"Memory\", size_limit=\"{quantity}\")\n\
                     KubernetesPodOperator(\n    ...,\n    volumes=[k8s.V1Volume(name=\"shm\", empty_dir=memory)],\n    \
                     volume_mounts=[k8s.V1VolumeMount(name=\"shm\", mount_path=\"/dev/shm\")],\n)"
                )),
                Fix::advice("airflow_shm_size", "Or, with Airflow's Docker operator").python(format!("DockerOperator(..., shm_size={bytes})")),
            ],
            Place::Slurm => vec![
                Fix::advice("slurm_exclusive", "If other jobs on the node fill /dev/shm, ask for a node of your own")
                    .paste(Language::Config, "#SBATCH --exclusive"),
                remount("Have the node's /dev/shm enlarged"),
            ],
            Place::Shell | Place::Systemd(_) | Place::Unknown => vec![remount("On a host, enlarge /dev/shm until the next boot")],
            Place::HostedNotebook => Vec::new(),
        }
        };
        let places = self.places(&[Place::Docker, Place::Kubernetes, Place::Shell]);
        places
            .into_iter()
            .flat_map(for_place)
            .map(|fix| Fix { needs_admin: fix.id != "slurm_exclusive", ..fix })
            .collect()
    }

    pub fn more_descriptors(&self) -> Vec<Fix> {
        let soft = self.measured.fd_limit().filter(|_| self.is_here);
        let hard = self.measured.fd_hard_limit().filter(|_| self.is_here);
        let wanted = soft.map_or(AMPLE_FDS, |soft| soft.saturating_mul(4).clamp(AMPLE_FDS, MAX_FDS));
        if soft.is_some_and(|soft| soft >= wanted) {
            return Vec::new();
        }
        let mut fixes = Vec::new();
        if soft.zip(hard).is_none_or(|(soft, hard)| hard > soft) {
            let allowed = hard.map_or("\"$(ulimit -Hn)\"".into(), |hard| hard.min(wanted).to_string());
            if !matches!(self.place, Place::HostedNotebook | Place::Systemd(_)) {
                let summary = match self.place {
                    Place::Slurm => "Raise the limit in the batch script, before srun",
                    _ => "Raise the limit in the shell that starts the job, which takes no root",
                };
                fixes.push(Fix::advice("ulimit", summary).shell(format!("ulimit -Sn {allowed}")));
            }
            fixes.push(Fix::advice("setrlimit", "Or raise it at the top of the program or notebook").python(
                "import resource\nresource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)",
            ));
        }
        if hard.is_none_or(|hard| hard < wanted) || matches!(self.place, Place::Systemd(_)) {
            fixes.extend(self.higher_hard_limit(wanted).into_iter().map(Fix::by_admin));
        }
        fixes
    }

    fn higher_hard_limit(&self, wanted: u64) -> Vec<Fix> {
        let compose = Fix::advice("compose_ulimits", "With Compose, add to the service")
            .paste(Language::Yaml, format!("ulimits:\n  nofile: {wanted}"));
        let flag = Fix::advice(
            "container_ulimit",
            "If the hard limit is low, start a new container with a higher one; add to its run command",
        )
        .paste(Language::Flags, format!("--ulimit nofile={wanted}:{wanted}"));
        let unit = |summary: String| {
            Fix::advice("systemd_limit", summary).paste(Language::Config, format!("[Service]\nLimitNOFILE={wanted}"))
        };
        match &self.place {
            Place::Docker => vec![flag, compose],
            Place::Podman | Place::Unknown => vec![flag],
            Place::Compose => vec![compose],
            Place::Kubernetes | Place::Airflow => {
                vec![unit(
                    "A pod inherits its limit from the node's runtime; there, in `systemctl edit containerd`, set"
                        .into(),
                )]
            }
            Place::Slurm => {
                vec![unit("A job's hard limit is slurmd's; on the nodes, in `systemctl edit slurmd`, set".into())]
            }
            Place::Systemd(name) => vec![unit(format!(
                "Raise the limit of {}, in `systemctl edit`",
                name.as_deref().unwrap_or("the service")
            ))],
            Place::Shell => vec![
                Fix::advice("prlimit", "Raise this shell's hard limit too; /etc/security/limits.conf makes that last")
                    .shell(self.as_root(&format!("prlimit --pid $$ --nofile={wanted}:{wanted}"))),
            ],
            Place::HostedNotebook => Vec::new(),
        }
    }

    pub fn more_mappings(&self) -> Option<Fix> {
        let now = self.measured.mapping_limit().filter(|_| self.is_here).unwrap_or(0);
        let wanted = now.saturating_mul(4).clamp(AMPLE_MAPPINGS, i32::MAX as u64);
        let summary = match self.in_container() || self.place == Place::Slurm {
            true => {
                "Raise the limit on the node, since a container or job cannot; if tensors pile up, that only postpones the failure"
            }
            false => "Raise the limit on the host; if tensors pile up, that only postpones the failure",
        };
        (self.place != Place::HostedNotebook)
            .then(|| self.sysctl("max_map_count", summary, &format!("vm.max_map_count={wanted}")))
    }

    pub(super) fn file_max(&self) -> Fix {
        let wanted = self.measured.system_fds.filter(|_| self.is_here).map_or(0, |fds| fds.limit).saturating_mul(2);
        self.sysctl(
            "file_max",
            "Raise the limit on the host",
            &format!("fs.file-max={}", wanted.clamp(1 << 23, i64::MAX as u64)),
        )
    }

    pub(super) fn more_inodes(&self) -> Fix {
        let now = self.measured.shm_inodes.filter(|_| self.is_here).map_or(0, |inodes| inodes.limit);
        let command = format!("mount -o remount,nr_inodes={} /dev/shm", now.saturating_mul(4).max(1 << 20));
        Fix::advice("remount_inodes", "Allow /dev/shm more files").shell(self.as_root(&command)).by_admin()
    }

    pub(super) fn more_address_space(&self) -> Vec<Fix> {
        let mut fixes = vec![
            Fix::advice("ulimit_v", "Lift the limit in the shell that starts the job")
                .shell("ulimit -Sv \"$(ulimit -Hv)\""),
        ];
        match self.place {
            Place::Systemd(_) => fixes.push(
                Fix::advice("systemd_limit", "Lift the service's limit").paste(Language::Config, "[Service]\nLimitAS=infinity").by_admin(),
            ),
            Place::Slurm | Place::Unknown => fixes.push(Fix::advice(
                "scheduler_memory",
                "Ask the scheduler for more memory: Slurm's VSizeFactor and Grid Engine's h_vmem set this limit from the request",
            )),
            _ => {}
        }
        fixes
    }

    /// A limit twice the present one, where that is known.
    pub fn more_memory(&self) -> Vec<Fix> {
        let now = self.measured.memory.filter(|_| self.is_here).map(|memory| memory.limit);
        let bytes = now.map_or(32 << 30, |now| sizing::shm_size_for_peak(now / 5 * 8));
        let (size, capitals) = (flag_size(bytes), flag_size(bytes).to_uppercase());
        let from = now.map_or(", such as".into(), |now| format!(" than {}", text::bytes(now)));
        let fix = |id, whom: &str, language, snippet: String| {
            let fix = Fix::advice(id, format!("Give {whom} more memory{from}")).paste(language, snippet);
            Some(Fix { needs_admin: id != "slurm_mem", ..fix })
        };
        let for_place = |place| match place {
            Place::Docker | Place::Podman => {
                fix("container_memory", "the container", Language::Flags, format!("--memory={size}"))
            }
            Place::Compose => fix("compose_memory", "the service", Language::Yaml, format!("mem_limit: {size}")),
            Place::Kubernetes => fix(
                "kubernetes_memory",
                "the pod",
                Language::Yaml,
                format!("resources:\n  limits:\n    memory: {}", quantity(bytes)),
            ),
            Place::Airflow => {
                let argument = format!(
                    "container_resources=k8s.V1ResourceRequirements(limits={{\"memory\": \"{}\"}})",
                    quantity(bytes)
                );
                fix("airflow_memory", "the task's pod", Language::Python, argument)
            }
            Place::Slurm => fix("slurm_mem", "the Slurm job", Language::Config, format!("#SBATCH --mem={capitals}")),
            Place::Systemd(_) => {
                fix("systemd_memory", "the service", Language::Config, format!("[Service]\nMemoryMax={capitals}"))
            }
            Place::Shell | Place::HostedNotebook | Place::Unknown => None,
        };
        self.places(&[Place::Docker, Place::Kubernetes, Place::Slurm]).into_iter().filter_map(for_place).collect()
    }

    pub fn keep_ipc(&self) -> Vec<Fix> {
        let write = self.as_root("tee /etc/systemd/logind.conf.d/zz-keep-ipc.conf >/dev/null");
        let commands = [
            self.as_root("mkdir -p /etc/systemd/logind.conf.d"),
            format!("printf '[Login]\\nRemoveIPC=no\\n' | {write}"),
            self.as_root("systemctl restart systemd-logind"),
        ];
        vec![
            Fix::advice("remove_ipc", "On the host, stop logind from deleting a user's files at logout")
                .shell(commands.join("\n"))
                .by_admin(),
            Fix::advice("enable_linger", "Or exempt your own user, which many systems allow without root")
                .shell("loginctl enable-linger"),
        ]
    }

    pub(super) fn open_shm(&self) -> Vec<Fix> {
        let names = self.sightings.iter().flat_map(|sighting| &sighting.names);
        if names.filter_map(|name| self.measured.file(name)).any(|file| file.closed_by.is_some()) {
            return vec![Fix::advice(
                "same_user",
                "Run both sides as one user, or choose a name that no other user has",
            )];
        }
        let commands = [self.as_root("mount -o remount,rw /dev/shm"), self.as_root("chmod 1777 /dev/shm")];
        vec![
            Fix::advice("open_shm", "Make /dev/shm writable for everyone, as it normally is")
                .shell(commands.join("\n"))
                .by_admin(),
        ]
    }

    pub(super) fn mount_shm(&self) -> Fix {
        let commands =
            [self.as_root("mkdir -p /dev/shm"), self.as_root("mount -t tmpfs -o mode=1777,nosuid,nodev shm /dev/shm")];
        Fix::advice("mount_shm", "Or mount one; AWS Lambda and some other sandboxes do not allow that")
            .shell(commands.join("\n"))
            .by_admin()
    }

    pub(super) fn sysv_limits(&self) -> Vec<Fix> {
        vec![
            Fix::advice("ipcrm", "List the segments, and remove with `ipcrm -m ID` those of yours that ended programs left (nattch is 0)").shell("ipcs -m"),
            self.sysctl("sysv_limits", "Raise the limits", "kernel.shmmni=32768 kernel.shmmax=18446744073692774399 kernel.shmall=18446744073692774399"),
        ]
    }

    fn sysctl(&self, id: &'static str, summary: &str, settings: &str) -> Fix {
        Fix::advice(id, summary).shell(self.as_root(&format!("sysctl -w {settings}"))).by_admin()
    }
}
