//! What the agent tells systemd, and the packaged unit under a real systemd.

use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::time::Duration;

use nix::sys::signal::Signal;
use nix::time::{ClockId, clock_gettime};

use crate::guest::Guest;
use crate::support::product::BINARY;
use crate::support::{Agent, eventually, sandbox, scratch, sh};

/// Receives the agent's notifications in systemd's place.
struct Manager(UnixDatagram);

impl Manager {
    fn receive(&self, timeout_seconds: u64) -> Option<String> {
        let mut message = [0; 512];
        self.0.set_read_timeout(Some(Duration::from_secs(timeout_seconds))).unwrap();
        self.0.recv(&mut message).ok().map(|length| String::from_utf8_lossy(&message[..length]).into_owned())
    }

    /// Skips other messages, and returns the first that has `text`.
    #[track_caller]
    fn wait_for(&self, text: &str) -> String {
        eventually(&format!("systemd gets {text}"), || self.receive(1).filter(|message| message.contains(text)))
    }
}

fn start(variables: &str) -> Agent {
    std::fs::write(scratch("config.toml"), "").unwrap();
    let script = format!("{variables} exec {BINARY} serve --probe procfs --config config.toml");
    Agent::start_with(std::process::Command::new("sh").args(["-c", &script]))
}

#[test]
fn the_watchdog_is_pinged_only_while_scans_succeed() {
    sandbox::run(|| {
        let systemd = Manager(UnixDatagram::bind(scratch("notify")).unwrap());
        let agent = start("WATCHDOG_PID=$$ WATCHDOG_USEC=2000000 NOTIFY_SOCKET=$PWD/notify");
        systemd.wait_for("READY=1");
        systemd.wait_for("WATCHDOG=1");

        // Scans fail without /proc. A working HTTP server alone must not ping the watchdog.
        sh("mount -t tmpfs nothing /proc");
        eventually("a scan has failed", || {
            systemd.receive(1);
            (agent.scrape().sum("shmwarden_errors_total", &[("source", "scan")]) > 1.0).then_some(())
        });
        eventually("the watchdog pings stop", || systemd.receive(3).is_none().then_some(()));
        sh("umount /proc");
        systemd.wait_for("WATCHDOG=1");
        assert_eq!(agent.log().matches("cannot list /proc").count(), 1);
    });
}

#[test]
fn an_abstract_socket_is_told_of_the_start_a_reload_a_refused_config_and_the_stop() {
    sandbox::run(|| {
        let address = SocketAddr::from_abstract_name("manager").unwrap();
        let systemd = Manager(UnixDatagram::bind_addr(&address).unwrap());
        // The watchdog is another process's, so no ping may come between the messages below.
        let agent = start("WATCHDOG_PID=1 WATCHDOG_USEC=2000000 NOTIFY_SOCKET=@manager");
        assert_eq!(systemd.wait_for("READY=1"), "READY=1\nSTATUS=watching the node; gc.mode is dry-run\n");

        let now = || Duration::from(clock_gettime(ClockId::CLOCK_MONOTONIC).unwrap()).as_micros();
        let before = now();
        agent.job.signal(Signal::SIGHUP);
        let reloading = systemd.receive(60).unwrap();
        let time = reloading.strip_prefix("RELOADING=1\nMONOTONIC_USEC=").expect(&reloading);
        assert!((before..=now()).contains(&time.trim().parse().unwrap()), "{reloading}");
        assert_eq!(systemd.receive(60).unwrap(), "READY=1\n");
        assert!(agent.log().contains("reloaded the config"));

        std::fs::write(&agent.config, "nonsense").unwrap();
        assert!(systemd.receive(60).unwrap().ends_with("; the new config was refused\n"));
        agent.job.signal(Signal::SIGTERM);
        assert!(systemd.receive(60).unwrap().starts_with("STOPPING=1\n"));
    });
}

#[test]
#[ignore = "boots a virtual machine"]
fn in_a_guest_the_unit_reloads_waits_for_a_certificate_and_takes_sockets() {
    let folder = tempfile::tempdir().unwrap();
    let mut openssl = std::process::Command::new("openssl");
    openssl.args("req -x509 -newkey rsa:2048 -nodes -subj /CN=node -keyout node.key -out node.crt".split(' '));
    assert!(openssl.current_dir(&folder).output().unwrap().status.success());
    let guest = Guest::bare()
        .copy(BINARY, "/usr/bin/shmwarden")
        .copy("systemd/shmwarden.service", "/etc/systemd/system/shmwarden.service")
        .copy(folder.path(), "/guest/certificates");
    let said = guest.option("--timeout", "1200").run("tests/agent/unit.sh");
    assert!(said.contains("the unit works"), "{said}");
}
