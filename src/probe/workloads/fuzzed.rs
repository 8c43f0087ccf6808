//! Fuzzes the parsers of cgroup paths and mount tables.

use super::owner::Owner;
use super::placement::place;
use crate::fuzz::check;
use crate::probe::mount_table;
use crate::text;

#[test]
fn fuzz_cgroup_paths() {
    let id = "c3".repeat(32);
    let samples = [
        format!("kubepods.slice/kubepods-pod0f9c1a52_7d1e_4b6a_9a34_5c2e8d7b1f60.slice/cri-containerd-{id}.scope"),
        format!("user.slice/user-7.slice/user@7.service/libpod-{id}.scope"),
        "system.slice/slurmstepd.scope/job_81234/step_0".into(),
        "slurm/uid_7/job_5".into(),
        "system.slice/slurmstepd.scope/sEKNKTV3WPV500/step_0".into(),
        "pbspro.slice/pbspro-12\\x5b3\\x5d.head.slice".into(),
        "htcondor/_execute_slot1_2@gpu3.slice/_execute_slot1_2@gpu3.scope".into(),
        "lsf/main/job.42[2].311.17/leaf".into(),
        "../lxc.payload.db/train\\x2d1.service".into(),
    ];
    check(&samples, |input| {
        let path = format!("/{}", text::from_bytes(input));
        let placement = place(&path);
        let beneath = path.strip_prefix(&placement.root).unwrap();
        assert!(beneath.is_empty() || beneath.starts_with('/'));
        assert_eq!(place(&placement.root), placement);
        // The agent reads paths built from these ids, so an id must not contain `/` or `..`.
        if let Some(Owner::Container { id, .. } | Owner::Pod { uid: id, .. }) = placement.owner {
            assert!(id.len() >= 32 && id.bytes().all(|byte| byte.is_ascii_hexdigit() || byte == b'-'));
        }
    });
}

#[test]
fn fuzz_mount_tables() {
    const GOOD: &str = "30 20 0:26 / /dev/shm rw shared:3 - tmpfs shm rw,size=65536k\n";
    check(&[GOOD, "31 20 0:27 /a\\040b /run/x\\012 rw master:1 unbindable - tmpfs none rw,mode=755\n"], |input| {
        // One strange mount must not hide the next.
        let table = mount_table::parse(&[input, b"\n", GOOD.as_bytes()].concat(), &["tmpfs"]);
        assert_eq!(table.last().unwrap().mount_point.to_str(), Some("/dev/shm"));
    });
}
