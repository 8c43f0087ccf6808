//! The collector leaves alone every file that is not a producer's orphan.

use crate::support::job::container;
use crate::support::{Job, entry, json, mount_tmpfs, sandbox, scratch, sh, shm};
use crate::{assert_kept, collect};

#[test]
fn only_what_a_producer_would_have_made_is_removed() {
    sandbox::run(|| {
        sh("umask 077; mkdir outside; leave outside/torch_77777_0_0; out=$PWD/outside; cd /dev/shm
            ln -s $out/torch_77777_0_0 torch_77777_1_1
            ln -s $out joblib_memmapping_folder_77777_0f_1
            mkfifo torch_77777_2_2
            mkdir torch_77777_3_3 imagenet; leave imagenet/torch_77777_4_4
            leave torch_77777_5_5; ln torch_77777_5_5 my-copy
            leave torch_77777_6_6; chmod 644 torch_77777_6_6
            leave torch_77777_8_8; chmod a-w torch_77777_8_8
            touch torch_77777_7_7; mount --bind $out/torch_77777_0_0 torch_77777_7_7
            for n in 2 3 4; do mkdir joblib_memmapping_folder_77777_0f_$n; done
            mount -t tmpfs nested joblib_memmapping_folder_77777_0f_2; echo x >joblib_memmapping_folder_77777_0f_2/a.pkl
            ln -s $out joblib_memmapping_folder_77777_0f_3/link; mkdir joblib_memmapping_folder_77777_0f_4/inner
            for name in torch_model.pt torch_cache ckpt_shm_0 PostgreSQL.77777 psm_0123abcd; do echo x >$name; done");
        let everything = || sh("find /dev/shm outside -mindepth 1 -printf '%p %i %y %s\\n' | sort");
        let before = everything();
        shm::leave("torch_77777_9_9");
        assert_eq!(collect()["freed_bytes"], shm::PAGE);
        assert_eq!(everything(), before);
        let listed = |name| entry(&json(&["ls"]), "segments", "name", name);
        assert_eq!(listed("torch_model.pt")["verdict"], "unmanaged");
        assert_eq!(listed("torch_77777_6_6")["reason"], "kept: it has a torch name, but its mode is 0644, not 0600");
    });
}

#[test]
fn a_dev_shm_that_is_a_link_is_watched_and_never_collected() {
    sandbox::run(|| {
        sh("mkdir outside; leave outside/nccl-Ondisk");
        let linked =
            |setup: &str| Job::python_under(container(&format!("mount -t tmpfs dev /dev; {setup}")), "pause()");
        let _to_disk = linked(&format!("ln -s {} /dev/shm", scratch("outside").display()));
        let job = linked(
            "mkdir /dev/data; mount -t tmpfs data /dev/data; ln -s /dev/data /dev/shm; leave /dev/data/nccl-Linked",
        );
        assert_eq!(collect()["freed_bytes"], 0);
        let segment = entry(&json(&["ls"]), "segments", "name", "nccl-Linked");
        assert_eq!(segment["reason"], "kept: its mount is reached through a symbolic link");
        sh(&format!("test -e outside/nccl-Ondisk -a -e /proc/{}/root/dev/data/nccl-Linked", job.child_pid()));
    });
}

#[test]
fn a_host_tmpfs_that_is_bound_as_dev_shm_is_not_collected() {
    sandbox::run(|| {
        mount_tmpfs("/run/tmp", "size=1m");
        sh("leave /run/tmp/nccl-inTmp1; echo x >/run/tmp/.shmwarden-removing.1.x");
        let _job = Job::python_under(container("mount --bind /run/tmp /dev/shm"), "pause()");
        assert_eq!(collect()["freed_bytes"], 0);
        let reason = &entry(&json(&["ls"]), "segments", "name", "nccl-inTmp1")["reason"];
        assert!(reason.to_string().contains("the host uses its mount under another path"), "{reason}");
        assert_eq!(sh("LC_ALL=C ls -A /run/tmp"), ".shmwarden-removing.1.x\nnccl-inTmp1");
    });
}

#[test]
fn names_chosen_to_block_the_collector_block_nothing() {
    sandbox::run(|| {
        let too_long = format!("torch_77777_1_{}", "0".repeat(230));
        [too_long.as_str(), ".shmwarden-removing.1.taken", "taken", "nccl-Orphan"].into_iter().for_each(shm::leave);
        (0..100).for_each(|number| shm::leave(format!(".shmwarden-removing.1.flood{number}")));
        let pass = collect();
        assert_eq!(pass["freed_bytes"], shm::PAGE);
        assert!(shm::exists(&too_long) && !shm::exists("nccl-Orphan"));
        assert_eq!(shm::names("flood").len(), 16);
        sh("rm /dev/shm/*flood* /dev/shm/.*flood*");
        assert!(
            collect()["notes"]
                .to_string()
                .contains("cannot restore the name of .shmwarden-removing.1.taken in /dev/shm")
        );
    });
}

#[test]
fn a_young_object_stays_and_a_dry_run_removes_nothing() {
    sandbox::run(|| {
        shm::leave("nccl-Recent");
        assert_kept(&json(&["gc", "--apply"]), "nccl-Recent", "untouched for 10m");
        let dry_run = json(&["gc", "--min-age", "0s"]);
        assert_eq!(entry(&dry_run, "segments", "name", "nccl-Recent")["outcome"], "would_remove");
        assert_eq!((&dry_run["applied"], &dry_run["freed_bytes"]), (&false.into(), &0.into()));
        assert!(shm::exists("nccl-Recent") && !scratch("state").exists());
    });
}
