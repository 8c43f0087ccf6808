//! The agent's socket, to which every user of the node can connect.

use nix::sys::signal::Signal;

use crate::helpers::{FILL_DESCRIPTORS, list, old_record, wait_for_incidents, write_state};
use crate::support::agent::FAST_SCAN;
use crate::support::product::{as_user, shmwarden_as};
use crate::support::{Agent, Job, eventually, json, json_of, sandbox, sh};

const CLIENT: &str = "
import contextlib, json, socket, time
def connect(request=b''):
    client = socket.socket(socket.AF_UNIX)
    client.connect('run/agent.sock')
    with contextlib.suppress(ConnectionError):
        client.sendall(request)
    return client
def ask(request):
    with connect(request) as client, contextlib.suppress(ConnectionError):
        return client.makefile().read()
    return ''
";

/// Keeps 600 connections open and renews them. They send nothing, send half a request, or never read the answer.
const FLOOD: &str = r#"
import select
requests, clients = [b'', b'{"ask":', b'{"ask":"incidents"}\n'], []
for _ in range(200):
    clients += map(connect, requests)
print('paused', flush=True)
while not select.select([0], [], [], 0.05)[0]:
    clients = clients[3:] + list(map(connect, requests))
pause()
pause()"#;

fn client(uid: u32, script: &str) -> Job {
    Job::python_under(as_user(uid), &format!("{CLIENT}{script}"))
}

fn descriptors(agent: &Agent) -> usize {
    std::fs::read_dir(format!("/proc/{}/fd", agent.job.pid())).unwrap().count()
}

#[test]
fn hundreds_of_idle_and_slow_clients_block_neither_a_scrape_nor_another_user() {
    sandbox::run_as_root(|| {
        // The answer must be larger than a socket's buffer.
        write_state("incidents.jsonl", (1..=20).map(|pid| old_record(pid, 20_000)).collect::<String>());
        let agent = Agent::start("");
        wait_for_incidents(20);
        let idle_descriptors = descriptors(&agent);
        let mut flood = client(1001, FLOOD);
        let asking = r#"
while True:
    pause()
    print(ask(b'{"ask":"incidents"}\n').count('shm_full'))"#;
        let mut others = [0, 1002].map(|uid| client(uid, asking));
        for _ in 0..5 {
            assert!(descriptors(&agent) < idle_descriptors + 40);
            assert_eq!(agent.scrape().sum("shmwarden_mount_size_bytes", &[]), f64::from(64 << 20));
            for other in &mut others {
                other.resume();
                other.expect("20");
                other.expect("paused");
            }
        }
        flood.step();
        eventually("the agent has closed every connection", || (descriptors(&agent) <= idle_descriptors).then_some(()));
    });
}

#[test]
fn oversized_and_malformed_requests_get_no_answer_and_do_no_harm() {
    sandbox::run_as_root(|| {
        let _agent = Agent::start("");
        let script = r#"
pause()
long = b'{"ask":"agent_status","more":"' + b'x' * (64 << 20) + b'"}\n'
wrong = [long, b'[' * 1000 + b'\n', b'\xff\x00\n', b'\n', b'{"ask":"shutdown"}\n', b'{"ask":"object_history"}\n']
print([ask(request) for request in wrong] == [''] * len(wrong))
print(json.loads(ask(b'{"ask":"agent_status"}\n'))['gc_mode'], flush=True)"#;
        let mut job = client(1001, script);
        job.resume();
        job.expect("True");
        job.expect("dry-run");
    });
}

#[test]
fn no_answer_reveals_the_processes_or_objects_of_another_user() {
    sandbox::run_as_root(|| {
        let _agent =
            Agent::start(&format!("{FAST_SCAN}[[gc.rules]]\naction = 'protect'\nuser = 1001\nworkload = 'secretive'"));
        let script =
            format!("rename_self('secretive'); create(f'torch_{{os.getpid()}}_1_1', 10_000){FILL_DESCRIPTORS}");
        let owner = Job::python_under(as_user(1001), &script);
        wait_for_incidents(1);
        // Each request claims the owner's uid. The agent must ignore that.
        let ask_all = r#"
pause()
for kind in 'agent_status', 'limit_statuses', 'histories', 'incidents', 'object_history', 'policy':
    request = {'ask': kind, 'uid': 1001} | {f'{one}_namespace': os.stat(f'/proc/self/ns/{one}').st_ino for one in ('pid', 'time')}
    answer = ask(json.dumps(request).encode() + b'\n')
    assert answer.endswith('\n')
    print(answer.replace('\n', ' '), flush=True)"#;
        // An answer that contains one of these strings reveals the owner's workload, uid or pid.
        let marks = ["secretive".into(), "\"1001\"".into(), ":1001,".into(), format!("\"pid\":{},", owner.pid())];
        let revealed_to = |uid| {
            let mut job = client(uid, ask_all);
            job.resume();
            [(); 6].map(|()| job.line()).map(|answer| marks.iter().any(|mark: &String| answer.contains(mark)))
        };
        eventually("the owner sees its own data", || {
            (revealed_to(1001) == [false, true, true, true, true, true]).then_some(())
        });
        assert_eq!(revealed_to(0), [false, true, true, true, true, true]);
        assert_eq!(revealed_to(1002), [false; 6]);
    });
}

#[test]
fn a_command_ignores_an_agent_that_is_stopped_or_belongs_to_another_user() {
    sandbox::run_as_root(|| {
        write_state("incidents.jsonl", old_record(1, 8));
        let reads_the_files = || {
            let result = json(&["incidents"]);
            assert_eq!((&result["agent_running"], list(&result).len()), (&false.into(), 1));
        };
        let agent = Agent::start("");
        agent.job.signal(Signal::SIGSTOP);
        reads_the_files();

        sh("rm run/agent.sock; chown 1001 run");
        let script = "
server = socket.socket(socket.AF_UNIX)
server.bind('run/agent.sock')
server.listen()
print('paused', flush=True)
while True:
    # Close the first connection, as a busy agent does. The command must try again.
    server.accept()[0].close()
    with server.accept()[0] as peer, contextlib.suppress(ConnectionError):
        peer.recv(100)
        peer.sendall(b'\\n')";
        let _other = client(1001, script);
        reads_the_files();
        // A command of user 1001 does trust the server, because that user runs it.
        assert_eq!(json_of(&mut shmwarden_as(1001, &["incidents"]))["agent_running"], true);
    });
}
