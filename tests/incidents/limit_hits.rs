//! Jobs reach real limits in a sandbox, and the agent records them.

use serde_json::Value;

use crate::helpers::{FILL_DESCRIPTORS, FILL_MOUNT, list, stop, wait_for_incidents};
use crate::support::job::container;
use crate::support::product::{as_user, shmwarden_as};
use crate::support::{Agent, Job, json, json_of, mount_tmpfs, sandbox, sh, shmwarden, stdout_of};

#[test]
fn a_full_mount_is_one_incident_through_a_restart_and_a_torn_write() {
    sandbox::run(|| {
        assert!(stdout_of(&mut shmwarden(&["incidents"])).starts_with("No incidents are on record."));
        let agent = Agent::start("");
        let filler = Job::python(FILL_MOUNT);
        let incident = wait_for_incidents(1).remove(0);
        assert_eq!([&incident["cause"], &incident["mount"]], ["shm_full", "/dev/shm"]);
        assert_eq!([&incident["pid"], &incident["holders"][0]["pid"]], [filler.pid(); 2]);
        assert_eq!(incident["history"]["used"].as_array().unwrap().last().unwrap(), 64 << 20);

        let scrape = agent.wait_for("shmwarden_incidents_total", &[("cause", "shm_full")], 1.0);
        let pid = filler.pid().to_string();
        assert_eq!(
            scrape.matching("shmwarden_incident_timestamp_seconds", &[("mount", "/dev/shm"), ("pid", &pid)]).len(),
            1
        );
        assert_eq!(scrape.matching("shmwarden_incidents_total", &[("cause", "memory_limit")])[0].value, 0.0);
        agent.wait_for_log("incident shm_full: filler");
        for text in [agent.log(), stdout_of(&mut shmwarden(&["incidents"]))] {
            assert!(text.contains("/dev/shm ran out of space (64 MiB of 64 MiB)") && !text.contains('\x1b'), "{text}");
        }
        stop(agent);
        assert!(!sh("cat state/incidents.jsonl").contains("secret-name"));

        sh(r#"printf '{"version":1,"time":"20' >> state/incidents.jsonl"#);
        let without_agent = json(&["incidents"]);
        assert_eq!((list(&without_agent), &without_agent["agent_running"]), (vec![incident.clone()], &false.into()));

        let agent = Agent::start("");
        let fd_filler = Job::python(FILL_DESCRIPTORS);
        let found = wait_for_incidents(2);
        assert_eq!(
            (&found[0]["cause"], &found[0]["pid"], &found[1]),
            (&"fd_limit".into(), &fd_filler.pid().into(), &incident)
        );
        assert_eq!(list(&json(&["incidents", "--cause", "shm_full", "--since", "1h"])), [incident]);
        stop(agent);
        assert_eq!(list(&json(&["incidents"])), found);
    });
}

#[test]
fn running_out_of_inodes_or_mappings_is_recorded() {
    sandbox::run(|| {
        mount_tmpfs("/dev/shm", "size=64m,nr_inodes=100");
        let _agent = Agent::start("");
        let mut job = Job::python(
            "
try:
    for name in range(200): create(str(name), 0)
except OSError: pause()
fd = os.open('/dev/shm/0', os.O_RDWR)
try:
    while True: map_fd(fd)
except OSError: pause()",
        );
        assert_eq!(wait_for_incidents(1)[0]["cause"], "shm_inodes");
        job.step();
        let incident = wait_for_incidents(2).remove(0);
        assert_eq!((&incident["cause"], &incident["pid"]), (&"map_count".into(), &job.pid().into()));
    });
}

#[test]
fn a_process_at_its_descriptor_limit_does_not_get_the_history_of_a_fuller_process() {
    sandbox::run(|| {
        let _neighbour = Job::python(
            "
import resource
resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
for _ in range(600): os.dup(0)
pause()",
        );
        let _agent = Agent::start("");
        let _job = Job::python(FILL_DESCRIPTORS);
        let incident = wait_for_incidents(1).remove(0);
        let mut history = incident["history"]["used"].as_array().into_iter().flatten();
        assert!(history.all(|used| used.as_u64().unwrap() <= 64), "{incident}");
    });
}

#[test]
fn a_job_that_ends_just_below_its_limits_is_no_incident() {
    sandbox::run(|| {
        mount_tmpfs("/dev/shm", "size=64m,nr_inodes=800");
        let agent = Agent::start("");
        let mut job = Job::python(
            "
import resource
resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
pause()
for step in range(7):
    create(f'large-{step}', (8 << 20) // PAGE)
    for number in range(104): create(f'{step}-{number}', 0)
    for _ in range(30): os.dup(0)
    pause()",
        );
        for step in 1..=7 {
            job.step();
            agent.wait_for("shmwarden_mount_used_bytes", &[], f64::from(step << 23));
        }
        job.resume();
        assert!(job.wait().success());
        sh("rm /dev/shm/*");
        agent.wait_for("shmwarden_mount_used_bytes", &[], 0.0);
        stop(agent);
        assert_eq!(list(&json(&["incidents"])), [] as [Value; 0]);
    });
}

#[test]
fn every_user_learns_of_a_full_host_mount_whose_path_has_a_colon() {
    sandbox::run_as_root(|| {
        mount_tmpfs("/run/pool:a", "size=1m");
        let _agent = Agent::start("[scan]\nextra_mounts = ['/run/pool:a']");
        let _private = Job::python_under(container("mount -t tmpfs -o size=1m shm /dev/shm"), FILL_MOUNT);
        wait_for_incidents(1);
        sh("head -c 1M /dev/zero >/run/pool:a/data");
        wait_for_incidents(2);
        let seen = list(&json_of(&mut shmwarden_as(1002, &["incidents"])));
        assert_eq!(Vec::from_iter(seen.iter().map(|incident| &incident["mount"])), ["/run/pool:a"]);
    });
}

#[test]
fn users_see_their_own_incidents_and_that_the_mount_was_full() {
    sandbox::run_as_root(|| {
        let _agent = Agent::start("");
        let filler = Job::python_under(as_user(1001), FILL_MOUNT);
        wait_for_incidents(1);
        let fd_filler = Job::python_under(as_user(1001), FILL_DESCRIPTORS);
        let all = wait_for_incidents(2);
        assert_eq!([&all[0]["pid"], &all[1]["pid"]], [fd_filler.pid(), filler.pid()]);
        assert_eq!(list(&json_of(&mut shmwarden_as(1001, &["incidents"]))), all);

        let seen = list(&json_of(&mut shmwarden_as(1002, &["incidents"])));
        let [full] = &seen[..] else { panic!("{seen:#?}") };
        assert_eq!(full["cause"], "shm_full");
        assert!(full["pid"].is_null() && full["workload"].is_null() && !full.to_string().contains("filler"), "{full}");
    });
}
