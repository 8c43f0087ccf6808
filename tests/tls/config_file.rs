use crate::server::*;
use crate::support::{Job, scratch, sh, shmwarden};

/// What `serve` says of this web config, which it must refuse.
#[track_caller]
fn refusal(path: &str) -> String {
    let log_file = std::fs::File::create(scratch("agent.log")).unwrap();
    let status = Job::start(shmwarden(&["serve", "--web.config.file", path]).stderr(log_file)).wait();
    assert_eq!(status.code(), Some(2), "{}", log());
    log()
}

#[test]
fn what_is_wrong_or_unsupported_is_refused_by_name() {
    with_certificates(|| {
        sh("openssl pkey -in server.key -aes128 -passout pass:word -out locked.key
            openssl ecparam -genkey -name secp521r1 -out p521.key
            head -n 4 server.crt > cut.crt");
        let tls = |more: &str| format!("{TLS}  {more}");
        let files = |cert, key| format!("tls_server_config: {{cert_file: {cert}, key_file: {key}}}");
        let verify = "client_auth_type: RequireAndVerifyClientCert";
        for (config, message) in [
            ("basic_auth_user: {}".into(), "the key basic_auth_user is not supported; did you mean basic_auth_users?"),
            (
                "tls_server_config:\ncert_file: a".into(),
                "the key cert_file at line 2 column 1 is not supported; use one of",
            ),
            (
                tls("client_crl_file: a"),
                "tls_server_config: the key client_crl_file at line 4 column 3 is not supported",
            ),
            ("http_server_config: {http2: true}".into(), "http2 is not supported"),
            ("http_server_config: {http2: maybe}".into(), "expected true or false"),
            ("http_server_config: {headers: {Server: x}}".into(), "headers: Server is not supported"),
            ("http_server_config: {headers: {X-Frame-Options: no}}".into(), "X-Frame-Options: no is not supported"),
            ("http_server_config: {headers: {X-XSS-Protection: \"1\\r\\nA: b\"}}".into(), "must be one line"),
            (tls("min_version: TLS10"), "min_version: TLS10 is not supported; use one of TLS12, TLS13"),
            (tls("min_version: TLS13\n  max_version: TLS12"), "min_version is above max_version"),
            (tls("cipher_suites: [TLS_RSA_WITH_AES_128_CBC_SHA]"), "TLS_RSA_WITH_AES_128_CBC_SHA is not supported"),
            (tls("cipher_suites: [TLS_AES_128_GCM_SHA256]\n  max_version: TLS12"), "none of cipher_suites works"),
            (tls("curve_preferences: [CurveP521]"), "CurveP521 is not supported"),
            (tls("client_auth_type: Require"), "client_auth_type: Require is not supported"),
            (tls(verify), "RequireAndVerifyClientCert needs client_ca_file"),
            (tls("client_ca_file: ca.crt"), "client_ca_file has no effect without"),
            (tls("client_auth_type: RequireAnyClientCert\n  client_ca_file: ca.crt"), "client_ca_file has no effect"),
            (tls("client_allowed_sans: [a]"), "client_allowed_sans has no effect without"),
            (tls(&format!("{verify}\n  client_ca_file: ca.crt\n  client_allowed_sans: []")), "would admit nobody"),
            (tls(&format!("{verify}\n  client_ca_file: ca.key")), "client_ca_file ca.key holds no PEM certificate"),
            (tls("key: hunter2"), "give key or key_file, not both"),
            ("tls_server_config: {min_version: TLS13}".into(), "cert_file or cert is missing"),
            ("tls_server_config: {cert_file: server.crt}".into(), "key_file or key is missing"),
            (files("missing.crt", "server.key"), "cert_file: cannot read missing.crt: No such file"),
            (files("cut.crt", "server.key"), "cert_file cut.crt is cut off"),
            (files("server.crt", "server.crt"), "key_file server.crt holds no whole PEM private key"),
            (files("server.crt", "'-----BEGIN hunter2'"), "key_file takes a path"),
            (files("server.crt", "ca.key"), "key_file ca.key is not the key of"),
            (files("server.crt", "locked.key"), "key_file locked.key has a passphrase"),
            (files("server.crt", "p521.key"), "key_file p521.key is not supported"),
            ("basic_auth_users: {ada: hunter2}".into(), "ada needs a bcrypt hash"),
            ("basic_auth_users:\n  ada:".into(), "ada needs a bcrypt hash"),
            ("basic_auth_users:\n  ada:hunter2".into(), "basic_auth_users: invalid type: text, expected a map"),
            (format!("basic_auth_users: {{ada: {HASH}, ada: {HASH}}}"), "duplicate entry with key \"ada\""),
            ("rate_limit: {interval: 1s}".into(), "burst must be at least 1"),
            ("rate_limit: {burst: 5}".into(), "burst has no effect without an interval"),
            ("rate_limit: {interval: 5, burst: 5}".into(), "interval: 5 has no unit"),
            ("tls_server_config:\n\tcert_file: a".into(), "line 2 is indented with a tab"),
            ("```yaml\nbasic_auth_users:\n```".into(), "line 1 is a Markdown fence"),
        ] {
            write_web_config(&config);
            let said = refusal("web.yml");
            assert!(said.contains("web.yml: ") && said.contains(message), "{config}\n{said}");
            assert!(!said.contains("hunter2") && !said.contains(HASH), "a secret was printed: {said}");
        }

        sh("mkfifo fifo && truncate -s 1G huge.yml");
        assert!(refusal("missing.yml").contains("cannot read missing.yml"));
        assert!(refusal("fifo").contains("not a regular file"));
        assert!(refusal("huge.yml").contains("larger than 1 MiB"));
    });
}

#[test]
fn a_file_that_turns_nothing_on_means_plain_http() {
    with_certificates(|| {
        for config in ["", "# later\n", "---\n", "tls_server_config:\nbasic_auth_users:\nrate_limit: {interval: 0}\n"] {
            let server = Server::start(config);
            assert_eq!(curl("http", "/-/healthy", "").status, 200, "{config}");
            server.wait_for_log("the web config turns on neither TLS nor passwords");
        }
    });
}

#[test]
fn files_work_however_they_were_saved_or_pasted() {
    with_certificates(|| {
        let indented = |file| sh(&format!("sed 's/^/    /' {file}"));
        let inline = format!(
            "tls_server_config:\n  cert: |\n{}\n  key: |\n{}\n",
            indented("server.crt"),
            indented("server.key")
        );
        let windows = |text: &str| format!("\u{feff}{}", text.replace('\n', "\r\n"));
        let utf16 = |text: &str| windows(text).encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>();
        std::fs::write(scratch("server.crt"), windows(&indented("server.crt"))).unwrap();
        std::fs::write(scratch("server.key"), utf16(&sh("cat server.key"))).unwrap();
        let relaxed =
            format!("{TLS}  min_version:\u{a0}tls13\n  client_ca_file: ''\nhttp_server_config: {{http2: Off}}");
        for config in [inline.into_bytes(), windows(TLS).into_bytes(), utf16(TLS), relaxed.into_bytes()] {
            let _server = Server::start(config);
            assert_eq!(https(""), 200);
        }
    });
}

#[test]
fn the_example_works_from_any_folder() {
    with_certificates(|| {
        let example = concat!(env!("CARGO_MANIFEST_DIR"), "/config/web-config.yml");
        sh(&format!(
            "mkdir etc && cp '{example}' etc && mv server.crt etc/shmwarden.crt && mv server.key etc/shmwarden.key"
        ));
        let _server = Server::start_with(&mut shmwarden(&["serve", "--web.config.file=etc/web-config.yml"]));
        assert_eq!(https(""), 200);
    });
}

#[test]
fn headers_are_added_to_every_response() {
    with_certificates(|| {
        let headers = "{X-Frame-Options: deny, Strict-Transport-Security: max-age=60, Content-Security-Policy: ''}";
        let _server = Server::start(format!(
            "basic_auth_users: {{ada: {SECOND_HASH}}}\nhttp_server_config: {{headers: {headers}}}"
        ));
        for options in ["", "--user ada:second"] {
            let answer = curl("http", "/-/healthy", options).text;
            assert!(
                answer.contains("x-frame-options: deny\r\n")
                    && answer.contains("strict-transport-security: max-age=60")
            );
            assert!(!answer.contains("content-security-policy"));
        }
    });
}

#[test]
fn a_damaged_file_never_opens_the_door() {
    with_certificates(|| {
        issue("client", "ca", "DNS:client");
        let users = format!("basic_auth_users: {{ada: {SECOND_HASH}}}\n");
        let verified = format!("{TLS}  client_ca_file: ca.crt\n  client_auth_type: RequireAndVerifyClientCert\n");
        let named = format!("{verified}  client_allowed_sans: [client]\n");
        let server = Server::start(format!("{users}{named}"));
        for (config, message) in [
            (String::new(), "no longer has tls_server_config"),
            (format!("{users}{TLS}"), "no longer has RequireAndVerifyClientCert"),
            (format!("{users}{verified}"), "no longer has client_allowed_sans"),
            (named, "no longer has basic_auth_users"),
            ("basic_auth_users: {".into(), "did not find expected"),
        ] {
            write_web_config(config);
            server.wait_for_log(message);
            let client = "--cert client.crt --key client.key";
            assert_eq!(
                [https("--user ada:second"), https(client), https(&format!("{client} --user ada:second"))],
                [0, 401, 200]
            );
        }
    });
}
