//! Reading processes: their limits, their segments, and what is unknown without root.

use serde_json::{Value, json};

use crate::support::agent::FAST_SCAN;
use crate::support::product::{as_user, shmwarden_as};
use crate::support::shm::PAGE;
use crate::support::{Agent, Job, entries, entry, eventually, json, json_of, sandbox, sh, stdout_of};

#[test]
fn a_process_is_shown_against_its_own_limits_and_sharing_counts_once() {
    sandbox::run(|| {
        let job = Job::python(
            "import resource, time
resource.setrlimit(resource.RLIMIT_NOFILE, (200, 300))
map_fd(create('shared', 4))
if os.fork() == 0: time.sleep(1000)
os.dup(create('own', 1)); pause()",
        );
        let (pid, count) = (job.pid(), |script: String| sh(&script).parse::<u64>().unwrap());
        for probe in ["auto", "procfs"] {
            let process = entry(&json(&["ps", "--probe", probe]), "processes", "pid", pid);
            for (field, expected) in [
                ("mappings", count(format!("grep -vc vsyscall /proc/{pid}/maps"))),
                ("mappings_limit", count("cat /proc/sys/vm/max_map_count".into())),
                ("open_fds", count(format!("ls /proc/{pid}/fd | wc -l"))),
                ("open_fds_limit", 200),
                ("shm_fds", 3),
                ("shm_mappings", 1),
                ("shm_segments", 2),
                ("shm_bytes", 5 * PAGE),
                ("shm_exclusive_bytes", PAGE),
            ] {
                assert_eq!(process[field], expected, "{field} through {probe}");
            }
        }
        assert_eq!(json(&["status"])["workloads"][0]["shm_bytes"], 5 * PAGE);
    });
}

#[test]
fn a_limit_that_another_process_changes_shows_while_the_process_sleeps() {
    sandbox::run(|| {
        let agent = Agent::start(FAST_SCAN);
        let job = Job::python("create('file'); pause()");
        let pid = job.pid().to_string();
        for limit in [900, 700] {
            sh(&format!("prlimit --pid {pid} --nofile={limit}:"));
            agent.wait_for("shmwarden_process_open_fds_limit", &[("pid", &pid)], limit.into());
        }
    });
}

#[test]
fn a_process_whose_main_thread_has_exited_is_still_a_holder() {
    sandbox::run(|| {
        let job = Job::python(
            "import threading, time
create('open'); fd = create('mapped'); map_fd(fd); os.close(fd)
threading.Thread(target=time.sleep, args=[1000]).start()
print('paused', flush=True); libc.pthread_exit(0)",
        );
        eventually("the main thread has exited", || {
            (sh(&format!("wc -c </proc/{}/maps", job.pid())) == "0").then_some(())
        });
        for probe in ["auto", "procfs"] {
            assert_eq!(entries(&json(&["ls", "--probe", probe]), "segments", "holders", json!([job.pid()])).len(), 2);
            assert!(
                entry(&json(&["ps", "--probe", probe]), "processes", "pid", job.pid())["mappings"].as_u64() > Some(10)
            );
        }
    });
}

#[test]
fn a_reused_pid_inherits_nothing() {
    sandbox::run(|| {
        let agent = Agent::start(FAST_SCAN);
        let mut job = Job::python(
            "import time
def start(command, pages, wanted=None):
    while True:
        if wanted: open('/proc/sys/kernel/ns_last_pid', 'w').write(str(wanted - 1))
        pid = os.fork()
        if pid == 0:
            if wanted in (None, os.getpid()): rename_self(command); create(command, pages); time.sleep(1000)
            os._exit(0)
        if wanted in (None, pid): return pid
        os.waitpid(pid, 0)
pid = start('first', 8); pause()
os.kill(pid, 9); os.waitpid(pid, 0); start('second', 1, pid); pause()",
        );
        let pid = job.child_pid().to_string();
        agent.wait_for("shmwarden_process_shm_bytes", &[("pid", &pid), ("command", "first")], 8.0 * PAGE as f64);
        job.step();
        let scrape =
            agent.wait_for("shmwarden_process_shm_bytes", &[("pid", &pid), ("command", "second")], PAGE as f64);
        assert!(!scrape.text.contains("\"first\""));
        assert_eq!(scrape.sum("shmwarden_segment_bytes", &[("verdict", "unmanaged")]), 8.0 * PAGE as f64);
    });
}

#[test]
fn without_root_unreadable_figures_are_null_and_reported() {
    sandbox::run_as_root(|| {
        let hold =
            |uid| Job::python_under(as_user(uid), &format!("create('{uid}', 2); os.unlink('/dev/shm/{uid}'); pause()"));
        let (own, other) = (hold(1001), hold(1002));
        let processes = json_of(&mut shmwarden_as(1001, &["ps"]));
        assert_eq!(entry(&processes, "processes", "pid", own.pid())["shm_bytes"], 2 * PAGE);
        let hidden = entry(&processes, "processes", "pid", other.pid());
        assert_eq!([&hidden["shm_bytes"], &hidden["shm_segments"], &hidden["mappings"]], [&Value::Null; 3]);
        let mount = entry(&json_of(&mut shmwarden_as(1001, &["status"])), "mounts", "id", "/dev/shm");
        assert_eq!([&mount["unlinked_bytes"], &mount["unattributed_bytes"]], [2 * PAGE; 2]);
        assert!(stdout_of(&mut shmwarden_as(1001, &["ls"])).contains("(permission denied); run as root"));
    });
}
