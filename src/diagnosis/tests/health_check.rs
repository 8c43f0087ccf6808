//! What `doctor` finds, and which findings are critical.

use super::*;
use crate::analysis::Analyser;
use crate::analysis::policy::Policy;
use crate::config::{Config, Mode};
use crate::diagnosis::{HealthCheck, MissingPrivilege, MountGrowth, TensorGrowth, check_agent};
use crate::model::{AgentStatus, MissingFeature, Mount, MountOrigin, Snapshot, WorkloadId, WorkloadKind};

/// The findings as text, such as `shm_full critical`, for a node with the host's /dev/shm and `other_mount`.
fn findings(here: &Evidence, other_mount: Option<Mount>) -> String {
    let own =
        Mount { device: Device(1), bytes: here.usage().shm_bytes, inodes: here.usage().shm_inodes, ..Mount::default() };
    let snapshot = Snapshot { mounts: [own].into_iter().chain(other_mount).collect(), ..Snapshot::default() };
    let config = Config::default();
    let (catalogue, policy) = (config.catalogue().into(), Policy::new(&config.gc).into());
    let analysis =
        &Analyser { catalogue, policy, history: Default::default() }.analyse(snapshot, usize::MAX, |_, _| Vec::new());
    let (tensor_growth, mount_growth) = (&TensorGrowth::default(), &MountGrowth::default());
    let findings =
        HealthCheck { analysis, here, own_pid: 1, tensor_growth, mount_growth, limit_statuses: &[] }.findings();
    let grades =
        findings.iter().map(|finding| format!("{} {}", finding.cause.as_str(), <&str>::from(finding.severity)));
    Vec::from_iter(grades).join(", ")
}

#[test]
fn only_what_would_fail_the_next_job_is_critical() {
    let rows: &[(Change, &str)] = &[
        (|_| {}, ""),
        (|e| e.host.usage.shm_bytes = usage(11 * GIB, 16 * GIB), ""),
        (|e| e.host.usage.shm_bytes = usage(12 * GIB, 16 * GIB), "shm_full warning"),
        (|e| e.host.usage.shm_bytes = usage(15 * GIB, 16 * GIB), "shm_full critical"),
        (|e| e.host.usage.shm_bytes = usage(0, 64 * MIB), "shm_full warning"),
        (|e| e.host.usage.shm_inodes = usage(95, 100), "shm_inodes critical"),
        (|e| e.host.usage.cgroup_memory = usage(0, 8 * GIB), "memory_limit warning"),
        (|e| e.host.usage.system_fds = usage(80, 100), "system_fd_limit warning"),
        (|e| e.host.usage.system_fds = usage(95, 100), "system_fd_limit critical"),
        (|e| e.host.shm_is_missing = true, "shm_missing critical"),
        (|e| e.host.shm_denied_by = Some("a read-only mount".into()), "permission critical"),
        (|e| e.host.limits.fds = Some(1024), "fd_limit warning"),
        (|e| e.host.limits.mappings = Some(30_000), "map_count warning"),
        (|e| e.host.limits.address_space = Some(GIB), "address_space warning"),
        (|e| e.host.limits.address_space = Some(100 * GIB), ""),
        (|e| e.host.remove_ipc = Some("logind's default".into()), "removed_externally warning"),
    ];
    for (row, &(change, expected)) in rows.iter().enumerate() {
        assert_eq!(findings(&on_host(change), None), expected, "row {row}");
    }
}

#[test]
fn a_mount_that_the_next_job_does_not_get_is_never_critical() {
    let container = Some(WorkloadId::new(WorkloadKind::Container, "web").into());
    for (workload, origin, used, expected) in [
        (container.clone(), MountOrigin::DevShm, 0, ""),
        (container, MountOrigin::DevShm, 64 * MIB, "shm_full warning"),
        (None, MountOrigin::Configured, 64 * MIB, "shm_full warning"),
    ] {
        let mount = Mount { device: Device(2), workload, origin, bytes: usage(used, 64 * MIB), ..Mount::default() };
        assert_eq!(findings(&on_host(|_| {}), Some(mount)), expected);
    }
}

#[test]
fn the_agent_is_limited_only_if_its_config_asks_for_more_than_it_can_do() {
    use Mode::{DryRun, Enforce};
    let agent = |mode: Mode, data_age_seconds| {
        Some(AgentStatus { gc_mode: mode.to_string(), data_age_seconds, ..AgentStatus::default() })
    };
    let no_leases = [MissingFeature { feature: MissingFeature::FILE_LEASES, needs: "", cost: "" }];
    for (agent, mode, missing, expected) in [
        (None, DryRun, &no_leases[..], ""),
        (None, Enforce, &[], "start_agent agent_rights agent_log"),
        (agent(DryRun, 1), Enforce, &no_leases, ""),
        (agent(Enforce, 1), DryRun, &[], ""),
        (agent(Enforce, 1), DryRun, &no_leases, "agent_log"),
        (agent(DryRun, 61), DryRun, &[], "agent_log"),
    ] {
        let privilege = Some(MissingPrivilege { problem: "no CAP_FOWNER".into(), command: "grant".into() });
        let fixes = check_agent(agent.as_ref(), mode, Mode::Off, privilege, missing)
            .into_iter()
            .flat_map(|finding| finding.fixes);
        assert_eq!(Vec::from_iter(fixes.map(|fix| fix.id)).join(" "), expected, "{agent:?}");
    }
}
