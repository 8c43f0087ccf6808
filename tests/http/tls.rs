//! The server's side of TLS: certificates, rotation, versions and cipher suites.

use crate::server::*;
use crate::support::agent::ADDRESS;
use crate::support::{Prometheus, Scrape, eventually, sh, tools};

fn served_subject() -> String {
    sh(&format!("openssl s_client -connect {ADDRESS} </dev/null | openssl x509 -noout -subject")).replace(' ', "")
}

fn metric(name: &str) -> f64 {
    let response = curl("https", "/metrics", "");
    Scrape::parse(response.text.split_once("\r\n\r\n").unwrap().1).sum(name, &[])
}

#[test]
fn prometheus_scrapes_with_a_certificate_and_a_password_and_gets_nothing_without() {
    let Some(_) = tools::program("prometheus") else { return };
    with_certificates(|| {
        issue("prometheus", "ca", "DNS:prometheus");
        let clients = "  client_auth_type: RequireAndVerifyClientCert\n  client_ca_file: ca.crt";
        let _server = Server::start(format!("{TLS}{clients}\nbasic_auth_users: {{prometheus: {HASH}}}"));
        let identity =
            "scheme: https, tls_config: {ca_file: ca.crt, cert_file: prometheus.crt, key_file: prometheus.key}";
        let login = |user, password| format!("basic_auth: {{username: {user}, password: '{password}'}}");
        let right = login("prometheus", PASSWORD);
        let jobs = [
            ("right", format!("{identity}, {right}")),
            ("wrong-password", format!("{identity}, {}", login("prometheus", "guess"))),
            ("wrong-user", format!("{identity}, {}", login("grafana", PASSWORD))),
            ("no-password", identity.to_owned()),
            ("no-certificate", format!("scheme: https, tls_config: {{ca_file: ca.crt}}, {right}")),
            ("no-tls", right),
        ];
        let jobs = jobs
            .map(|(name, how)| format!("{{job_name: {name}, {how}, static_configs: [{{targets: ['{ADDRESS}']}}]}}"));
        let prometheus =
            Prometheus::start(&format!("global: {{scrape_interval: 3s}}\nscrape_configs: [{}]", jobs.join(",")));

        prometheus.wait_for("count(up) == 6 and count(shmwarden_build_info{job='right'})");
        assert_eq!(prometheus.query("max_over_time(up[1h]) == 0").len(), 5);
        assert_eq!(prometheus.query("max_over_time(scrape_samples_scraped[1h]) == 0").len(), 5);
    });
}

#[test]
fn a_certificate_rotates_without_a_restart_and_half_a_rotation_does_no_harm() {
    with_certificates(|| {
        let server = Server::start(TLS);
        assert_eq!(served_subject(), "subject=CN=server");
        let expiry = metric("shmwarden_web_certificate_expiry_timestamp_seconds");
        let end = sh("date +%s -d \"$(openssl x509 -in server.crt -noout -enddate | cut -d= -f2)\"");
        assert_eq!(expiry.to_string(), end);

        issue("renewed", "ca", "IP:127.0.0.1 -days 90");
        sh("mv renewed.crt server.crt");
        server.wait_for_log("key_file server.key is not the key of the first certificate in cert_file server.crt");
        assert_eq!(served_subject(), "subject=CN=server");
        assert_eq!(metric("shmwarden_web_config_last_reload_successful"), 0.0);

        // Replace the key behind a symbolic link, as Kubernetes does for a secret.
        sh("ln -sf renewed.key server.key");
        eventually("the new certificate is served", || (served_subject() == "subject=CN=renewed").then_some(()));
        assert_eq!(metric("shmwarden_web_config_last_reload_successful"), 1.0);
        assert!(metric("shmwarden_web_certificate_expiry_timestamp_seconds") > expiry);
    });
}

#[test]
fn keys_and_certificates_work_as_openssl_makes_them() {
    with_certificates(|| {
        for make_key in ["genrsa -traditional 2048", "ecparam -genkey -name secp384r1", "genpkey -algorithm ed25519"] {
            // Without extensions, OpenSSL before 3.2 makes a version 1 certificate.
            sh(&format!("openssl {make_key} > server.key"));
            sh(
                "openssl req -new -key server.key -subj /CN=plain | openssl x509 -req -signkey server.key -text > server.crt",
            );
            let _server = Server::start(TLS);
            assert_eq!(https("--insecure"), 200, "{make_key}");
        }
    });
}

#[test]
fn a_chain_is_served_whole_even_from_the_file_that_has_the_key() {
    with_certificates(|| {
        certificate("middle", "-CA ca.crt -CAkey ca.key");
        issue("server", "middle", "IP:127.0.0.1");
        sh("cat server.key server.crt middle.crt > all.pem");
        let _server = Server::start("tls_server_config: {cert_file: all.pem, key_file: all.pem}");
        assert_eq!(https(""), 200);
    });
}

#[test]
fn versions_suites_and_curves_are_those_chosen() {
    with_certificates(|| {
        let server = Server::start(TLS);
        assert_eq!([https("--tls-max 1.2"), https("--tlsv1.3"), https("--http1.0")], [200; 3]);

        write_web_config(format!("{TLS}  min_version: TLS13\n  curve_preferences: [CurveP384]"));
        wait_for_https("--tls-max 1.2", 0);
        assert_eq!([https("--curves X25519:P-256"), https("--curves P-256:P-384")], [0, 200]);
        server.wait_for_log("TLS handshake with 127.0.0.1 failed");

        let suites = "[TLS_ECDHE_ECDSA_WITH_CHACHA20_POLY1305_SHA256, TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256]";
        let limited = format!("{TLS}  max_version: TLS12\n  cipher_suites: {suites}\n");
        write_web_config(&limited);
        wait_for_https("--tlsv1.3", 0);
        assert_eq!(https("--ciphers ECDHE-ECDSA-AES256-GCM-SHA384"), 0);
        let offer = "ECDHE-ECDSA-AES128-GCM-SHA256:ECDHE-ECDSA-CHACHA20-POLY1305";
        let chosen =
            || sh(&format!("openssl s_client -connect {ADDRESS} -cipher {offer} </dev/null | grep 'Cipher is'"));
        assert!(chosen().contains("CHACHA20"));

        write_web_config(format!("{limited}  prefer_server_cipher_suites: no"));
        eventually("the client's order counts", || chosen().contains("AES128").then_some(()));
    });
}

#[test]
fn plain_http_to_a_tls_port_gets_an_explanation() {
    with_certificates(|| {
        let _server = Server::start(TLS);
        let response = curl("http", "/metrics", "");
        assert_eq!(response.status, 400);
        assert!(response.text.ends_with("This port speaks HTTPS."), "{}", response.text);
    });
}
