//! A user's file is kept even if its name matches a producer's.

use std::process::Command;

use crate::support::product::BINARY;
use crate::support::{Agent, Job, entry, eventually, json, sandbox, scratch, sh, shm, shmwarden, stdout_of, tools};
use crate::{APPLY, ENFORCE, assert_kept, collect};

fn reason_of(name: &str) -> String {
    let segment = entry(&json(&["ls", "--config", "config.toml"]), "segments", "name", name);
    assert_eq!(segment["verdict"], "unmanaged", "{segment}");
    segment["reason"].as_str().unwrap().into()
}

#[test]
fn checkpoints_and_notes_with_a_producers_name_stay() {
    let Some(python) = tools::torch() else { return };
    sandbox::run(|| {
        let save = "import torch
for name in ['0_1000', '20261229_025053', '77777_1000']: torch.save(torch.zeros(9), '/dev/shm/torch_' + name)
torch.from_file('/dev/shm/torch_1000_64', shared=True, size=64)[32:] = 1";
        sh(&format!(
            "umask 077; {} -c \"{save}\"; cd /dev/shm; : >nccl-README
            for name in nccl-output nccl-config nccl-Output sem.mp-training vllm_offload_notes.mmap; do echo NCCL_DEBUG=INFO >$name; done
            for name in lmcache_l1_pool_2026 mpich_vci_20261230_1 osc_rdma.results.20261230.1 opx.shm.20261230-01.1.1 \\
                triton_python_backend_shm_region_1; do head -c 1100000 /dev/zero >$name; done
            head -c 8192 /dev/zero >vllm_offload_backup.mmap; leave nccl-commid
            folder=joblib_memmapping_folder_77777_0f_1; mkdir $folder; echo >$folder/1.pkl; echo >$folder/2.pkl; chmod a-w $folder/2.pkl
            mkdir joblib_memmapping_folder_2026_01; echo >joblib_memmapping_folder_2026_01/model.pt",
            python.display()
        ));
        let everything = || sh("find /dev/shm -mindepth 1 -type f -printf '%p %s %A@\\n' | sort");
        let before = everything();
        let agent = Agent::start(ENFORCE);
        shm::leave("nccl-Canary");
        agent.wait_for("shmwarden_gc_removed_total", &[], 1.0);
        assert_eq!(collect()["freed_bytes"], 0);
        assert_eq!(everything(), before);
        assert!(reason_of("torch_77777_1000").contains("not the content that the producer writes"));
        assert!(reason_of("nccl-commid").contains("a person may have chosen its name"));
    });
}

#[test]
fn gc_lists_a_file_with_foreign_content_with_or_without_other_orphans() {
    sandbox::run(|| {
        sh("umask 077; echo notes >/dev/shm/torch_77777_1_1");
        let screen = stdout_of(&mut shmwarden(&["gc", "--min-age", "0s"]));
        assert!(screen.contains("not the content that the producer writes") && !screen.contains("ls --"), "{screen}");
        shm::leave("torch_77777_1_2");
        assert_kept(&collect(), "torch_77777_1_1", "not the content that the producer writes");
        assert_eq!(shm::names(""), ["torch_77777_1_1"]);
    });
}

#[test]
fn a_leftover_whose_name_may_be_a_word_is_removed_once_its_producer_was_seen_to_hold_it() {
    sandbox::run(|| {
        let agent = Agent::start(ENFORCE);
        // A stand-in for the library, since shmwarden checks only its name.
        sh("head -c 4096 /dev/zero >libnccl.so.2");
        let nccl = Job::python("map_fd(os.open('libnccl.so.2', os.O_RDWR)); create_leftover('nccl-k3jq9z'); pause()");
        let other = Job::python("create_leftover('nccl-commid'); pause()");
        agent.wait_for("shmwarden_segments", &[("producer", "nccl"), ("verdict", "in_use")], 2.0);
        agent.wait_for_inventory();
        [nccl, other].into_iter().for_each(Job::kill);
        agent.wait_for("shmwarden_gc_removed_total", &[], 1.0);
        agent.wait_for("shmwarden_segments", &[("producer", "nccl"), ("verdict", "unmanaged")], 1.0);
        assert_eq!(shm::names(""), ["nccl-commid"]);
    });
}

#[test]
fn the_agents_own_read_does_not_count_as_a_use_even_if_it_changes_the_access_time() {
    sandbox::run_as_root(|| {
        shm::leave_as(1001, "torch_77777_1_1");
        let accessed = || sh("stat -c %x /dev/shm/torch_77777_1_1");
        let before = accessed();
        std::fs::write(scratch("config.toml"), ENFORCE.replace("'enforce'", "'dry-run'").replace("= 0", "= '3s'"))
            .unwrap();
        let mut without = Command::new("setpriv");
        let agent =
            Agent::start_with(without.args(["--bounding-set=-fowner", BINARY, "serve", "--config", "config.toml"]));
        agent.wait_for("shmwarden_orphans", &[], 1.0);
        assert_ne!(accessed(), before, "without CAP_FOWNER a read changes the access time");
        let passes = || agent.scrape().sum("shmwarden_gc_passes_total", &[]);
        let goal = passes() + 4.0;
        eventually("the file has been listed again", || {
            assert_eq!(agent.scrape().sum("shmwarden_orphans", &[]), 1.0);
            (passes() >= goal).then_some(())
        });
        assert_eq!(json(&[&APPLY[..2], &["--min-age", "6s"]].concat())["freed_bytes"], shm::PAGE);
    });
}
