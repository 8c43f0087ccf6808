//! Which client certificates the agent accepts. The expected results are those of Go's TLS server.

use crate::server::*;
use crate::support::sh;

fn with_client_certificate(name: &str) -> String {
    format!("--cert {name}.crt --key {name}.key")
}

/// Creates `expired.crt`: `name`'s certificate, expired yesterday. `signer` has options for `openssl x509`.
fn create_expired(name: &str, signer: &str) {
    sh(&format!(
        "openssl req -new -key {name}.key -subj /CN={name} -addext subjectAltName=DNS:{name} |
         openssl x509 -req -copy_extensions copy -days -1 {signer} -out expired.crt && cp {name}.key expired.key"
    ));
}

#[test]
fn each_client_auth_type_admits_the_same_clients_as_go() {
    with_certificates(|| {
        issue("member", "ca", "DNS:member");
        certificate("other-ca", "");
        issue("stranger", "other-ca", "DNS:member");
        create_expired("member", "-CA ca.crt -CAkey ca.key");
        let clients = [
            String::new(),
            with_client_certificate("member"),
            with_client_certificate("stranger"),
            with_client_certificate("expired"),
        ];
        for (policy, expected) in [
            ("NoClientCert", [200, 200, 200, 200]),
            ("RequestClientCert", [200, 200, 200, 200]),
            ("RequireAnyClientCert", [0, 200, 200, 200]),
            ("VerifyClientCertIfGiven", [200, 0, 0, 0]),
            ("VerifyClientCertIfGiven\n  client_ca_file: ca.crt", [200, 200, 0, 0]),
            ("RequireAndVerifyClientCert\n  client_ca_file: ca.crt", [0, 200, 0, 0]),
        ] {
            let _server = Server::start(format!("{TLS}  client_auth_type: {policy}"));
            for version in ["--tls-max 1.2", "--tlsv1.3"] {
                assert_eq!(
                    clients.each_ref().map(|client| https(&format!("{version} {client}"))),
                    expected,
                    "{policy}"
                );
            }
        }
    });
}

#[test]
fn only_listed_names_pass_and_the_list_changes_without_a_restart() {
    with_certificates(|| {
        let listed =
            ["DNS:prom.test", "IP:10.0.0.7", "IP:fd00:0:0::7", "email:ops@prom.test", "URI:spiffe://test/prom"];
        let names = "[prom.test, 10.0.0.7, 'fd00::7', ops@prom.test, 'spiffe://test/prom']";
        let config = format!(
            "{TLS}  client_auth_type: VerifyClientCertIfGiven\n  client_ca_file: ca.crt\n  client_allowed_sans:"
        );
        let _server = Server::start(format!("{config} {names}"));
        for name in listed {
            issue("client", "ca", &format!("DNS:first.test,{name}"));
            assert_eq!(https(&with_client_certificate("client")), 200, "{name}");
        }
        // Neither the common name, nor a wildcard, nor a longer name is a match.
        issue("prom.test", "ca", "'DNS:*.test,DNS:a.prom.test'");
        certificate("forged", "-addext subjectAltName=DNS:prom.test");
        assert_eq!(
            [https(&with_client_certificate("prom.test")), https(&with_client_certificate("forged")), https("")],
            [0; 3]
        );

        write_web_config(format!("{config} [a.prom.test]"));
        wait_for_https(&with_client_certificate("prom.test"), 200);
        assert_eq!(https(&with_client_certificate("client")), 0);
    });
}

#[test]
fn a_self_signed_client_must_be_listed_unexpired_and_valid_for_clients() {
    with_certificates(|| {
        certificate("listed", "");
        certificate("unlisted", "");
        certificate("for-servers", "-addext extendedKeyUsage=serverAuth");
        create_expired("listed", "-signkey listed.key");
        sh("cat listed.crt expired.crt for-servers.crt > clients.crt");
        let _server = Server::start(format!(
            "{TLS}  client_auth_type: RequireAndVerifyClientCert\n  client_ca_file: clients.crt"
        ));
        assert_eq!(
            ["listed", "unlisted", "expired", "for-servers"].map(|name| https(&with_client_certificate(name))),
            [200, 0, 0, 0]
        );
    });
}

#[test]
fn a_new_authority_ends_the_connections_that_the_old_one_admitted() {
    with_certificates(|| {
        issue("member", "ca", "DNS:member");
        sh("cp ca.crt clients.crt");
        let _server = Server::start(format!(
            "{TLS}  client_auth_type: RequireAndVerifyClientCert\n  client_ca_file: clients.crt"
        ));
        let mut client = crate::support::Job::python(
            r#"
import http.client, ssl, time
context = ssl.create_default_context(cafile="ca.crt")
context.load_cert_chain("member.crt", "member.key")
connection = http.client.HTTPSConnection("127.0.0.1", 10746, context=context)
def get():
    connection.request("GET", "/-/healthy")
    connection.getresponse().read()
get()
pause()
try:
    for _ in range(1200):
        get()
        time.sleep(0.1)
except (OSError, http.client.HTTPException):
    print("closed")
"#,
        );
        certificate("new-ca", "");
        sh("mv new-ca.crt clients.crt");
        client.resume();
        client.expect("closed");
        assert_eq!(https(&with_client_certificate("member")), 0);
    });
}
