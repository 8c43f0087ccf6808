//! Finding mounts: the host's, containers', pods' and configured ones.

use std::process::Command;

use serde_json::{Value, json};

use crate::checked_used_bytes;
use crate::support::agent::FAST_SCAN;
use crate::support::job::container;
use crate::support::shm::{self, PAGE};
use crate::support::{Agent, Job, entries, entry, eventually, json, mount_tmpfs, sandbox, scratch, sh};

const OWN_SHM: &str = "mount -t tmpfs -o size=8m shm /dev/shm";

#[test]
fn a_containers_own_mount_is_found_and_a_shared_one_counts_once() {
    sandbox::run(|| {
        let private = Job::python_under(container(OWN_SHM), "create('inside', 3); pause()");
        let _sharing = Job::python_under(container(""), "create('shared'); pause()");
        let status = json(&["status"]);
        assert_eq!(status["mounts"].as_array().unwrap().len(), 2);
        let mount = entry(&status, "mounts", "size_bytes", 8 << 20);
        assert_eq!(checked_used_bytes(&mount), 3 * PAGE);
        let listing = json(&["ls"]);
        let inside = entry(&listing, "segments", "name", "inside");
        assert_eq!((&inside["mount"], &inside["holders"]), (&mount["id"], &json!([private.child_pid()])));
        assert_eq!(entry(&listing, "segments", "name", "shared")["mount"], "/dev/shm");
    });
}

#[test]
fn the_agent_releases_a_containers_mount_when_the_container_ends() {
    sandbox::run(|| {
        let agent = Agent::start(FAST_SCAN);
        let job = Job::python_under(container(OWN_SHM), "create('inside', 3); pause()");
        let scrape = agent.wait_for("shmwarden_mount_named_bytes", &[], 3.0 * PAGE as f64);
        assert_eq!(scrape.matching("shmwarden_mount_size_bytes", &[]).len(), 2);
        // The kernel sends IN_UNMOUNT when it frees the file system. One open descriptor would prevent that.
        let freed = Job::python(&format!(
            "import struct
watch = libc.inotify_init(); libc.inotify_add_watch(watch, b'/proc/{}/root/dev/shm', 0x400); print('paused', flush=True)
print(hex(struct.unpack_from('iI', os.read(watch, 4096))[1] & 0xffff), flush=True)",
            job.child_pid()
        ));
        job.kill();
        freed.expect(&format!("{:#x}", nix::libc::IN_UNMOUNT));
        agent.wait_for("shmwarden_mount_size_bytes", &[], f64::from(64 << 20));
    });
}

#[test]
fn a_pods_volume_is_watched_while_no_container_runs() {
    sandbox::run(|| {
        let uid = "0f1e2d3c-4b5a-6978-8796-a5b4c3d2e1f0";
        let volume = format!("/run/kubelet/pods/{uid}/volumes/kubernetes.io~empty-dir/dshm");
        mount_tmpfs(&volume, "size=4m");
        sh(&format!("mkdir -p /var/log/pods/vision_train-7_{uid}; echo x >{volume}/left"));
        let mount = entry(&json(&["status"]), "mounts", "id", "vision/train-7:dshm");
        assert_eq!((checked_used_bytes(&mount), &mount["workload"]), (PAGE, &json!("vision/train-7")));
    });
}

/// The mounts are made as NVIDIA's device plugin makes them. The plugin itself does not run.
#[test]
fn the_mount_of_mps_pods_belongs_to_none_of_them_even_after_the_host_unmounts_it() {
    sandbox::run(|| {
        let path = "/run/nvidia/mps/shm";
        mount_tmpfs(path, "size=4m");
        let _pods = ["first", "second"].map(|name| {
            Job::python_under(
                container(&format!("mount --bind {path} /dev/shm")),
                &format!("create('{name}'); pause()"),
            )
        });
        let mount = entry(&json(&["status"]), "mounts", "id", path);
        assert_eq!((checked_used_bytes(&mount), &mount["workload"]), (2 * PAGE, &Value::Null));

        let agent = Agent::start(FAST_SCAN);
        sh(&format!("umount {path}"));
        mount_tmpfs(path, "size=2m");
        let scrape = agent.wait_for("shmwarden_mount_size_bytes", &[], f64::from((64 + 4 + 2) << 20));
        assert_eq!(scrape.sum("shmwarden_mount_size_bytes", &[("mount", path)]), f64::from(4 << 20));
    });
}

#[test]
fn a_configured_mount_without_a_limit_has_no_size_and_still_has_usage() {
    sandbox::run(|| {
        mount_tmpfs("/run/extra", "size=0,nr_inodes=0");
        sh("echo x >/run/extra/file; printf '[scan]\\nextra_mounts = [\"/run/extra\", \"/missing\"]' >c.toml");
        let mount = entry(&json(&["status", "--config", "c.toml"]), "mounts", "id", "/run/extra");
        assert_eq!([&mount["size_bytes"], &mount["unattributed_bytes"]], [&Value::Null; 2]);
        assert_eq!([&mount["used_bytes"], &mount["named_bytes"]], [PAGE; 2]);
    });
}

#[test]
fn storms_of_forks_and_containers_hide_no_lasting_segment() {
    sandbox::run(|| {
        let steady = Job::python("create('steady', 5); pause()");
        let agent = Agent::start(FAST_SCAN);
        let containers = format!(
            "unshare --mount --pid --ipc --fork sh -c '{OWN_SHM}; echo x >/dev/shm/f; exec 3</dev/shm/f; sleep 0.02'"
        );
        let forks = "(exec 3>/dev/shm/brief; echo x >&3; rm /dev/shm/brief)";
        let storms = [&containers, &containers, forks]
            .map(|body| Job::start(Command::new("sh").args(["-c", &format!("while :; do {body}; done")])));
        let (mut scans, mut with_container) = (0, 0);
        eventually("a scan has found a container", || {
            let probe = ["procfs", "procfs", "auto"][scans % 3];
            let status = json(&["status", "--probe", probe]);
            status["mounts"].as_array().unwrap().iter().for_each(|mount| _ = checked_used_bytes(mount));
            with_container += entries(&status, "mounts", "size_bytes", 8 << 20).len();
            assert_eq!(
                entry(&json(&["ls", "--probe", probe]), "segments", "name", "steady")["holders"],
                json!([steady.pid()])
            );
            scans += 1;
            (scans >= 20 && with_container > 0).then_some(())
        });
        storms.into_iter().for_each(Job::kill);
        let scrape = agent.wait_for("shmwarden_mount_size_bytes", &[], f64::from(64 << 20));
        assert_eq!(scrape.sum("shmwarden_errors_total", &[]), 0.0);
        assert!(!std::fs::read_to_string(scratch("agent.log")).unwrap().contains("error"));
        agent.wait_for("shmwarden_mount_named_bytes", &[], shm::used_bytes() as f64);
    });
}
