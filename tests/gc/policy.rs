//! Modes, rules, filters and limits choose among proved orphans.

use crate::support::shm::{self, PAGE};
use crate::support::{Agent, Job, entries, eventually, json, mount_tmpfs, sandbox, scratch, sh};
use crate::{APPLY, ENFORCE, assert_kept};

fn collect_with(config: &str, flags: &[&str]) -> serde_json::Value {
    std::fs::write(scratch("policy.toml"), config).unwrap();
    // A sandbox has a full view of its own /dev/shm only.
    json(&[&APPLY[..], &["--config", "policy.toml", "--assume-full-view"], flags].concat())
}

#[test]
fn the_agent_removes_only_in_enforce_and_a_dry_run_logs_each_orphan_once() {
    sandbox::run(|| {
        shm::leave("torch_77777_1_1");
        let agent = Agent::start(&ENFORCE.replace("enforce", "off"));
        let scrape =
            agent.wait_for("shmwarden_orphan_bytes", &[("mount", "/dev/shm"), ("producer", "torch")], PAGE as f64);
        assert_eq!(scrape.sum("shmwarden_gc_mode", &[("mode", "off")]), 1.0);
        assert_eq!(scrape.sum("shmwarden_gc_passes_total", &[]), 0.0);

        std::fs::write(&agent.config, ENFORCE.replace("mode = 'enforce'", "")).unwrap();
        eventually("three dry runs are over", || {
            (agent.scrape().sum("shmwarden_gc_passes_total", &[]) >= 3.0).then_some(())
        });
        assert_eq!(agent.log().matches("would remove 1 torch orphan (4.0 KiB) in /dev/shm of user root").count(), 1);
        assert!(shm::exists("torch_77777_1_1"));

        std::fs::write(&agent.config, ENFORCE).unwrap();
        agent.wait_for("shmwarden_gc_freed_bytes_total", &[("producer", "torch")], PAGE as f64);
        assert!(!shm::exists("torch_77777_1_1"));
    });
}

/// The volumes are laid out as the kubelet does it, and the files are fixtures.
#[test]
fn the_recipe_for_a_crash_loop_clears_only_its_namespace() {
    let (_, recipe) = include_str!("../../docs/policy.md").split_once("End the crash loop").unwrap();
    let rule = recipe.split("```").nth(1).unwrap().trim_start_matches("toml").replace("30s", "0s");
    sandbox::run(|| {
        let volumes = [("serving", 1), ("training", 2)].map(|(namespace, number)| {
            let uid = format!("0f1e2d3c-4b5a-6978-8796-a5b4c3d2e1f{number}");
            let volume = format!("/run/kubelet/pods/{uid}/volumes/kubernetes.io~empty-dir/dshm");
            mount_tmpfs(&volume, "size=4m");
            sh(&format!(
                "mkdir -p /var/log/pods/{namespace}_llm_{uid}; cd {volume}; umask 077
                head -c 1M /dev/zero | tee psm_01d536d2 sgl_shm_mm_77777_9f3a >weights"
            ));
            volume
        });
        collect_with(&rule, &[]);
        let left = volumes.map(|volume| sh(&format!("ls {volume} | xargs")));
        assert_eq!(left, ["weights", "psm_01d536d2 sgl_shm_mm_77777_9f3a weights"]);
    });
}

#[test]
fn protect_rules_collect_rules_and_custom_producers_skip_no_safety_test() {
    sandbox::run(|| {
        ["nccl-KeepMe", "nccl-goAway", "psm_0123abcd", "feeder_77777", "feeder_1"].into_iter().for_each(shm::leave);
        let _holder = Job::python("create('psm_00000000'); libc.shmat(libc.shmget(1, PAGE, 0o1600), None, 0); pause()");
        sh("ipcmk --shmem 4096 --mode 0600");
        let config = r"
            [[gc.rules]]
            action = 'protect'
            name = 'nccl-Keep*'
            [[gc.rules]]
            action = 'collect'
            producer = ['python-shm', 'sysv']
            [[producers]]
            name = 'feeder'
            pattern = 'feeder_(?<pid>\d+)'
            collect = true";
        assert_kept(&collect_with(config, &[]), "feeder_1", "which may have made it, still runs");
        assert_eq!(shm::names(""), ["feeder_1", "nccl-KeepMe", "psm_00000000"]);
        assert_eq!(sh("awk 'NR > 1 { print $1 }' /proc/sysvipc/shm"), "1");
    });
}

