//! Basic authentication, and the rate limit.

use std::io::Write;
use std::net::TcpStream;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;

use crate::server::*;
use crate::support::agent::ADDRESS;
use crate::support::{eventually, sh};

fn login(user: &str, password: &str) -> String {
    format!("--user '{user}:{password}'")
}

/// A connection that has sent a login and not read the response.
fn send_login(user_and_password: &str) -> TcpStream {
    let mut stream = TcpStream::connect(ADDRESS).unwrap();
    let header = format!("Authorization: Basic {}", STANDARD.encode(user_and_password));
    stream.write_all(format!("GET /metrics HTTP/1.1\r\nHost: agent\r\n{header}\r\n\r\n").as_bytes()).unwrap();
    stream.set_nonblocking(true).unwrap();
    stream
}

fn answered(streams: &[TcpStream]) -> usize {
    streams.iter().filter(|stream| stream.peek(&mut [0]).is_ok()).count()
}

#[test]
fn every_page_needs_the_password() {
    with_certificates(|| {
        let _server = Server::start(format!("basic_auth_users:\n  ada: {HASH}\n  1001: {SECOND_HASH}"));
        for path in ["/", "/metrics", "/-/healthy", "/-/ready", "/missing"] {
            let response = curl("http", path, "");
            assert_eq!(response.status, 401, "{path}");
            assert!(response.text.contains("www-authenticate: Basic") && !response.text.contains("shmwarden_"));
        }
        let status = |options: &str| curl("http", "/metrics", options).status;
        assert_eq!([status(&login("ada", PASSWORD)), status(&login("1001", "second"))], [200; 2]);

        // The correct passwords are cached by now. That must not let a wrong one in.
        let wrong = [
            login("ada", "second"),
            login("ada", ""),
            login("ada", HASH),
            login("ada", &format!("{PASSWORD} ")),
            login("Ada", PASSWORD),
            login("", PASSWORD),
            "--header 'Authorization: Basic !!!'".into(),
            format!("--header 'Authorization: Bearer {}'", STANDARD.encode("1001:second")),
        ];
        std::thread::scope(|scope| {
            for options in &wrong {
                scope.spawn(move || assert_eq!(status(options), 401, "{options}"));
            }
        });
        assert!(!log().contains("sesame") && !log().contains(HASH));
    });
}

#[test]
fn a_changed_password_and_a_removed_user_stop_working() {
    with_certificates(|| {
        let _server = Server::start(format!("{TLS}basic_auth_users: {{ada: {HASH}, bob: {HASH}}}"));
        assert_eq!([https(&login("ada", PASSWORD)), https(&login("bob", PASSWORD))], [200; 2]);
        write_web_config(format!("{TLS}basic_auth_users: {{ada: {SECOND_HASH}}}"));
        wait_for_https(&login("ada", "second"), 200);
        assert_eq!([https(&login("ada", PASSWORD)), https(&login("bob", PASSWORD))], [401; 2]);
    });
}

#[test]
fn a_scrape_does_not_queue_behind_password_guesses() {
    with_certificates(|| {
        sh("PATH=$PATH:/usr/sbin ip address add 10.0.0.7/32 dev lo");
        let _server = Server::start(format!("basic_auth_users: {{ada: {SLOW_HASH}, bob: {SLOW_HASH}}}"));
        let scrape = |options: &str| assert_eq!(curl("http", "/metrics", options).status, 200);
        scrape(&login("ada", PASSWORD));

        let guesses: Vec<_> = (0..100).map(|guess| send_login(&format!("ada:{guess}"))).collect();
        eventually("a guess is answered", || (answered(&guesses) > 0).then_some(()));
        // A cached login does not queue, even from the guesser's address.
        // An uncached login from another address is checked before the queued guesses.
        scrape(&login("ada", PASSWORD));
        scrape(&format!("--interface 10.0.0.7 {}", login("bob", PASSWORD)));
        assert!(answered(&guesses) < guesses.len() / 2, "the scrapes waited behind the guesses");
    });
}

#[test]
fn unauthenticated_requests_do_not_use_up_the_rate_limit() {
    with_certificates(|| {
        let _server =
            Server::start(format!("{TLS}basic_auth_users: {{ada: {HASH}}}\nrate_limit: {{interval: 1h, burst: 2}}"));
        let ada = login("ada", PASSWORD);
        assert_eq!(["", "", "", &ada, &ada, &ada].map(https), [401, 401, 401, 200, 200, 429]);
    });
}
