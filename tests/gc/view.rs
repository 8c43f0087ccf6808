//! A collector removes an object only if it can see every process that may need it, and has permission.

use crate::support::job::container;
use crate::support::product::{BINARY, as_user, shmwarden_as};
use crate::support::{Agent, Job, json_of, sandbox, sh, shm, shmwarden, stdout_of};
use crate::{APPLY, ENFORCE, assert_kept};

#[test]
fn a_container_that_shares_its_mount_removes_nothing_unless_told_it_sees_all() {
    sandbox::run(|| {
        shm::leave("nccl-Unseen");
        let _outside = Job::python("create_leftover('nccl-inUse1'); pause()");
        let screen = stdout_of(container("").arg(BINARY).args(APPLY));
        assert!(
            screen.contains("Removed nothing")
                && screen.contains("The view is partial")
                && screen.contains("--assume-full-view"),
            "{screen}"
        );
        assert!(shm::exists("nccl-Unseen"));
        let pass = json_of(container("").arg(BINARY).args(APPLY).arg("--assume-full-view"));
        assert_kept(&pass, "nccl-inUse1", "the kernel reports that a process has it open");
        assert_eq!(shm::names(""), ["nccl-inUse1"]);
    });
}

#[test]
fn a_container_collects_in_a_mount_of_its_own() {
    sandbox::run(|| {
        let own = "mount -t tmpfs shm /dev/shm; leave /dev/shm/nccl-Inside";
        assert_eq!(json_of(container(own).arg(BINARY).args(APPLY))["freed_bytes"], shm::PAGE);
    });
}

#[test]
fn without_root_gc_removes_only_the_callers_orphans() {
    sandbox::run_as_root(|| {
        shm::leave_as(1001, "nccl-Mine01");
        shm::leave_as(1002, "nccl-Theirs");
        assert_kept(&json_of(&mut shmwarden_as(1001, &APPLY)), "nccl-Theirs", "only its owner or root");
        assert_eq!(shm::names(""), ["nccl-Theirs"]);
        assert_eq!(sh("grep -c nccl-Mine01 home-1001/.local/state/shmwarden/audit.jsonl"), "2");
    });
}

#[test]
fn under_hidepid_only_root_collects() {
    sandbox::run_as_root(|| {
        shm::leave_as(1001, "nccl-Mine01");
        for hidepid in [1, 2] {
            sh(&format!("mount -o remount,hidepid={hidepid} /proc"));
            assert_kept(&json_of(&mut shmwarden_as(1001, &APPLY)), "nccl-Mine01", "the view is partial");
            assert!(stdout_of(&mut shmwarden_as(1001, &["status"])).contains("hidepid"));
            let mut user_namespace_root = as_user(1001);
            user_namespace_root.args(["unshare", "--map-root-user", "./shmwarden"]).args(APPLY);
            assert_kept(&json_of(&mut user_namespace_root), "nccl-Mine01", "the view is partial");
        }
        assert_eq!(crate::collect()["freed_bytes"], shm::PAGE);
    });
}

#[test]
fn enforce_without_permission_to_delete_reports_it() {
    sandbox::run_as_root(|| {
        shm::leave_as(1001, "nccl-Theirs");
        sh("chown 1002 /dev/shm");
        std::fs::write(crate::scratch("config.toml"), ENFORCE).unwrap();
        let mut without = std::process::Command::new("setpriv");
        let agent =
            Agent::start_with(without.args(["--bounding-set=-fowner", BINARY, "serve", "--config", "config.toml"]));
        agent.wait_for("shmwarden_gc_last_pass_successful", &[], 0.0);
        agent.wait_for_log("without CAP_FOWNER");
        assert!(stdout_of(&mut shmwarden(&["status"])).contains("enforce.conf"));
        assert!(shm::exists("nccl-Theirs") && crate::audit_records().is_empty());
    });
}

#[test]
fn a_collector_that_is_short_of_descriptors_does_not_count_unread_processes_as_exited() {
    sandbox::run(|| {
        let _custodian =
            Job::python("rename_self('torch_shm_manager'); os.close(create_leftover('torch_77777_1_1')); pause()");
        let mut limits_that_sufficed = 0;
        for limit in 4..24 {
            if !shm::exists("nccl-Canary") {
                shm::leave("nccl-Canary");
            }
            for probe in ["procfs", "auto"] {
                let status = sh(&format!(
                    "prlimit --nofile={limit} {BINARY} {} --probe {probe} >/dev/null 2>&1 && echo 0 || echo $?",
                    APPLY.join(" ")
                ));
                assert!(shm::exists("torch_77777_1_1") && status != "101", "with {limit} descriptors: status {status}");
            }
            limits_that_sufficed += u32::from(!shm::exists("nccl-Canary"));
        }
        assert!((1..20).contains(&limits_that_sufficed));
    });
}

#[test]
fn removing_system_v_segments_asks_for_the_drop_in_that_allows_it() {
    sandbox::run_as_root(|| {
        stdout_of(as_user(1001).args(["ipcmk", "--shmem", "4096"]));
        let config = format!("{ENFORCE}[[gc.rules]]\naction = 'collect'\nproducer = 'sysv'");
        std::fs::write(crate::scratch("config.toml"), config).unwrap();
        let mut without = std::process::Command::new("setpriv");
        let agent =
            Agent::start_with(without.args(["--bounding-set=-sys_admin", BINARY, "serve", "--config", "config.toml"]));
        agent.wait_for_log("without CAP_SYS_ADMIN");
        let doctor = json_of(&mut shmwarden(&["doctor"]));
        assert!(
            doctor["findings"].to_string().contains("sys-admin.conf") && !agent.log().contains("enforce.conf"),
            "{doctor:#}"
        );
        assert!(crate::audit_records().is_empty());
    });
}

#[test]
fn a_mount_that_is_served_to_a_virtual_machine_is_not_collected() {
    sandbox::run(|| {
        // Stand-ins for virtiofsd, since shmwarden checks only a process's name and mounts.
        let server = "rename_self('virtiofsd'); pause()";
        let _without_the_mount = Job::python_under(container("umount -l /dev/shm; umount -l /dev/shm || :"), server);
        let with_it = Job::python(server);
        shm::leave("torch_77777_1_1");
        assert_kept(&crate::collect(), "torch_77777_1_1", "may share the mount with a virtual machine");
        with_it.kill();
        assert_eq!(crate::collect()["freed_bytes"], shm::PAGE);
    });
}

#[test]
fn a_users_file_server_does_not_prevent_removal_of_another_users_orphans() {
    sandbox::run_as_root(|| {
        let _server = Job::python_under(as_user(1002), "rename_self('virtiofsd'); pause()");
        shm::leave_as(1001, "torch_77777_1_1");
        assert_eq!(crate::collect()["freed_bytes"], shm::PAGE);
    });
}
