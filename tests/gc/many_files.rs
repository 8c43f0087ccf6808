//! A user with very many files does not hide other users' orphans, or their own.

use crate::support::{Agent, Job, json, sandbox, sh, shm};
use crate::{APPLY, ENFORCE};

/// Creates `count` empty files of user 1001 in each folder that matches the glob `folders`.
fn create_files(folders: &str, name: &str, count: u32) {
    let script = format!(
        "import glob; os.seteuid(1001)
for folder in glob.glob('{folders}'):
    for number in range({count}): os.mknod(f'{{folder}}/{name}{{number}}')
pause()"
    );
    Job::python(&script);
}

#[test]
fn a_data_set_over_max_files_per_user_hides_none_of_its_owners_orphans() {
    sandbox::run_as_root(|| {
        let leave = |numbers: std::ops::Range<u32>| {
            numbers.for_each(|number| shm::leave_as(1001, &format!("torch_77777_1_{number}")))
        };
        leave(0..10);
        create_files("/dev/shm", "shard", 2000);
        leave(10..20);
        let agent = Agent::start(&ENFORCE.replace("[scan]", "[scan]\nmax_files_per_user = 100"));
        agent.wait_for("shmwarden_gc_removed_total", &[], 20.0);
        assert_eq!(shm::names("shard").len(), 2000);
    });
}

#[test]
fn many_mounts_of_one_user_hide_no_orphans_of_others() {
    sandbox::run_as_root(|| {
        let volume =
            |pod: u32| format!("/run/pods/{pod:08}-0000-0000-0000-000000000000/volumes/kubernetes.io~empty-dir/shm");
        let mount = |pod| sh(&format!("mkdir -p {0} && mount -t tmpfs shm {0}", volume(pod)));
        (0..180).for_each(|pod| drop(mount(pod)));
        create_files("/run/pods/*/volumes/*/shm", "shard", 2500);
        mount(180);
        sh(&format!("for n in $(seq 20); do leave /dev/shm/torch_77777_1_$n {0}/torch_77777_1_$n; done", volume(180)));
        let pass = json(&[&APPLY[..], &["--assume-full-view"]].concat());
        assert_eq!(pass["freed_bytes"], 40 * shm::PAGE);
    });
}

#[test]
fn a_limited_pass_gives_each_user_a_turn() {
    sandbox::run_as_root(|| {
        create_files("/dev/shm", "torch_77777_1_", 50);
        // File timestamps have the resolution of the kernel's tick.
        sh("sleep 0.02");
        shm::leave_as(1002, "nccl-Newest");
        std::fs::write(crate::scratch("limit.toml"), "[gc]\nmax_objects_per_pass = 2").unwrap();
        json(&[&APPLY[..], &["--config", "limit.toml"]].concat());
        assert_eq!((shm::names("torch").len(), shm::exists("nccl-Newest")), (49, false));
    });
}
