//! Clients that misbehave must not block Prometheus's scrapes.

use std::io::{ErrorKind, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use crate::server::*;
use crate::support::agent::{ADDRESS, request};
use crate::support::product::{BINARY, as_user};
use crate::support::{Agent, Job, eventually, sandbox, sh, shmwarden};

const REQUEST: &str = "GET /metrics HTTP/1.1\r\nHost: agent\r\n\r\n";
const MAX_CONNECTIONS: usize = 128;

fn connect_and_send(bytes: &[u8]) -> TcpStream {
    let mut stream = TcpStream::connect(ADDRESS).unwrap();
    stream.set_read_timeout(Some(Duration::from_secs(120))).unwrap();
    // The agent may hang up first.
    let _ = stream.write_all(bytes);
    stream
}

fn connect_many(bytes: &[u8]) -> Vec<TcpStream> {
    (0..300).map(|_| connect_and_send(bytes)).collect()
}

/// Reads until the agent closes the connection, which it must do.
#[track_caller]
fn read_until_closed(mut stream: TcpStream) -> String {
    let mut response = Vec::new();
    if let Err(error) = stream.read_to_end(&mut response) {
        assert_eq!(error.kind(), ErrorKind::ConnectionReset);
    }
    String::from_utf8_lossy(&response).into_owned()
}

fn sockets_of(pid: u32) -> usize {
    sh(&format!("find /proc/{pid}/fd -lname 'socket:*' || true")).lines().count()
}

#[test]
fn a_scrape_gets_through_hundreds_of_idle_and_slow_clients() {
    sandbox::run(|| {
        let agent = Agent::start("");
        let idle = sockets_of(agent.job.pid());
        for sent in
            ["", &REQUEST[..30], &REQUEST.repeat(5), "POST / HTTP/1.1\r\nHost: a\r\nContent-Length: 999\r\n\r\nx"]
        {
            let _connections = connect_many(sent.as_bytes());
            assert_eq!(agent.scrape().sum("shmwarden_build_info", &[]), 1.0, "{sent}");
            assert!(sockets_of(agent.job.pid()) <= idle + MAX_CONNECTIONS, "{sent}");
        }
        eventually("the agent has closed the connections", || (sockets_of(agent.job.pid()) <= idle).then_some(()));
    });
}

#[test]
fn a_client_that_does_not_read_costs_little_kernel_memory_and_none_once_closed() {
    sandbox::run(|| {
        let agent = Agent::start("");
        let reader = connect_and_send(REQUEST.repeat(200).as_bytes());
        let address = reader.local_addr().unwrap();
        let unsent = || -> u32 {
            let sockets = procfs::net::tcp().unwrap().into_iter();
            sockets.filter(|socket| socket.remote_address == address).map(|socket| socket.tx_queue).sum()
        };
        eventually("answers pile up", || (unsent() > 32 << 10).then_some(()));
        // The agent serves connections in turn, so each scrape lets it queue one more response for `reader`.
        let sent: usize = (0..100).map(|_| agent.scrape().text.len()).sum();
        assert!(sent > 512 << 10 && unsent() < 256 << 10, "{} of {sent} bytes wait", unsent());
        let _connections = connect_many(b"");
        agent.scrape();
        assert_eq!(unsent(), 0);
    });
}

#[test]
fn a_scrape_gets_through_hundreds_of_stalled_handshakes() {
    with_certificates(|| {
        let _server = Server::start(TLS);
        let _connections = connect_many(b"\x16\x03\x01\x02\x00\x01");
        assert!(curl("https", "/metrics", "").text.contains("shmwarden_build_info"));
    });
}

#[test]
fn connections_from_one_address_replace_only_each_other() {
    sandbox::run(|| {
        sh("PATH=$PATH:/usr/sbin ip address add 10.0.0.7/32 dev lo");
        let _server = Server::start_with(&mut shmwarden(&["serve", "--web.listen-address", "0.0.0.0:10746"]));
        let mut prometheus = TcpStream::connect("10.0.0.7:10746").unwrap();
        prometheus.write_all(b"HEAD /-/healthy HTTP/1.1\r\nHost: agent\r\n\r\n").unwrap();
        let mut connections = connect_many(b"");
        assert!(request(ADDRESS, "GET /-/healthy", "").is_some());
        assert_eq!(read_until_closed(connections.remove(0)), "");
        prometheus.write_all(b"GET /metrics HTTP/1.0\r\n\r\n").unwrap();
        assert!(read_until_closed(prometheus).contains("shmwarden_build_info"));
    });
}

#[test]
fn one_users_connections_on_loopback_replace_only_each_other() {
    sandbox::run_as_root(|| {
        let _agent = Agent::start("");
        let mut prometheus = connect_and_send(b"HEAD /-/healthy HTTP/1.1\r\nHost: agent\r\n\r\n");
        let script = "
import socket
connections = [socket.create_connection(('127.0.0.1', 10746)) for _ in range(300)]
pause()";
        let _user = Job::python_under(as_user(1001), script);
        assert!(request(ADDRESS, "GET /-/healthy", "").is_some());
        let _ = prometheus.write_all(b"GET /metrics HTTP/1.0\r\n\r\n");
        assert!(read_until_closed(prometheus).contains("shmwarden_build_info"));
    });
}

#[test]
fn a_client_that_sends_its_request_slowly_is_disconnected() {
    sandbox::run(|| {
        let _agent = Agent::start("");
        let stream = connect_and_send(b"GET /metrics HTTP/1.1\r\nSlow: ");
        let (mut writer, done) = (stream.try_clone().unwrap(), AtomicBool::new(false));
        std::thread::scope(|scope| {
            scope.spawn(|| {
                while !done.load(Ordering::Relaxed) && writer.write_all(b"x").is_ok() {
                    std::thread::sleep(Duration::from_millis(200));
                }
            });
            let response = std::panic::catch_unwind(|| read_until_closed(stream));
            done.store(true, Ordering::Relaxed);
            assert_eq!(response.unwrap(), "");
        });
    });
}

#[test]
fn oversized_and_malformed_requests_are_refused() {
    sandbox::run(|| {
        let agent = Agent::start("");
        let long = "x".repeat(32 << 10);
        for (sent, status) in [
            (format!("GET /{long} HTTP/1.1\r\n\r\n"), 431),
            (format!("GET / HTTP/1.1\r\nCookie: {long}\r\n\r\n"), 431),
            (format!("GET / HTTP/1.1\r\n{}\r\n", "A: b\r\n".repeat(1000)), 431),
            (format!("POST /metrics HTTP/1.1\r\nContent-Length: {}\r\n\r\n{long}", 1u64 << 40), 405),
            ("\0\x01\x02 nonsense\r\n\r\n".into(), 400),
        ] {
            let response = read_until_closed(connect_and_send(sent.as_bytes()));
            assert!(response.starts_with(&format!("HTTP/1.1 {status}")), "{:?}: {response}", &sent[..12]);
        }
        // A body without end is not read, so writing it fails long before a gigabyte.
        let mut endless = connect_and_send(b"GET /metrics HTTP/1.1\r\nContent-Length: 999999999999\r\n\r\n");
        assert!((0..32 << 10).any(|_| endless.write_all(long.as_bytes()).is_err()));
        assert_eq!(agent.scrape().sum("shmwarden_build_info", &[]), 1.0);
    });
}

#[test]
fn clients_cannot_take_the_descriptors_that_the_scan_needs() {
    sandbox::run(|| {
        let agent = Agent::start_with(Command::new("prlimit").args(["--nofile=100:100", BINARY, "serve"]));
        let _connections = connect_many(b"");
        sh("head -c 8192 /dev/zero > /dev/shm/late");
        agent.wait_for("shmwarden_mount_used_bytes", &[("mount", "/dev/shm")], 8192.0);
        assert!(!agent.log().contains("Too many open files"), "{}", agent.log());
    });
}

#[test]
fn the_server_recovers_after_running_out_of_descriptors() {
    sandbox::run(|| {
        let server = Server::plain();
        eventually("the agent is ready", || {
            request(ADDRESS, "GET /-/ready", "").filter(|response| response.status == 200)
        });
        let limit_descriptors = |count| sh(&format!("prlimit --pid {} --nofile={count}:", server.0.pid()));
        limit_descriptors(3);
        let scrape = connect_and_send(b"GET /metrics HTTP/1.0\r\n\r\n");
        server.wait_for_log("cannot accept an HTTP connection: Too many open files");
        // The server retries about twenty times meanwhile.
        std::thread::sleep(Duration::from_secs(2));
        assert!(log().matches("cannot accept an HTTP").count() < 10, "the server floods the log");
        limit_descriptors(1000);
        assert!(read_until_closed(scrape).contains("shmwarden_build_info"));
    });
}

#[test]
fn a_port_in_use_is_named_in_the_error() {
    sandbox::run(|| {
        let other_program = TcpListener::bind(ADDRESS).unwrap();
        let output = shmwarden(&["serve"]).output().unwrap();
        let error = String::from_utf8_lossy(&output.stderr);
        assert_eq!(output.status.code(), Some(1), "{error}");
        assert!(
            error.contains(ADDRESS) && error.contains("in use") && error.contains("--web.listen-address"),
            "{error}"
        );

        // Neither the failed start nor a previous agent's connections block the port.
        drop(other_program);
        for _ in 0..2 {
            let _server = Server::plain();
            assert!(request(ADDRESS, "GET /-/healthy", "").is_some());
        }
    });
}
