//! Commands and the Slurm epilog use the running agent's policy and history.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixListener;

use nix::sys::signal::Signal;

use crate::support::product::{BINARY, shmwarden_as};
use crate::support::{Agent, Job, entry, eventually, json, json_of, sandbox, scratch, sh, shm, shmwarden, stdout_of};
use crate::{APPLY, ENFORCE, assert_kept};

fn dry_run() -> String {
    ENFORCE.replace("enforce", "dry-run")
}

#[test]
fn no_command_removes_what_the_agent_protects() {
    sandbox::run_as_root(|| {
        shm::leave_as(1001, "torch_77777_1_1");
        let agent = Agent::start(&format!("{}[[gc.rules]]\naction = 'protect'\nuser = 1001", dry_run()));
        std::fs::write(scratch("own.toml"), "[[gc.rules]]\naction = 'collect'\nproducer = 'torch'").unwrap();
        std::os::unix::fs::symlink(scratch("run"), "/run/shmwarden").unwrap();
        let mut as_owner = shmwarden_as(1001, &APPLY);
        for pass in [
            json(&APPLY),
            json(&[&APPLY[..], &["--config", "own.toml"]].concat()),
            json_of(as_owner.env_remove("RUNTIME_DIRECTORY")),
        ] {
            assert_eq!(pass["freed_bytes"], 0);
        }
        let listed = entry(&json(&["ls", "--config", "own.toml"]), "segments", "name", "torch_77777_1_1");
        assert_eq!(listed["reason"], "kept: rule 1 of the running agent protects it");

        agent.job.signal(Signal::SIGSTOP);
        let refusal = shmwarden(&APPLY).output().unwrap();
        assert!(
            refusal.status.code() == Some(1) && String::from_utf8_lossy(&refusal.stderr).contains("does not answer")
        );
        assert!(shm::exists("torch_77777_1_1"));
        agent.job.signal(Signal::SIGKILL);
        drop(agent);
        eventually("the agent has exited", || shmwarden(&APPLY).output().unwrap().status.success().then_some(()));
        assert!(!shm::exists("torch_77777_1_1"));
    });
}

#[test]
fn a_command_says_to_restart_an_agent_of_another_version() {
    sandbox::run(|| {
        std::fs::create_dir_all(scratch("run")).unwrap();
        let listener = UnixListener::bind(scratch("run/agent.sock")).unwrap();
        // As an older agent does, this closes the connection on a request that it does not know.
        std::thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                let mut request = String::new();
                if BufReader::new(&stream).read_line(&mut request).is_ok() && request.contains("incidents") {
                    let _ = stream.write_all(b"\n");
                }
            }
        });
        shm::leave("torch_77777_1_1");
        for (args, status) in [(&APPLY[..], 1), (&["gc", "--history"], 1), (&["status"], 0), (&["ls"], 0)] {
            let output = shmwarden(args).output().unwrap();
            let error = String::from_utf8(output.stderr).unwrap();
            assert!(output.status.code() == Some(status) && error.contains("Restart the agent."), "{args:?}: {error}");
        }
        assert!(shm::exists("torch_77777_1_1"));
    });
}

#[test]
fn a_command_counts_the_age_from_when_the_agent_last_saw_a_holder() {
    sandbox::run(|| {
        let agent = Agent::start(&dry_run());
        let holder = Job::python("create_leftover('nccl-Held01'); pause()");
        let began = std::time::Instant::now();
        while began.elapsed().as_secs() < 25 {
            agent.wait_for_inventory();
        }
        holder.kill();
        let after_20s = [&APPLY[..2], &["--min-age", "20s"]].concat();
        assert_kept(&json(&after_20s), "nccl-Held01", "too young");
        assert_eq!(json_of(shmwarden(&after_20s).env("RUNTIME_DIRECTORY", "/nowhere"))["freed_bytes"], shm::PAGE);
    });
}

#[test]
fn the_epilog_removes_only_in_enforce() {
    sandbox::run(|| {
        sh(&format!("mount -t tmpfs bin /usr/local/bin; ln -s {BINARY} /usr/local/bin/shmwarden"));
        let epilog = || {
            let mut epilog = std::process::Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/packaging/slurm/epilog"));
            stdout_of(epilog.env("SLURM_JOB_UID", "0").env("SLURM_JOB_ID", "7"));
            shm::exists("torch_77777_1_1")
        };
        shm::leave("torch_77777_1_1");
        assert!(epilog(), "dry-run is the default");
        let agent = Agent::start("[gc]\nmode = 'off'");
        assert!(epilog());
        std::fs::write(&agent.config, "[gc]\nmode = 'enforce'").unwrap();
        agent.wait_for("shmwarden_gc_mode", &[("mode", "enforce")], 1.0);
        assert!(!epilog());
    });
}
