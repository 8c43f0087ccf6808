//! `doctor` on a machine with each kind of problem, and on a healthy machine.

use serde_json::Value;

use super::support::job::container;
use super::support::product::shmwarden_as;
use super::support::{Job, entry, eventually, mount_tmpfs, sandbox, scratch, sh, tools};
use super::{causes, fix_ids, json_from, shell, snippet};

/// Hides the test machine's own /dev/shm size and logind settings.
pub fn make_healthy() {
    mount_tmpfs("/dev/shm", "size=1g");
    if std::path::Path::new("/etc/systemd").is_dir() {
        mount_tmpfs("/etc/systemd", "mode=755");
    }
}

/// The result and the exit status.
pub fn doctor(setup: &str, flags: &str) -> (Value, i32) {
    let output = shell(&format!("ulimit -Sn $(ulimit -Hn)\n{setup}\nshmwarden doctor --json {flags}"));
    (json_from(&output), output.status.code().unwrap())
}

fn finding(result: &Value, cause: &str) -> Value {
    entry(result, "findings", "cause", cause)
}

#[test]
fn a_healthy_machine_gets_a_short_all_clear() {
    sandbox::run(|| {
        make_healthy();
        let _job = Job::python("kept = [create(f'torch_{os.getpid()}_{n}') for n in range(150)]\npause()");
        let (result, status) = doctor("", "--probe procfs");
        assert!(status == 0 && causes(&result).is_empty(), "{result:#}");
        assert_eq!(result["probe"]["kind"], "procfs");
        let text = String::from_utf8(shell("ulimit -Sn $(ulimit -Hn); shmwarden doctor").stdout).unwrap();
        assert!(text.starts_with("All clear.\n") && text.contains("processes outside this container"), "{text}");
    });
}

#[test]
fn only_what_would_fail_the_next_job_is_critical() {
    sandbox::run(|| {
        make_healthy();
        let fill = "mount -t tmpfs -o size=4m shm /dev/shm; fallocate -l 4M /dev/shm/data";
        let _neighbour = Job::python_under(container(fill), "pause()");
        let (result, status) = doctor("", "");
        assert!(status == 0 && finding(&result, "shm_full")["severity"] == "warning", "{result:#}");

        for (options, setup, cause) in [
            ("size=8m", "fallocate -l 7800K /dev/shm/data", "shm_full"),
            ("size=1g,nr_inodes=4", "touch /dev/shm/a /dev/shm/b /dev/shm/c", "shm_inodes"),
            ("size=1g,ro", "", "permission"),
        ] {
            mount_tmpfs("/dev/shm", options);
            let (result, status) = doctor(setup, "");
            let first = &result["findings"][0];
            assert!(status == 3 && first["cause"] == cause && first["severity"] == "critical", "{result:#}");
        }
        let reason = shell("shmwarden doctor | head -n 1").stdout;
        assert!(reason.starts_with(b"permission (critical): "));
    });
}

#[test]
fn a_full_mount_names_the_files_that_ls_cannot_show() {
    sandbox::run(|| {
        mount_tmpfs("/dev/shm", "size=4m");
        let _job = Job::python("fd = create('a', 4 * 2**20 // PAGE)\nos.unlink('/dev/shm/a')\npause()");
        let evidence = finding(&doctor("", "").0, "shm_full")["evidence"].to_string();
        assert!(evidence.contains("4.0 MiB held by") && evidence.contains("ls cannot show"), "{evidence}");
    });
}

#[test]
fn a_risky_setting_gets_a_warning_until_the_printed_fix_is_applied() {
    sandbox::run(|| {
        make_healthy();
        sh("mkdir -p /etc/systemd/logind.conf.d");
        for (setup, cause, fix) in [
            ("mount -o remount,size=64m /dev/shm", "shm_full", "remount"),
            ("ulimit -Sn 1024", "fd_limit", "ulimit"),
            ("ulimit -Sv 2000000", "address_space", "ulimit_v"),
            (
                r"systemctl() { :; }; printf '[Login]\nRemoveIPC=yes\n' >/etc/systemd/logind.conf.d/site.conf",
                "removed_externally",
                "remove_ipc",
            ),
        ] {
            let (result, status) = doctor(setup, "--place shell");
            assert!(status == 0 && causes(&result) == [cause], "{result:#}");
            let fixed = doctor(&format!("{setup}\n{}", snippet(&result["findings"][0], fix)), "").0;
            assert!(causes(&fixed).is_empty(), "{fixed:#}");
        }
        assert_eq!(causes(&doctor("mount -o remount,size=900t /dev/shm", "").0), ["node_memory"]);
    });
}

