//! An agent whose certificate cannot be used yet watches the node, and serves nothing until it can.

use crate::server::*;
use crate::support::{eventually, json, sh, shmwarden};

const WAITING: &str = "serving no metrics until the certificate can be used: web.yml: tls_server_config: ";

#[test]
fn the_agent_watches_while_it_waits_and_serves_once_every_file_is_there() {
    with_certificates(|| {
        issue("client", "ca", "DNS:client");
        let client = "--cert client.crt --key client.key";
        sh("mkdir late && mv server.crt server.key late");
        let config = format!("{TLS}  client_auth_type: RequireAndVerifyClientCert\n  client_ca_file: clients.crt");
        let server = Server::start(&config);
        server.wait_for_log("ready: ");
        eventually("commands reach the agent", || json(&["status"])["agent"].is_object().then_some(()));
        for (step, missing) in [
            ("true", "cert_file: cannot read server.crt"),
            ("mv late/server.crt .", "key_file: cannot read server.key"),
            ("touch server.key", "key_file server.key contains no complete PEM"),
            ("mv late/server.key .", "client_ca_file: cannot read clients.crt"),
        ] {
            sh(step);
            server.wait_for_log(&format!("{WAITING}{missing}"));
            assert_eq!([https(client), curl("http", "/metrics", "").status], [0, 400], "{step}");
        }

        // A protection counts as on while the agent waits.
        write_web_config(TLS);
        server.wait_for_log("no longer has RequireAndVerifyClientCert");
        assert_eq!(https(""), 0);

        write_web_config(config);
        sh("cp ca.crt clients.crt");
        wait_for_https(client, 200);
        assert_eq!(https(""), 0);
        assert!(curl("https", "/metrics", client).text.contains("\nshmwarden_web_config_last_reload_successful 1"));
    });
}

#[test]
fn check_config_skips_a_credential_only_while_the_services_credentials_are_hidden() {
    with_certificates(|| {
        let check = |file, status, message| {
            let output = shmwarden(&["check-config", "--web.config.file", file]).output().unwrap();
            let error = String::from_utf8_lossy(&output.stderr);
            assert!(output.status.code() == Some(status) && error.contains(message), "{error}");
        };
        let config = TLS.replace("server.key", "/run/credentials/a.service/key");
        write_web_config(format!("{config}basic_auth_users: {{}}"));
        check("web.yml", 2, "basic_auth_users: the key has no value");
        write_web_config(config);
        check("web.yml", 0, "a.service/key was not checked");
        check("/run/credentials/a.service/web.yml", 0, "a.service/web.yml was not checked");
        sh("mkdir -p /run/credentials/a.service && touch /run/credentials/a.service/other");
        check("web.yml", 2, "cannot read /run/credentials/a.service/key");
    });
}

#[test]
fn check_config_fails_on_a_certificate_or_key_that_cannot_be_used() {
    with_certificates(|| {
        sh("openssl pkey -in server.key -aes128 -passout pass:word -out locked.key
            openssl ecparam -genkey -name secp521r1 -out p521.key
            head -n 4 server.crt > cut.crt
            for i in $(seq 300); do cat server.crt; done >long.crt");
        let with_ca = "server.key, client_auth_type: RequireAndVerifyClientCert, client_ca_file: ca.key";
        for (cert, key, message) in [
            ("missing.crt", "server.key", "cert_file: cannot read missing.crt: No such file"),
            ("cut.crt", "server.key", "cert_file cut.crt is truncated"),
            ("long.crt", "server.key", "long.crt has more than 64 KiB of certificates"),
            ("server.crt", "server.crt", "key_file server.crt contains no complete PEM private key"),
            ("server.crt", "ca.key", "key_file ca.key is not the key of"),
            ("server.crt", "locked.key", "key_file locked.key has a passphrase"),
            ("server.crt", "p521.key", "key_file p521.key is not supported"),
            ("server.crt", with_ca, "client_ca_file ca.key contains no PEM certificate"),
        ] {
            write_web_config(format!("tls_server_config: {{cert_file: {cert}, key_file: {key}}}"));
            let output = shmwarden(&["check-config", "--web.config.file", "web.yml"]).output().unwrap();
            let error = String::from_utf8_lossy(&output.stderr);
            assert!(output.status.code() == Some(2) && error.contains(message), "{cert} {key}: {error}");
        }
    });
}
