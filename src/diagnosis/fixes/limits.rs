//! Fixes that raise a limit, in the form that suits each place.

use super::{FixContext, MIB};
use crate::diagnosis::log::Figure;
use crate::diagnosis::sizing::{self, flag_size, quantity};
use crate::diagnosis::{Fix, Language};
use crate::model::Place;
use crate::text;

/// The lowest descriptor limit that a fix advises. Above it, tensors reach the default `vm.max_map_count` first.
const ADVISED_FDS: u64 = 65_536;
/// The default of `fs.nr_open`, which caps even root's limit.
const MAX_FDS: u64 = 1 << 20;
/// The lowest `vm.max_map_count` that a fix advises: sixteen times the kernel's default.
const ADVISED_MAPPINGS: u64 = 1 << 20;

impl FixContext<'_> {
    /// The job's place, or the `usual` places if that is unknown.
    fn places(&self, usual: &[Place]) -> Vec<Place> {
        if self.place == Place::Unknown { usual.to_vec() } else { vec![self.place.clone()] }
    }

    pub(super) fn in_container(&self) -> bool {
        matches!(self.place, Place::Docker | Place::Compose | Place::Podman | Place::Kubernetes | Place::Airflow)
    }

    /// ECS runs Docker containers, but takes their settings from a task definition.
    fn on_ecs(&self) -> bool {
        self.hinted("ecs") && self.evidence.settings.place.is_none()
    }

    pub fn larger_shm(&self, bytes: u64) -> Vec<Fix> {
        let size = flag_size(bytes);
        let flag = |id, tool| {
            Fix::new(id, format!("Start a new container with a larger /dev/shm, or with --ipc=host; add to {tool} run"))
                .paste(Language::Flags, format!("--shm-size={size}"))
        };
        let compose = || {
            Fix::new("compose_shm_size", "With Compose, add to the service")
                .paste(Language::Yaml, format!("shm_size: {size}"))
        };
        let grow = || {
            Fix::new(Fix::GROW, "If the container is still running, enlarge its /dev/shm from the host")
                .shell(format!("sudo shmwarden grow CONTAINER:/dev/shm --size {size}"))
        };
        let remount = |summary| {
            Fix::new("remount", summary).shell(self.as_root(&format!("mount -o remount,size={size} /dev/shm")))
        };
        let for_place = |place| match place {
            Place::Docker | Place::Podman if self.hinted("ipc_host") => {
                vec![remount(
                    "The container uses the host's /dev/shm (--ipc=host). On the host, enlarge it until the next boot",
                )]
            }
            Place::Docker if self.on_ecs() && self.hinted("fargate") => Vec::new(),
            Place::Docker if self.on_ecs() => vec![ecs_setting(
                "ecs_shm_size",
                "Give the container a larger /dev/shm, which Fargate does not allow",
                format!(r#""linuxParameters": {{"sharedMemorySize": {}}}"#, bytes.div_ceil(MIB)),
            )],
            // From inside, a Compose service looks like any other container.
            Place::Docker => vec![flag("docker_shm_size", "docker"), compose(), grow()],
            Place::Compose => vec![compose(), grow()],
            Place::Podman => vec![flag("podman_shm_size", "podman"), grow()],
            Place::Kubernetes if self.hinted("size_limit") => vec![kubernetes_size_limit(bytes)],
            Place::Kubernetes => vec![kubernetes_shm(bytes)],
            Place::Airflow => airflow_shm(bytes),
            Place::Slurm => vec![
                Fix::new("slurm_exclusive", "If other jobs on the node fill /dev/shm, ask for a node of your own")
                    .paste(Language::Config, "#SBATCH --exclusive"),
                remount("Ask an administrator to enlarge the node's /dev/shm"),
            ],
            Place::Shell | Place::Systemd(_) | Place::Unknown => {
                vec![remount("On a host, enlarge /dev/shm until the next boot")]
            }
            Place::Hosted => Vec::new(),
        };
        let places = self.places(&[Place::Docker, Place::Kubernetes, Place::Shell]);
        places
            .into_iter()
            .flat_map(for_place)
            .map(|fix| Fix { needs_admin: fix.id != "slurm_exclusive", ..fix })
            .collect()
    }

    pub fn more_descriptors(&self) -> Vec<Fix> {
        let soft = self.evidence.fd_limit().filter(|_| self.is_here);
        let hard = self.evidence.fd_hard_limit().filter(|_| self.is_here);
        let wanted = soft.map_or(ADVISED_FDS, |soft| soft.saturating_mul(4).clamp(ADVISED_FDS, MAX_FDS));
        if soft.is_some_and(|soft| soft >= wanted) {
            return Vec::new();
        }
        let mut fixes = Vec::new();
        if soft.zip(hard).is_none_or(|(soft, hard)| hard > soft) {
            let allowed = hard.map_or("\"$(ulimit -Hn)\"".into(), |hard| hard.min(wanted).to_string());
            if !matches!(self.place, Place::Hosted | Place::Systemd(_)) {
                let summary = match self.place {
                    Place::Slurm => "Raise the limit in the batch script, before srun",
                    _ => "Raise the limit in the shell that starts the job; this does not need root",
                };
                fixes.push(Fix::new("ulimit", summary).shell(format!("ulimit -Sn {allowed}")));
            }
            fixes.push(Fix::new("setrlimit", "Raise the limit at the top of the program or notebook").python(
                "import resource\nresource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)",
            ));
        }
        if hard.is_none_or(|hard| hard < wanted) || matches!(self.place, Place::Systemd(_)) {
            fixes.extend(self.higher_hard_limit(wanted).into_iter().map(Fix::by_admin));
        }
        fixes
    }

    fn higher_hard_limit(&self, wanted: u64) -> Vec<Fix> {
        let compose = Fix::new("compose_ulimits", "With Compose, add to the service")
            .paste(Language::Yaml, format!("ulimits:\n  nofile: {wanted}"));
        let flag = Fix::new(
            "container_ulimit",
            "If the hard limit is low, start a new container with a higher limit; add to its run command",
        )
        .paste(Language::Flags, format!("--ulimit nofile={wanted}:{wanted}"));
        let unit = |summary: String| {
            Fix::new("systemd_limit", summary).paste(Language::Config, format!("[Service]\nLimitNOFILE={wanted}"))
        };
        match &self.place {
            Place::Docker if self.on_ecs() => vec![ecs_setting(
                "ecs_ulimits",
                "If the hard limit is low, raise it",
                format!(r#""ulimits": [{{"name": "nofile", "softLimit": {wanted}, "hardLimit": {wanted}}}]"#),
            )],
            Place::Docker => vec![flag, compose],
            Place::Podman | Place::Unknown => vec![flag],
            Place::Compose => vec![compose],
            Place::Kubernetes | Place::Airflow => {
                vec![unit(
                    "A pod inherits its limit from the container runtime. On the node, run `systemctl edit containerd` and set"
                        .into(),
                )]
            }
            Place::Slurm => {
                vec![unit(
                    "A job inherits its hard limit from slurmd. On the nodes, run `systemctl edit slurmd` and set"
                        .into(),
                )]
            }
            Place::Systemd(name) => vec![unit(format!(
                "Raise the limit of {}, in `systemctl edit`",
                name.as_deref().unwrap_or("the service")
            ))],
            Place::Shell => vec![
                Fix::new(
                    "prlimit",
                    "Raise this shell's hard limit too; to make that permanent, use /etc/security/limits.conf",
                )
                .shell(self.as_root(&format!("prlimit --pid $$ --nofile={wanted}:{wanted}"))),
            ],
            Place::Hosted => Vec::new(),
        }
    }

    pub fn more_mappings(&self) -> Option<Fix> {
        let now = self.evidence.mapping_limit().filter(|_| self.is_here).unwrap_or(0);
        let wanted = now.saturating_mul(4).clamp(ADVISED_MAPPINGS, i32::MAX as u64);
        let summary = match self.in_container() || self.place == Place::Slurm {
            true => {
                "Raise the limit on the node, since a container or job cannot. If the count keeps growing, this only postpones the failure"
            }
            false => "Raise the limit on the host. If the count keeps growing, this only postpones the failure",
        };
        (self.place != Place::Hosted)
            .then(|| self.sysctl("max_map_count", summary, &format!("vm.max_map_count={wanted}")))
    }

    pub(super) fn file_max(&self) -> Fix {
        let wanted =
            self.evidence.usage().system_fds.filter(|_| self.is_here).map_or(0, |fds| fds.limit).saturating_mul(2);
        self.sysctl(
            "file_max",
            "Raise the limit on the host",
            &format!("fs.file-max={}", wanted.clamp(1 << 23, i64::MAX as u64)),
        )
    }

    pub(super) fn more_inodes(&self) -> Fix {
        let now = self.evidence.usage().shm_inodes.filter(|_| self.is_here).map_or(0, |inodes| inodes.limit);
        let command = format!("mount -o remount,nr_inodes={} /dev/shm", now.saturating_mul(4).max(1 << 20));
        Fix::new("remount_inodes", "Allow more files in /dev/shm").shell(self.as_root(&command)).by_admin()
    }

    pub(super) fn more_address_space(&self) -> Vec<Fix> {
        let mut fixes = vec![
            Fix::new("ulimit_v", "Lift the limit in the shell that starts the job")
                .shell("ulimit -Sv \"$(ulimit -Hv)\""),
        ];
        match self.place {
            Place::Systemd(_) => fixes.push(
                Fix::new("systemd_limit", "Lift the service's limit").paste(Language::Config, "[Service]\nLimitAS=infinity").by_admin(),
            ),
            Place::Slurm | Place::Unknown => fixes.push(Fix::new(
                "scheduler_memory",
                "Ask the scheduler for more memory: Slurm's VSizeFactor and Grid Engine's h_vmem set this limit from the request",
            )),
            _ => {}
        }
        fixes
    }

    /// Advises about twice the current limit. If that is unknown, twice what the victim used, and at least 32 GiB.
    pub fn more_memory(&self) -> Vec<Fix> {
        let now = self.memory_limit();
        let used = [Figure::PrivateMemory, Figure::SharedMemory].map(|figure| self.figure(figure).unwrap_or(0));
        let too_little = now.unwrap_or(used[0].saturating_add(used[1]).max(16 << 30));
        // `shm_size_for_peak` adds a quarter and rounds up, so 8/5 of the limit becomes twice the limit.
        let bytes = sizing::shm_size_for_peak(too_little / 5 * 8);
        let (size, capitals) = (flag_size(bytes), flag_size(bytes).to_uppercase());
        let from = now.map_or(", such as".into(), |now| format!(" than {}", text::bytes(now)));
        let fix = |id, target: &str, language, snippet: String| {
            let fix = Fix::new(id, format!("Give {target} more memory{from}")).paste(language, snippet);
            Some(Fix { needs_admin: id != "slurm_mem", ..fix })
        };
        let for_place = |place| match place {
            Place::Docker if self.on_ecs() => fix(
                "ecs_memory",
                "the ECS task and its container",
                Language::Config,
                format!(r#""memory": {}"#, bytes.div_ceil(MIB)),
            ),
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
            Place::Shell | Place::Hosted | Place::Unknown => None,
        };
        self.places(&[Place::Docker, Place::Kubernetes, Place::Slurm]).into_iter().filter_map(for_place).collect()
    }

    pub fn disable_remove_ipc(&self) -> Vec<Fix> {
        let write = self.as_root("tee /etc/systemd/logind.conf.d/zz-keep-ipc.conf >/dev/null");
        let commands = [
            self.as_root("mkdir -p /etc/systemd/logind.conf.d"),
            format!("printf '[Login]\\nRemoveIPC=no\\n' | {write}"),
            self.as_root("systemctl restart systemd-logind"),
        ];
        vec![
            Fix::new("remove_ipc", "On the host, stop logind from deleting a user's files at logout")
                .shell(commands.join("\n"))
                .by_admin(),
            Fix::new(
                "enable_linger",
                "If logind removes your files at logout, exempt your own user, which many systems allow without root",
            )
            .shell("loginctl enable-linger"),
        ]
    }

    pub(super) fn allow_shm_access(&self) -> Vec<Fix> {
        if self.named_files().any(|file| file.denied_by.is_some()) {
            return vec![Fix::new(
                "same_user",
                "Run both processes as the same user, or choose a name that no other user has",
            )];
        }
        let commands = [self.as_root("mount -o remount,rw /dev/shm"), self.as_root("chmod 1777 /dev/shm")];
        vec![
            Fix::new("open_shm", "Make /dev/shm writable for everyone, as it normally is")
                .shell(commands.join("\n"))
                .by_admin(),
        ]
    }

    pub(super) fn mount_shm(&self) -> Option<Fix> {
        let commands =
            [self.as_root("mkdir -p /dev/shm"), self.as_root("mount -t tmpfs -o mode=1777,nosuid,nodev shm /dev/shm")];
        let fix = Fix::new("mount_shm", "Or mount /dev/shm, where the sandbox allows that").shell(commands.join("\n"));
        (self.place != Place::Hosted).then(|| fix.by_admin())
    }

    pub(super) fn share_shm(&self) -> Vec<Fix> {
        let for_place = |place| match place {
            Place::Kubernetes | Place::Airflow => Some(Fix::new(
                "same_pod",
                "Run both containers in one pod, and mount the same memory volume at /dev/shm in each",
            )),
            Place::Compose => Some(
                Fix::new("compose_ipc", "Give both services the host's /dev/shm; add to each")
                    .paste(Language::Yaml, "ipc: host"),
            ),
            Place::Hosted => None,
            _ => Some(
                Fix::new("ipc_host", "Start both containers with the host's /dev/shm; add to each run command")
                    .paste(Language::Flags, "--ipc=host"),
            ),
        };
        self.places(&[Place::Docker, Place::Kubernetes]).into_iter().filter_map(for_place).map(Fix::by_admin).collect()
    }

    pub(super) fn larger_quota(&self) -> Fix {
        let summary = "Raise the user's quota. With systemd 258 or later, set devShmLimitScale in the user's record; \
                       this lifts the quota until the next login";
        Fix::new("raise_quota", summary).shell(self.as_root("setquota -u \"$(id -u)\" 0 0 0 0 /dev/shm")).by_admin()
    }

    pub(super) fn more_processes(&self) -> Vec<Fix> {
        let mut fixes = vec![
            Fix::new("ulimit_u", "Raise the limit in the shell that starts the job; this does not need root")
                .shell("ulimit -Su \"$(ulimit -Hu)\""),
        ];
        let cgroup = match self.place {
            Place::Docker | Place::Podman | Place::Unknown => {
                Some(("A container has a limit of its own; add to its run command", Language::Flags, "--pids-limit=-1"))
            }
            Place::Compose => Some(("The service has a limit of its own; add to it", Language::Yaml, "pids_limit: -1")),
            Place::Kubernetes | Place::Airflow => Some((
                "A pod has a limit of its own; set it in the kubelet's config",
                Language::Yaml,
                "podPidsLimit: -1",
            )),
            Place::Systemd(_) => Some(("Lift the service's limit", Language::Config, "[Service]\nTasksMax=infinity")),
            Place::Shell | Place::Slurm | Place::Hosted => None,
        };
        fixes.extend(
            cgroup
                .map(|(summary, language, snippet)| Fix::new("pids_max", summary).paste(language, snippet).by_admin()),
        );
        fixes
    }

    pub(super) fn sysv_limits(&self) -> Vec<Fix> {
        let list = "List the segments. Remove your own unused segments (nattch is 0) with `ipcrm -m ID`";
        let limits = "kernel.shmmni=32768 kernel.shmmax=18446744073692774399 kernel.shmall=18446744073692774399";
        vec![Fix::new("ipcrm", list).shell("ipcs -m"), self.sysctl("sysv_limits", "Raise the limits", limits)]
    }

    fn sysctl(&self, id: &'static str, summary: &str, settings: &str) -> Fix {
        Fix::new(id, summary).shell(self.as_root(&format!("sysctl -w {settings}"))).by_admin()
    }
}

fn ecs_setting(id: &'static str, summary: &str, json: String) -> Fix {
    Fix::new(id, format!("{summary}; add to the container in the ECS task definition")).paste(Language::Config, json)
}

fn kubernetes_shm(bytes: u64) -> Fix {
    let summary = "In Kubernetes, mount a memory volume at /dev/shm; it counts toward the pod's memory limit";
    let size = quantity(bytes);
    let yaml = format!(
        "volumes:  # in the pod's spec\n  - {{name: shm, emptyDir: {{medium: Memory, sizeLimit: {size}}}}}\n\
         volumeMounts:  # in the container\n  - {{name: shm, mountPath: /dev/shm}}"
    );
    Fix::new("kubernetes_empty_dir", summary).paste(Language::Yaml, yaml)
}

fn kubernetes_size_limit(bytes: u64) -> Fix {
    let summary = "Raise the volume's sizeLimit, or remove it; the volume counts toward the pod's memory limit";
    let yaml = format!("emptyDir: {{medium: Memory, sizeLimit: {}}}", quantity(bytes));
    Fix::new("kubernetes_empty_dir", summary).paste(Language::Yaml, yaml)
}

fn airflow_shm(bytes: u64) -> Vec<Fix> {
    let size = quantity(bytes);
    let pod_operator = format!(
        "from kubernetes.client import models as k8s\n\
         memory = k8s.V1EmptyDirVolumeSource(medium=\"Memory\", size_limit=\"{size}\")\n\
         KubernetesPodOperator(\n    ...,\n    volumes=[k8s.V1Volume(name=\"shm\", empty_dir=memory)],\n    \
         volume_mounts=[k8s.V1VolumeMount(name=\"shm\", mount_path=\"/dev/shm\")],\n)"
    );
    vec![
        Fix::new("airflow_empty_dir", "In Airflow, give the task's pod a memory volume at /dev/shm")
            .python(pod_operator),
        Fix::new("airflow_shm_size", "Or, with Airflow's Docker operator")
            .python(format!("DockerOperator(..., shm_size={bytes})")),
    ]
}
