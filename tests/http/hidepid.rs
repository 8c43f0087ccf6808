//! What a local user can learn about other users under `hidepid`, over HTTP and through the commands.

use std::process::Command;

use crate::server::{HASH, PASSWORD, write_web_config};
use crate::support::agent::FAST_SCAN;
use crate::support::job::container;
use crate::support::product::{as_user, shmwarden_as};
use crate::support::{Agent, Job, Scrape, eventually, sandbox, scratch, sh, shmwarden, stdout_of, tools};

const OWNER: u32 = 1001;
const OTHER_USER: u32 = 1002;

const SERVE: [&str; 5] = ["serve", "--config", "config.toml", "--web.listen-address", ":10746"];

/// Prints the metrics from the host `argv[1]`, after the statement `argv[2]` has prepared the socket `s`.
const SCRAPE: &str = "
import base64, socket, sys
family, _, _, _, address = socket.getaddrinfo(sys.argv[1], 10746, type=socket.SOCK_STREAM)[0]
s, login, half_close = socket.socket(family), b'', False
exec(sys.argv[2])
s.connect(address)
s.sendall(b'GET /metrics HTTP/1.0\\r\\nAuthorization: Basic ' + base64.b64encode(login) + b'\\r\\n\\r\\n')
if half_close: s.shutdown(socket.SHUT_WR)
head, _, body = s.makefile('rb').read().partition(b'\\r\\n\\r\\n')
assert b' 200 ' in head, head
print(body.decode(), end='')";

/// Fills most of its container's /dev/shm, and then runs out of descriptors.
const OWNERS_JOB: &str = "
import resource
rename_self('secretive')
create('data', 1900)
resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
try:
    while True: os.dup(0)
except OSError: pause()";

fn scrape_with(mut wrapper: Command, host: &str, preparation: &str) -> Scrape {
    Scrape::parse(&stdout_of(wrapper.args([tools::PYTHON, "-c", SCRAPE, host, preparation])))
}

fn scrape_as(uid: u32) -> Scrape {
    scrape_with(as_user(uid), "127.0.0.1", "")
}

fn start_owners_container() -> Job {
    let mut wrapper = container("mount -t tmpfs -o size=8m shm /dev/shm");
    wrapper.args(["setpriv", &format!("--reuid={OWNER}"), &format!("--regid={OWNER}"), "--clear-groups"]);
    Job::python_under(wrapper, OWNERS_JOB)
}

/// Starts an agent under `wrapper`, waits until it has seen everything that the owner's job does, and runs `test`.
fn with_agent_under(mut wrapper: Command, test: impl FnOnce(&Agent)) {
    std::fs::write(scratch("config.toml"), FAST_SCAN).unwrap();
    let agent = Agent::start_with(wrapper.arg(shmwarden(&[]).get_program()).args(SERVE));
    let _job = start_owners_container();
    agent.wait_for("shmwarden_incidents_total", &[("cause", "fd_limit")], 1.0);
    agent.wait_for("shmwarden_process_shm_bytes", &[("command", "secretive")], 1900.0 * 4096.0);
    test(&agent);
}

fn with_hidepid(test: impl FnOnce(&Agent)) {
    sandbox::run_as_root(|| {
        sh("mount -o remount,hidepid=2 /proc");
        with_agent_under(Command::new("env"), test);
    });
}

fn names_the_owner(text: &str) -> bool {
    ["secretive", "pidns-", "\"1001\""].iter().any(|mark| text.contains(mark))
}

#[track_caller]
fn assert_limited(scrape: &Scrape) {
    assert!(!names_the_owner(&scrape.text) && !scrape.text.contains("fd_limit"), "{}", scrape.text);
    assert_eq!(scrape.sum("shmwarden_scrape_limited", &[]), 1.0);
    assert_eq!(scrape.sum("shmwarden_mount_size_bytes", &[]), f64::from(64 << 20), "only the host's mount");
}

#[track_caller]
fn assert_complete(scrape: &Scrape) {
    assert!(names_the_owner(&scrape.text), "{}", scrape.text);
    assert_eq!(scrape.sum("shmwarden_scrape_limited", &[]), 0.0);
}

