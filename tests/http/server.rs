//! Helpers that start an agent with a web config, create certificates and send requests.

use std::fs::File;
use std::net::TcpStream;
use std::process::Command;

use crate::support::agent::ADDRESS;
use crate::support::{Job, eventually, sandbox, scratch, sh, shmwarden, tools};

pub const CURL: &str = "curl --disable --silent --noproxy '*' --max-time 120 --cacert ca.crt";

pub const TLS: &str = "tls_server_config:\n  cert_file: server.crt\n  key_file: server.key\n";

pub const PASSWORD: &str = "open: sesame é";
/// The hash of [`PASSWORD`] at the lowest cost. libxcrypt made all three hashes.
pub const HASH: &str = "$2y$04$GfwtGfoV8drCblrHjtYwW.BWLixplF5.cKd6Zlmf3fy06oCE4EGQ.";
/// The hash of [`PASSWORD`] at cost 8.
pub const SLOW_HASH: &str = "$2y$08$BvhdVE2/i4o0DJ7LGnRTEOxjbplq/YiAGQxqfOjo.jcRB0RK/LOfa";
/// The hash of the password `second`.
pub const SECOND_HASH: &str = "$2y$04$AXCUs1nXMC822gXw4VIWkugRf7POTUaxCJE6rA1V5PEKLVe3AzrIO";

/// Runs `test` in a sandbox that has the authority `ca.crt`, and `server.crt` signed by that authority.
pub fn with_certificates(test: impl FnOnce()) {
    if tools::program("openssl").and(tools::program("curl")).is_some() {
        sandbox::run(|| {
            certificate("ca", "");
            issue("server", "ca", "IP:127.0.0.1");
            test();
        });
    }
}

/// Creates `NAME.crt` and `NAME.key`. Without options, the certificate is a self-signed authority.
pub fn certificate(name: &str, options: &str) {
    sh(&format!(
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN={name} \
         -keyout {name}.key -out {name}.crt {options}"
    ));
}

pub fn issue(name: &str, authority: &str, alternative_names: &str) {
    let signer = format!("-CA {authority}.crt -CAkey {authority}.key");
    certificate(
        name,
        &format!("{signer} -addext basicConstraints=CA:FALSE -addext subjectAltName={alternative_names}"),
    );
}

/// Replaces `web.yml` atomically.
pub fn write_web_config(content: impl AsRef<[u8]>) {
    std::fs::write(scratch("web.new"), content).unwrap();
    std::fs::rename(scratch("web.new"), scratch("web.yml")).unwrap();
}

pub struct Server(pub Job);

impl Server {
    pub fn start(web_config: impl AsRef<[u8]>) -> Self {
        write_web_config(web_config);
        Self::start_with(&mut shmwarden(&["serve", "--web.config.file", "web.yml"]))
    }

    pub fn plain() -> Self {
        Self::start_with(&mut shmwarden(&["serve"]))
    }

    pub fn start_with(command: &mut Command) -> Self {
        let mut job = Job::start(command.stderr(File::create(scratch("agent.log")).unwrap()));
        eventually("the agent listens", || {
            assert!(!job.has_ended(), "the agent ended: {}", log());
            TcpStream::connect(ADDRESS).ok()
        });
        Self(job)
    }

    #[track_caller]
    pub fn wait_for_log(&self, text: &str) {
        eventually(&format!("the log has {text:?}"), || log().contains(text).then_some(()));
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.0.signal(nix::sys::signal::Signal::SIGTERM);
        if std::thread::panicking() {
            eprintln!("--- the agent's log\n{}", log());
        } else {
            self.0.wait();
        }
    }
}

pub fn log() -> String {
    std::fs::read_to_string(scratch("agent.log")).unwrap()
}

pub struct Response {
    /// 0 if there was no HTTP response.
    pub status: u16,
    /// Head and body.
    pub text: String,
}

/// Requests `path` with curl, which trusts `ca.crt`. `options` are read by a shell.
pub fn curl(scheme: &str, path: &str, options: &str) -> Response {
    let text = sh(&format!("{CURL} --include {options} {scheme}://{ADDRESS}{path} || true"));
    let status = text.strip_prefix("HTTP/1.").map_or(0, |rest| rest[2..5].parse().unwrap());
    Response { status, text }
}

/// The HTTP status of a request over TLS, or 0 if there was no response.
pub fn https(options: &str) -> u16 {
    curl("https", "/-/healthy", options).status
}

#[track_caller]
pub fn wait_for_https(options: &str, status: u16) {
    eventually(&format!("curl {options} gets {status}"), || (https(options) == status).then_some(()));
}