#[test]
fn leftovers_are_distinguished_from_what_a_job_still_needs() {
    sandbox::run(|| {
        make_healthy();
        let _live = Job::python(
            "open('libc10.so', 'wb').write(bytes(PAGE))\nmap_fd(os.open('libc10.so', os.O_RDWR))\n\
             os.close(create(f'torch_{os.getpid()}_5'))\npause()",
        );
        sh("umask 077; cd /dev/shm; leave torch_31000_16 torch_31000_2736277857_3; echo x >dataset");
        let young = doctor("", "").0;
        assert_eq!(causes(&young), ["stale_name", "orphans"]);
        assert_eq!(finding(&young, "stale_name")["evidence"][0], "Nobody holds torch_31000_16.");
        assert_ne!(finding(&young, "orphans")["certainty"], "confirmed");

        std::fs::write(scratch("config.toml"), "[[gc.rules]]\naction = 'protect'\nproducer = 'torch'").unwrap();
        let protected = doctor("", "--config config.toml").0;
        assert_eq!(finding(&protected, "stale_name")["evidence"][0], "Nobody holds torch_31000_16.");

        std::fs::write(scratch("config.toml"), "[gc]\nmin_age = 0\nassume_full_view = true").unwrap();
        let orphans = finding(&doctor("", "--config config.toml").0, "orphans");
        assert!(
            orphans["certainty"] == "confirmed" && orphans["summary"].to_string().contains("2 files"),
            "{orphans:#}"
        );
        let fixed = doctor(&format!("{} --config config.toml >&2", snippet(&orphans, "gc")), "").0;
        assert!(causes(&fixed).is_empty(), "{fixed:#}");
        assert_eq!(sh("ls /dev/shm | wc -l"), "2");
    });
}

#[test]
fn a_loop_that_keeps_its_batches_is_caught_long_before_it_fails() {
    let Some(python) = tools::torch_1_10() else { return };
    sandbox::run(|| {
        make_healthy();
        let code = "
import time, torch
kept = []
for batch in torch.utils.data.DataLoader([torch.zeros(4)] * 3000, num_workers=1):
    kept.append(batch)
    if len(kept) == 120:
        print('accumulating', flush=True)
    time.sleep(0.1 if len(kept) > 120 else 0)
";
        let mut command = std::process::Command::new("prlimit");
        let job = Job::start(command.arg("--nofile=4096").arg(python).args(["-c", code]));
        job.expect("accumulating");
        let growing = sandbox::eventually("doctor sees the growth", || {
            doctor("", "").0["findings"]
                .get(0)
                .filter(|first| first["evidence"].to_string().contains("Usage grows by"))
                .cloned()
        });
        assert!(
            growing["cause"] == "fd_limit" && growing["summary"].to_string().contains(&format!("pid {}", job.pid()))
        );
        assert!(growing["evidence"][0].to_string().contains("received from other processes"), "{growing:#}");
        assert_eq!(fix_ids(&growing)[0], "copy_tensors");
    });
}

#[test]
fn a_full_extra_mount_is_only_a_warning() {
    sandbox::run(|| {
        make_healthy();
        mount_tmpfs("/run/extra", "size=1m");
        std::fs::write(scratch("config.toml"), "[scan]\nextra_mounts = ['/run/extra']").unwrap();
        let (result, status) = doctor("fallocate -l 1M /run/extra/data", "--config config.toml");
        assert!(status == 0 && finding(&result, "shm_full")["severity"] == "warning", "{result:#}");
    });
}

#[test]
fn another_users_files_are_not_called_unheld_if_their_holders_are_not_visible() {
    sandbox::run_as_root(|| {
        mount_tmpfs("/dev/shm", "size=4m");
        let _job = Job::python("fd = create('torch_31000_16', 4 * 2**20 // PAGE)\npause()");
        let result = json_from(&shmwarden_as(1000, &["doctor", "--json"]).output().unwrap());
        let full = finding(&result, "shm_full");
        assert!(full["evidence"].to_string().contains("not visible") && !fix_ids(&full).contains(&"gc"), "{full:#}");
        assert!(!causes(&result).iter().any(|cause| ["stale_name", "orphans"].contains(cause)), "{result:#}");
    });
}

#[test]
fn a_process_that_fills_the_mount_now_is_named_without_an_agent() {
    sandbox::run(|| {
        make_healthy();
        let _larger = Job::python("fd = create('store', 25_000); pause()");
        for write in ["os.write(fd, bytes(2**17))", "os.close(create(f'{time.time()}', 32))"] {
            let code = format!(
                "import time\nfd = create(str(os.getpid()))\nprint('paused', flush=True)\nwhile True:\n    {write}\n    time.sleep(0.1)"
            );
            let writer = Job::python(&code);
            let names_the_writer = |found: &Value| {
                let evidence = found["evidence"].to_string();
                evidence.contains(&format!("(pid {}, ", writer.pid())) && evidence.contains("filling it now")
            };
            eventually("doctor names the writer", || {
                doctor("", "").0["findings"].get(0).cloned().filter(names_the_writer)
            });
            writer.kill();
        }
    });
}

#[test]
fn loader_settings_are_advised_only_for_a_mount_that_has_tensors() {
    sandbox::run(|| {
        for (name, has_tensors) in [("'dataset'", false), ("f'torch_{os.getpid()}_81_2'", true)] {
            mount_tmpfs("/dev/shm", "size=4m");
            let _job = Job::python(&format!("fd = create({name}, 4 * 2**20 // PAGE)\npause()"));
            let full = finding(&doctor("", "").0, "shm_full");
            assert_eq!(full["fixes"].to_string().contains("workers"), has_tensors, "{full:#}");
            assert!(fix_ids(&full).contains(&"find_segments"), "{full:#}");
        }
    });
}