#[test]
fn an_ordinary_user_gets_no_details_of_others_from_any_local_address() {
    with_hidepid(|agent| {
        sh("ip link add near type veth peer name far && ip link set near up && ip link set far up
            ip address add 192.0.2.1/24 dev near && ip address add 2001:db8::1/64 dev near nodad
            ip address add fe80::1/64 dev near nodad && ip route add local 198.51.100.0/24 dev lo");
        for host in ["127.0.0.1", "127.9.9.9", "::1", "::ffff:127.0.0.1", "192.0.2.1", "2001:db8::1", "fe80::1%near"] {
            assert_limited(&scrape_with(as_user(OTHER_USER), host, ""));
            assert_complete(&scrape_with(as_user(0), host, ""));
        }
        let bound_to = |device| format!("s.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b'{device}')");
        for (host, preparation) in [
            ("127.0.0.1", "half_close = True".into()),
            ("127.0.0.1", "s.bind(('192.0.2.1', 0))".into()),
            ("127.0.0.1", bound_to("lo")),
            ("192.0.2.1", bound_to("near")),
            ("2001:db8::1", bound_to("near")),
            ("198.51.100.7", "s.bind(('198.51.100.8', 0))".into()),
        ] {
            assert_limited(&scrape_with(as_user(OTHER_USER), host, &preparation));
        }
        agent.wait_for_log("uid 1002 gets limited metrics");
    });
}

#[test]
fn a_user_gets_their_own_workloads_mounts_and_incidents() {
    with_hidepid(|_| {
        let scrape = scrape_as(OWNER);
        assert_eq!(scrape.sum("shmwarden_mount_size_bytes", &[]), f64::from(72 << 20));
        assert_eq!(scrape.sum("shmwarden_workload_shm_bytes", &[]), 1900.0 * 4096.0);
        for name in ["shmwarden_process_shm_bytes", "shmwarden_incident_timestamp_seconds"] {
            assert!(!scrape.matching(name, &[("command", "secretive")]).is_empty(), "{}", scrape.text);
        }
        assert!(!scrape.text.contains("user=\"root\""), "{}", scrape.text);
    });
}

#[test]
fn a_user_gets_only_their_own_leftovers() {
    with_hidepid(|agent| {
        crate::support::shm::leave_as(OWNER, "data");
        crate::support::shm::leave_as(OWNER, "torch_77777_1_1");
        crate::support::json(&["gc", "--apply", "--min-age", "0s", "--assume-full-view"]);
        for name in ["shmwarden_uncollected_bytes", "shmwarden_leaked_bytes_total"] {
            let labels = [("user", "1001")];
            agent.wait_for(name, &labels, 4096.0);
            assert_eq!(scrape_as(OWNER).sum(name, &labels), 4096.0);
        }
        assert_limited(&scrape_as(OTHER_USER));
    });
}

#[test]
fn system_accounts_and_the_agents_user_get_everything() {
    sandbox::run_as_root(|| {
        sh("mount -o remount,hidepid=2 /proc
            printf '#UID_MIN 9\\nUID_MIN\\t 500\\n' >login.defs && mount --bind login.defs /etc/login.defs
            mkdir -p /run/systemd/dynamic-uid && touch /run/systemd/dynamic-uid/61200
            mkdir run state && chown 1003 run state");
        let mut as_service = as_user(1003);
        let capabilities = "+sys_ptrace,+dac_read_search";
        as_service.args(["--inh-caps", capabilities, "--ambient-caps", capabilities]);
        with_agent_under(as_service, |_| {
            for uid in [0, 499, 1003, 61200, 65534] {
                assert_complete(&scrape_as(uid));
            }
            // A directory service may give a person a uid in the range of systemd's dynamic users.
            for uid in [500, 61201, 100_000] {
                assert_limited(&scrape_as(uid));
            }
        });
    });
}

#[test]
fn hidepid_on_the_hosts_proc_applies_although_the_agent_has_its_own_proc() {
    sandbox::run_as_root(|| {
        let mut own_proc = Command::new("unshare");
        own_proc.arg("--mount-proc");
        with_agent_under(own_proc, |agent| {
            assert_complete(&scrape_as(OTHER_USER));
            for hidepid in [1, 2, 4] {
                sh(&format!("mount -o remount,hidepid={hidepid} /proc"));
                assert!(!sh(&format!("cat /proc/{}/mounts", agent.job.pid())).lines().last().unwrap().contains("hid"));
                assert_limited(&scrape_as(OTHER_USER));
            }
        });
    });
}

/// A network namespace at 192.0.2.2 and 2001:db8::2, linked to the sandbox's at .1 and ::1.
fn other_network() -> Command {
    if !std::path::Path::new("/run/netns/other").exists() {
        sh("ip netns add other && ip link add near type veth peer name far netns other && ip link set near up
            ip address add 192.0.2.1/24 dev near && ip address add 2001:db8::1/64 dev near nodad
            ip -n other address add 192.0.2.2/24 dev far && ip -n other address add 2001:db8::2/64 dev far nodad
            ip -n other link set far up && ip -n other link set lo up");
    }
    let mut command = Command::new("nsenter");
    command.arg("--net=/run/netns/other");
    command
}

#[test]
fn another_machine_gets_everything() {
    with_hidepid(|_| {
        // Transparent proxies add such a route. It must not make every address count as local.
        sh("ip route add local default dev lo table 100 && ip -6 route add local default dev lo table 100");
        for host in ["192.0.2.1", "2001:db8::1"] {
            assert_complete(&scrape_with(other_network(), host, ""));
        }
    });
}

#[test]
fn an_ordinary_users_agent_gives_everything_only_to_that_user_and_to_other_machines() {
    sandbox::run_as_root(|| {
        sh("mount -o remount,hidepid=2 /proc");
        std::fs::write(scratch("config.toml"), FAST_SCAN).unwrap();
        let _agent = Agent::start_with(&mut shmwarden_as(OWNER, &SERVE));
        assert_complete(&scrape_as(OWNER));
        assert_complete(&scrape_with(other_network(), "192.0.2.1", ""));
        assert_limited(&scrape_as(OTHER_USER));
    });
}

#[test]
fn an_agent_in_a_pod_gives_the_nodes_users_limited_metrics() {
    sandbox::run_as_root(|| {
        sh("mount -o remount,hidepid=2 /proc");
        let _job = start_owners_container();
        std::fs::write(scratch("config.toml"), FAST_SCAN).unwrap();
        let _agent = Job::start(other_network().arg(shmwarden(&[]).get_program()).args(SERVE));
        eventually("the agent has seen the job", || {
            let output = other_network().args([tools::PYTHON, "-c", SCRAPE, "127.0.0.1", ""]).output().unwrap();
            String::from_utf8_lossy(&output.stdout).contains("secretive").then_some(())
        });
        for host in ["192.0.2.2", "2001:db8::2"] {
            assert_limited(&scrape_with(as_user(OTHER_USER), host, ""));
        }
    });
}

#[test]
fn every_socket_from_systemd_limits_an_ordinary_user() {
    let Some(_) = tools::program("systemd-socket-activate") else { return };
    sandbox::run_as_root(|| {
        sh("mount -o remount,hidepid=2 /proc");
        let _job = start_owners_container();
        std::fs::write(scratch("config.toml"), FAST_SCAN).unwrap();
        let start = |wrapper: &[&str]| {
            let mut command = Command::new("systemd-socket-activate");
            command.args(["-l", "127.0.0.1:10746", "-l", "[::1]:10746"]).args(wrapper);
            command.arg(shmwarden(&[]).get_program()).args(SERVE).arg("--web.systemd-socket");
            let server = crate::server::Server::start_with(&mut command);
            eventually("the agent is ready", || {
                scrape_as(OTHER_USER).text.contains("shmwarden_mount_size_bytes").then_some(())
            });
            server
        };
        let server = start(&[]);
        for host in ["127.0.0.1", "::1"] {
            eventually("root sees the job", || names_the_owner(&scrape_with(as_user(0), host, "").text).then_some(()));
            assert_limited(&scrape_with(as_user(OTHER_USER), host, ""));
        }
        drop(server);

        // As with `PrivateNetwork=yes`, the agent cannot ask who owns a client's socket.
        let _server = start(&["unshare", "--net"]);
        for host in ["127.0.0.1", "::1"] {
            assert_limited(&scrape_with(as_user(OTHER_USER), host, ""));
        }
    });
}

#[test]
fn a_user_with_the_password_gets_everything() {
    sandbox::run_as_root(|| {
        sh("mount -o remount,hidepid=2 /proc");
        let _job = start_owners_container();
        write_web_config(format!("basic_auth_users: {{ada: {HASH}}}"));
        let _server = crate::server::Server::start_with(shmwarden(&["serve"]).args(["--web.config.file", "web.yml"]));
        let login = format!("login = 'ada:{PASSWORD}'.encode()");
        eventually("the metrics name the job", || {
            names_the_owner(&scrape_with(as_user(OTHER_USER), "127.0.0.1", &login).text).then_some(())
        });
    });
}

#[test]
fn neither_the_socket_nor_a_command_names_another_users_container() {
    with_hidepid(|_| {
        let ask = "
import socket
for kind in 'limit_statuses', 'histories':
    with socket.socket(socket.AF_UNIX) as s:
        s.connect('run/agent.sock')
        s.sendall(b'{\"ask\":\"%s\"}\\n' % kind.encode())
        print(s.makefile().read())";
        let answers = |uid| stdout_of(as_user(uid).args([tools::PYTHON, "-c", ask]));
        assert!(answers(OWNER).contains(":/dev/shm"), "{}", answers(OWNER));
        assert!(answers(OTHER_USER).contains("\"/dev/shm\"") && !names_the_owner(&answers(OTHER_USER)));

        for command in ["status", "doctor", "ls", "ps", "incidents", "gc"] {
            let output = shmwarden_as(OTHER_USER, &[command, "--json"]).output().unwrap();
            let printed = String::from_utf8_lossy(&output.stdout);
            assert!(printed.starts_with('{') && !names_the_owner(&printed), "{command}: {printed}");
        }
    });
}