#[test]
fn a_creator_is_known_by_its_library_however_that_is_mapped() {
    sandbox::run(|| {
        let config = r"
            [[producers]]
            name = 'feeder'
            pattern = 'feeder_(?<pid>\d+)'
            collect = true
            creator_library = 'libfeeder'";
        let start = |mapping: &str| {
            let job = Job::python(&format!(
                "import mmap\nlibrary = open('libfeeder.so', 'w+b')\nlibrary.truncate(PAGE)\nmapped = {mapping}\npause()"
            ));
            let name = format!("feeder_{}", job.pid());
            shm::leave(&name);
            (job, name)
        };
        let map = |access| format!("mmap.mmap(library.fileno(), PAGE, access=mmap.ACCESS_{access})");
        let (creators, _other) = (["COPY", "READ", "WRITE"].map(|access| start(&map(access))), start("None"));
        collect_with(config, &["--probe", "procfs"]);
        let mut kept = creators.each_ref().map(|(_, name)| name.clone());
        kept.sort();
        assert_eq!(shm::names(""), kept);
    });
}

#[test]
fn both_ways_to_negate_a_class_protect_the_same_files() {
    sandbox::run(|| {
        shm::leave("torch_77777_1_2");
        for class in ["[^1]", "[!1]", "[^]1]", "[[^2]"] {
            shm::leave("torch_77777_1_1");
            collect_with(&format!("[[gc.rules]]\naction = 'protect'\nname = 'torch_*_{class}'"), &[]);
            assert_eq!(shm::names(""), ["torch_77777_1_2"], "{class}");
        }
    });
}

#[test]
fn filters_narrow_a_pass() {
    sandbox::run_as_root(|| {
        let uid = "0f1e2d3c-4b5a-6978-8796-a5b4c3d2e1f0";
        let volume = format!("/run/pods/{uid}/volumes/kubernetes.io~empty-dir/dshm");
        mount_tmpfs(&volume, "size=4m");
        sh(&format!("mkdir -p /var/log/pods/vision_train-7_{uid}; leave {volume}/nccl-inaPod"));
        shm::leave_as(1001, "nccl-ofUser");
        ["torch_77777_1_1", "nccl-ofRoot"].into_iter().for_each(shm::leave);
        for (flags, name) in [
            (["--user", "1001"], "nccl-ofUser"),
            (["--producer", "torch"], "torch_77777_1_1"),
            (["--mount", "/dev/shm"], "nccl-ofRoot"),
            (["--workload", "vision/*"], "nccl-inaPod"),
        ] {
            assert_eq!(collect_with("", &["--workload", "audio/*"])["freed_bytes"], 0);
            let removed = entries(&collect_with("", &flags), "segments", "outcome", "removed");
            assert_eq!(removed.iter().map(|segment| &segment["name"]).collect::<Vec<_>>(), [name]);
        }
    });
}

#[test]
fn a_limited_pass_removes_the_oldest_first() {
    sandbox::run(|| {
        sh("for n in 5 4 3 2 1; do leave /dev/shm/torch_77777_1_$n; sleep 0.02; done");
        assert_eq!(
            entries(&collect_with("[gc]\nmax_objects_per_pass = 2", &[]), "segments", "outcome", "deferred").len(),
            3
        );
        collect_with("[gc]\nmax_bytes_per_pass = '8KiB'", &[]);
        assert_eq!(shm::names(""), ["torch_77777_1_1"]);
    });
}

#[test]
fn a_limit_on_a_pass_never_splits_a_group() {
    sandbox::run(|| {
        sh("leave /dev/shm/torch_77777_1_1; sleep 0.02; cd /dev/shm; leave 000001_locals 000001_barrier 000001_resume");
        sh("sleep 0.02; leave /dev/shm/torch_77777_1_2 /dev/shm/torch_77777_1_3");
        let config = "[gc]\nmax_bytes_per_pass = '8KiB'\n[[gc.rules]]\naction = 'collect'\nproducer = 'mosaicml'";
        let freed_pages = || collect_with(config, &[])["freed_bytes"].as_u64().unwrap() / PAGE;
        assert_eq!((freed_pages(), shm::names("000001").len()), (2, 3));
        assert_eq!((freed_pages(), shm::names("")), (3, vec!["torch_77777_1_3".into()]));
    });
}

#[test]
fn gc_and_the_agent_warn_of_a_protect_rule_that_protects_nothing() {
    sandbox::run(|| {
        let config = "[[gc.rules]]\naction = 'protect'\nname = 'torch_.*'";
        assert!(collect_with(config, &[])["notes"].to_string().contains("rule 1 protects nothing"));
        Agent::start(config).wait_for_log("rule 1 protects nothing");
    });
}
