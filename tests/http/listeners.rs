//! Where the agent serves: addresses, sockets from systemd, and the path of the metrics.

use std::process::Command;

use crate::server::{Server, log};
use crate::support::agent::{ADDRESS, get, request};
use crate::support::product::BINARY;
use crate::support::{Agent, Job, eventually, sandbox, scratch, sh, shmwarden, tools};

fn serves_metrics(address: &str) -> bool {
    request(address, "GET /metrics", "").is_some_and(|response| response.text().contains("shmwarden_build_info"))
}

#[track_caller]
fn assert_fails(args: &[&str], status: i32, message: &str) {
    let output = shmwarden(args).output().unwrap();
    let error = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.code() == Some(status) && error.contains(message), "{args:?}: {}: {error}", output.status);
}

/// systemd-socket-activate starts the agent at the first connection or datagram.
fn activated(options: &str, flags: &str) -> Command {
    let mut command = Command::new("systemd-socket-activate");
    command.args(["-E", "RUNTIME_DIRECTORY", "-E", "STATE_DIRECTORY"]).args(options.split(' '));
    command.args([BINARY, "serve"]).args(flags.split(' '));
    command
}

#[test]
fn every_listen_address_is_served_however_it_is_spelt() {
    sandbox::run(|| {
        sh("echo 1 >/proc/sys/net/ipv6/bindv6only && ip address add fe80::1/64 dev lo nodad
            printf '::1 node\\n127.0.0.5 node\\n192.0.2.9 node\\n' >hosts && mount --bind hosts /etc/hosts");
        let mut serve = shmwarden(&["serve", "--web.listen-address", ADDRESS, "--web.config.file="]);
        serve.args(
            [":9100", "[::]:9101", "0.0.0.0:9102", "node:9103", "[fe80::1%lo]:9104"]
                .map(|address| format!("--web.listen-address={address}")),
        );
        let _agent = Agent::start_with(serve.args(["--web.systemd-socket", "--no-web.systemd-socket"]));
        for address in [
            "127.0.0.1:9100",
            "[::1]:9100",
            "127.0.0.1:9101",
            "[::1]:9101",
            "127.0.0.1:9102",
            "127.0.0.5:9103",
            "[::1]:9103",
            "[fe80::1%1]:9104",
        ] {
            assert!(serves_metrics(address), "{address}");
        }
        assert!(!serves_metrics("127.0.0.1:9103"));
    });
}

#[test]
fn the_config_takes_a_list_of_addresses_and_the_flag_replaces_it() {
    sandbox::run(|| {
        let agent = Agent::start(&format!("[web]\nlisten_address = ['[::1]:9100', '{ADDRESS}']"));
        assert!(serves_metrics("[::1]:9100"));
        agent.job.signal(nix::sys::signal::Signal::SIGTERM);
        { agent }.job.wait();
        let _agent =
            Agent::start_with(&mut shmwarden(&["serve", "--config=config.toml", "--web.listen-address", ADDRESS]));
        assert!(!serves_metrics("[::1]:9100"));
    });
}

#[test]
fn addresses_that_overlap_are_all_served() {
    sandbox::run(|| {
        let overlapping = "'127.0.0.1:9100', '0.0.0.0:9100', '[::]:9100', 'localhost:9101', '127.0.0.1:9101'";
        let _agent = Agent::start(&format!("[web]\nlisten_address = ['{ADDRESS}', '{ADDRESS}', {overlapping}]"));
        assert!(["127.0.0.1:9100", "[::1]:9100", "127.0.0.1:9101"].into_iter().all(serves_metrics));
    });
}

#[test]
fn an_address_or_path_that_cannot_be_served_is_named() {
    sandbox::run(|| {
        for (flags, status, message) in [
            ("--web.listen-address=192.0.2.9:9100", 1, "cannot listen on 192.0.2.9:9100"),
            ("--web.listen-address=9100", 2, "expected an address such as"),
            ("--web.systemd-socket", 1, "systemd passed no socket"),
            ("--web.telemetry-path=metrics", 2, "begins with a slash"),
            ("--web.telemetry-path=/a?b", 2, "may have only letters"),
            ("--web.telemetry-path=//a", 2, "an empty part"),
            ("--web.telemetry-path=/-/ready", 2, "used by a health check"),
        ] {
            assert_fails(&Vec::from_iter(["serve"].into_iter().chain(flags.split(' '))), status, message);
        }
    });
}

#[test]
fn the_telemetry_path_moves_the_metrics_and_leaves_the_health_checks() {
    sandbox::run(|| {
        let agent = Agent::start_with(&mut shmwarden(&["serve", "--web.telemetry-path", "/shm/metrics"]));
        assert!(get(ADDRESS, "/shm/metrics").contains("shmwarden_build_info"));
        assert!(get(ADDRESS, "/").contains("href=\"shm/metrics\""));
        let moved = request(ADDRESS, "GET /metrics", "").unwrap();
        assert!(moved.status == 404 && moved.text().contains("at /shm/metrics"));
        agent.job.signal(nix::sys::signal::Signal::SIGTERM);
        { agent }.job.wait();

        let _agent = Agent::start_with(&mut shmwarden(&["serve", "--web.telemetry-path=/"]));
        assert!(get(ADDRESS, "/").contains("shmwarden_build_info") && serves_metrics(ADDRESS));
        assert_eq!(get(ADDRESS, "/-/healthy"), "Healthy.\n");
    });
}

#[test]
fn sockets_from_systemd_are_served_in_place_of_the_addresses() {
    let Some(_) = tools::program("systemd-socket-activate") else { return };
    sandbox::run(|| {
        let flags = "--web.systemd-socket --web.listen-address=127.0.0.1:9101";
        let server = Server::start_with(&mut activated(&format!("-l {ADDRESS} -l 9100"), flags));
        server.wait_for_log(&format!("listens on {ADDRESS}, [::]:9100"));
        let addresses = [ADDRESS, "127.0.0.1:9100", "[::1]:9100", "127.0.0.1:9101"];
        assert_eq!(addresses.map(serves_metrics), [true, true, true, false]);
    });
}

#[test]
fn a_socket_from_systemd_that_cannot_be_used_is_named() {
    let Some(_) = tools::program("systemd-socket-activate") else { return };
    sandbox::run(|| {
        let unix = format!("-l {ADDRESS} -l {}", scratch("web.sock").display());
        for (options, flags, status, message) in [
            (unix.as_str(), "--web.systemd-socket", 2, "socket 2 from systemd: it is not a listening TCP socket"),
            (&format!("--datagram -l {ADDRESS}"), "--web.systemd-socket", 2, "not a listening TCP socket"),
            (&format!("-l {ADDRESS}"), "--probe=procfs", 1, "to serve on them, add --web.systemd-socket"),
        ] {
            let log_file = std::fs::File::create(scratch("agent.log")).unwrap();
            let mut agent = Job::start(activated(options, flags).stderr(log_file));
            eventually("the agent has started and failed", || {
                let _ = std::net::TcpStream::connect(ADDRESS);
                std::net::UdpSocket::bind("127.0.0.1:0").unwrap().send_to(b"start", ADDRESS).unwrap();
                agent.has_ended().then_some(())
            });
            assert!(agent.wait().code() == Some(status) && log().contains(message), "{options}: {}", log());
        }
    });
}

#[test]
fn sockets_that_were_meant_for_another_process_are_not_taken() {
    sandbox::run(|| {
        let mut serve = shmwarden(&["serve", "--web.systemd-socket"]);
        let output = serve.env("LISTEN_PID", "1").env("LISTEN_FDS", "1").output().unwrap();
        assert!(String::from_utf8_lossy(&output.stderr).contains("systemd passed no socket"), "{output:?}");
    });
}
