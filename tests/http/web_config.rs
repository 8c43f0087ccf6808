//! Which web configs the agent accepts, and its errors for the others.

use std::process::Command;

use crate::server::*;
use crate::support::product::BINARY;
use crate::support::{Job, scratch, sh, shmwarden};

/// The error that `serve` prints for this web config, which it must refuse.
#[track_caller]
fn refusal(path: &str) -> String {
    let log_file = std::fs::File::create(scratch("agent.log")).unwrap();
    let mut serve = Command::new("prlimit");
    serve.args(["--as=2147483648", BINARY, "serve", "--web.config.file", path]);
    let status = Job::start(serve.stderr(log_file)).wait();
    assert_eq!(status.code(), Some(2), "{}", log());
    log()
}

#[test]
fn an_invalid_or_unsupported_setting_is_named_in_the_error() {
    with_certificates(|| {
        let tls = |more: &str| format!("{TLS}  {more}");
        let files = |cert, key| format!("tls_server_config: {{cert_file: {cert}, key_file: {key}}}");
        for (config, message) in [
            ("basic_auth_user: {}".into(), "basic_auth_user: the key is not supported; did you mean basic_auth_users?"),
            ("tls_server_config: {}\ncert_file: a".into(), "line 2: cert_file: the key is not supported; use one of"),
            (tls("client_crl_file: a"), "line 4: tls_server_config.client_crl_file: the key is not supported"),
            ("http_server_config: {http2: maybe}".into(), "expected true or false"),
            ("http_server_config: {headers: {Server: x}}".into(), "headers: Server is not supported"),
            ("http_server_config: {headers: {X-Frame-Options: no}}".into(), "X-Frame-Options: no is not supported"),
            (tls("min_version: TLS13\n  max_version: TLS12"), "min_version is above max_version"),
            (tls("cipher_suites: [TLS_AES_128_GCM_SHA256]\n  max_version: TLS12"), "none of cipher_suites works"),
            (tls("curve_preferences: [CurveP521]"), "none of curve_preferences is supported"),
            (tls("curve_preferences: [CurveP257, X25519]"), "CurveP257 is not supported; use one of"),
            (tls("cipher_suites: [TLS_INVENTED]"), "TLS_INVENTED is not supported; use one of"),
            (tls("min_version: TLS10\n  max_version: TLS11"), "max_version must be TLS12 or TLS13"),
            ("tls_server_config: {cert: hunter2, key: hunter2}".into(), "cert contains no PEM certificate"),
            (files("absent.crt", "absent.key, client_ca_file: ca.crt"), "client_ca_file has no effect without"),
            (tls("client_auth_type: Require"), "client_auth_type: Require is not supported"),
            (format!("{TLS}---\nbasic_auth_users: {{ada: {HASH}}}"), "line 5: only single YAML document"),
            (tls("client_ca_file: ca.crt"), "client_ca_file has no effect without"),
            (tls("client_auth_type: RequireAnyClientCert\n  client_ca_file: ca.crt"), "client_ca_file has no effect"),
            (tls("client_allowed_sans: [a]"), "client_allowed_sans has no effect without"),
            ("tls_server_config: {min_version: TLS13}".into(), "cert_file or cert is missing"),
            ("tls_server_config: {cert_file: server.crt}".into(), "key_file or key is missing"),
            (files("server.crt", "'-----BEGIN hunter2'"), "key_file needs a path"),
            ("basic_auth_users: {ada:hunter2}".into(), "basic_auth_users: ada: put a space after the colon"),
            ("basic_auth_users: {ada: hunter2}".into(), "ada needs a bcrypt hash"),
            ("basic_auth_users:\n  ada:".into(), "ada needs a bcrypt hash"),
            ("basic_auth_users:\n  ada:hunter2".into(), "line 2: basic_auth_users: expected indented lines"),
            (format!("basic_auth_users: {{ada: {HASH}, ada: {HASH}}}"), "the key ada is given twice"),
            ("rate_limit: {burst: many}".into(), "rate_limit.burst: expected a whole number"),
            ("tls_server_config:\n\tcert_file: a".into(), "line 2: the line is indented with a tab"),
            ("```yaml\nbasic_auth_users:\n```".into(), "line 1: the line is a Markdown fence"),
            (tls("Key_File: ca.key"), "key_file"),
            (tls("client_allowed_sans: [a, ‘b’]"), "line 4: the line has curly quotes"),
            (tls("min_version:\u{a0}TLS13"), "line 4: the line has the invisible character U+00A0"),
        ] {
            write_web_config(&config);
            let error = refusal("web.yml");
            assert!(error.contains("web.yml: ") && error.contains(message), "{config}\n{error}");
            assert!(!error.contains("hunter2") && !error.contains(HASH), "a secret was printed: {error}");
        }

        sh("mkfifo fifo && truncate -s 1G huge.yml");
        assert!(refusal("missing.yml").contains("cannot read missing.yml"));
        assert!(refusal("fifo").contains("not a regular file"));
        assert!(refusal("huge.yml").contains("larger than 1 MiB"));
    });
}

#[test]
fn an_empty_or_truncated_file_is_refused_with_the_cause() {
    with_certificates(|| {
        let users = format!("basic_auth_users:\n  ada: {HASH}\n");
        let verified = format!("{TLS}  client_ca_file: ca.crt\n  client_auth_type: RequireAndVerifyClientCert\n");
        let empty = ["", " \n\n", "# later\n", "---\n", "null", "{}", "http_server_config: {}", "rate_limit:"];
        for (config, message) in
            empty.map(|config| (config.to_owned(), "the file is empty, or sets nothing")).into_iter().chain([
                ("basic_auth_users:\n".into(), "basic_auth_users: the key has no value"),
                ("basic_auth_users:\n  # ada: hash\n".into(), "basic_auth_users: the key has no value"),
                ("basic_auth_users: ~".into(), "basic_auth_users: the key has no value"),
                ("tls_server_config:".into(), "tls_server_config: the key has no value"),
                (format!("{TLS}basic_auth_users:"), "basic_auth_users: the key has no value"),
                (format!("{TLS}basic_auth_users: {{}}"), "basic_auth_users: the key has no value"),
                ("tls_server_config: {}\nbasic_auth_users: {}".into(), "basic_auth_users: the key has no value"),
                (format!("{users}tls_server_config: {{cert_file: ''}}"), "cert_file or cert is missing"),
                (format!("{TLS}  client_auth_type:"), "client_auth_type: the key has no value"),
                (format!("{verified}  client_allowed_sans:\n"), "client_allowed_sans: the key has no value"),
            ])
        {
            write_web_config(&config);
            let error = refusal("web.yml");
            assert!(error.contains("web.yml: ") && error.contains(message), "{config}\n{error}");
        }
        for length in 0..users.trim_end().len() {
            write_web_config(&users[..length]);
            refusal("web.yml");
        }
    });
}

#[test]
fn an_empty_section_is_a_warning_if_the_other_one_authenticates_clients() {
    with_certificates(|| {
        let server = Server::start(format!("tls_server_config: {{}}\nbasic_auth_users:\n  ada: {HASH}\n"));
        server.wait_for_log("tls_server_config: the key has no value");
        assert_eq!(curl("http", "/-/healthy", "").status, 401);
        drop(server);
        let verified = "  client_ca_file: ca.crt\n  client_auth_type: RequireAndVerifyClientCert";
        let server = Server::start(format!("{TLS}{verified}\nbasic_auth_users:\n"));
        server.wait_for_log("basic_auth_users: the key has no value");
        assert_eq!(curl("https", "/-/healthy", "").status, 0);
    });
}

#[test]
fn a_file_with_only_a_rate_limit_means_plain_http_and_a_warning() {
    with_certificates(|| {
        let server = Server::start("rate_limit: {interval: 1s, burst: 100}");
        assert_eq!(curl("http", "/-/healthy", "").status, 200);
        server.wait_for_log("the web config turns on neither TLS nor passwords");
        write_web_config("");
        server.wait_for_log("keeping the previous web config: web.yml: the file is empty");
    });
}

#[test]
fn check_config_validates_a_web_config_as_serve_does() {
    with_certificates(|| {
        let check = |config: &str| {
            write_web_config(config);
            let output = crate::support::shmwarden(&["check-config", "--web.config.file", "web.yml"]).output().unwrap();
            (output.status.code(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
        };
        for (config, status, message) in [
            (TLS, 0, "# web.yml is a valid web config. It turns on tls_server_config"),
            ("rate_limit: {interval: 1s, burst: \"1200\"}", 0, "burst is read as 1200; write a number without quotes"),
            ("http_server_config: {http2: true}", 0, "warning: the web config turns on neither"),
            (
                "rate_limit: {interval: 1s, burst: many}",
                2,
                "web.yml: line 1: rate_limit.burst: expected a whole number",
            ),
            ("tls_server_config: {cert_file: absent.crt, key_file: absent.key}", 2, "absent."),
        ] {
            let (code, output) = check(config);
            assert!(code == Some(status) && output.contains(message), "{config}\n{output}");
        }
    });
}

#[test]
fn a_doubtful_setting_that_leaves_nothing_open_is_only_a_warning() {
    with_certificates(|| {
        issue("client", "ca", "DNS:client");
        let tls = |more: &str| format!("{TLS}  {more}");
        let users = |entry: String| format!("{TLS}basic_auth_users:\n  {entry}");
        let (cbc, gcm) = ("TLS_ECDHE_ECDSA_WITH_AES_128_CBC_SHA", "TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256");
        let verified = "client_auth_type: RequireAndVerifyClientCert\n  client_ca_file: ca.crt";
        let (tls12, client, ada) = ("--tls-max 1.2", "--cert client.crt --key client.key", "--user ada:second");
        for (config, warning, requests) in [
            (tls(&format!("cipher_suites: [{cbc}, {gcm}]")), format!("supported: {cbc}").as_str(), &[(tls12, 200)][..]),
            (tls(&format!("cipher_suites: [{cbc}]")), "clients need TLS 1.3", &[(tls12, 0), ("", 200)]),
            (
                tls("curve_preferences: [CurveP521, CurveP384]"),
                "supported: CurveP521",
                &[("--curves P-384", 200), ("--curves X25519", 0)],
            ),
            (tls("min_version: TLS10"), "clients need TLS 1.2", &[(tls12, 200)]),
            (tls("client_auth_type: RequireAndVerifyClientCert"), "needs client_ca_file", &[(client, 0), ("", 0)]),
            (tls("key: unused"), "key has no effect beside key_file", &[("", 200)]),
            (tls(&format!("{verified}\n  client_allowed_sans: []")), "every client is refused", &[(client, 0)]),
            (format!("{TLS}rate_limit: {{interval: 1s}}"), "every request is refused", &[("", 429)]),
            (format!("{TLS}rate_limit: {{burst: 1}}"), "burst has no effect", &[("", 200), ("", 200)]),
            (format!("{TLS}rate_limit: {{interval: 5, burst: 1}}"), "in nanoseconds", &[("", 200), ("", 200)]),
            (users(format!("ada: {}", SECOND_HASH.replace("$04$", "$31$"))), "maximum is 17", &[(ada, 401), ("", 401)]),
            (users(format!("'ada:x': {SECOND_HASH}")), "the name has a colon", &[(ada, 401), ("", 401)]),
            (users(format!("“ada”: {SECOND_HASH}")), "line 5: the line has curly quotes", &[(ada, 401)]),
            (users(format!("\u{a0}ada: {SECOND_HASH}")), "line 5: the line has the invisible", &[(ada, 401)]),
        ] {
            let server = Server::start(&config);
            server.wait_for_log(warning);
            for &(options, status) in requests {
                assert_eq!(https(options), status, "{config}\ncurl {options}");
            }
        }
    });
}

#[test]
fn http2_and_harmless_keys_without_a_value_are_accepted() {
    with_certificates(|| {
        for more in [
            "http_server_config: {http2: true}\n---\n# the end\n",
            "  cipher_suites:\n  curve_preferences:\n  min_version:\n  cert:\nhttp_server_config:\nrate_limit:",
            "http_server_config:\n  http2:\n  headers:\nrate_limit: {interval: , burst: }",
        ] {
            let _server = Server::start(format!("{TLS}{more}"));
            assert_eq!(https("--http2"), 200, "{more}");
        }
        for config in ["http_server_config: {http2: true}", "rate_limit: {interval: 0, burst: 0}"] {
            let _server = Server::start(config);
            assert_eq!(curl("http", "/-/healthy", "--http2").status, 200, "{config}");
        }
    });
}

#[test]
fn the_config_can_name_the_web_config_and_an_empty_flag_does_not_turn_it_off() {
    with_certificates(|| {
        sh("printf '[web]\\nconfig_file = \"%s/web.yml\"' $PWD >config.toml");
        let check = || shmwarden(&["check-config", "--config=config.toml"]).output().unwrap();
        write_web_config("basic_auth_users:");
        assert!(
            check().status.code() == Some(2)
                && String::from_utf8_lossy(&check().stderr).contains("web.yml: basic_auth_users")
        );
        write_web_config(TLS);
        assert!(String::from_utf8_lossy(&check().stdout).contains("It turns on tls_server_config"));
        let _server = Server::start_with(&mut shmwarden(&["serve", "--config=config.toml", "--web.config.file="]));
        assert_eq!(https(""), 200);
    });
}

#[test]
fn utf16_without_a_byte_order_mark_gets_an_error_that_says_so() {
    crate::support::sandbox::run(|| {
        for (flag, text) in [("--config", "[gc]\nmode = 'off'\n"), ("--web.config.file", TLS)] {
            for to_bytes in [u16::to_le_bytes, u16::to_be_bytes] {
                std::fs::write(scratch("file"), Vec::from_iter(text.encode_utf16().flat_map(to_bytes))).unwrap();
                let output = crate::support::shmwarden(&["check-config", flag, "file"]).output().unwrap();
                let error = String::from_utf8(output.stderr).unwrap();
                assert!(output.status.code() == Some(2) && error.contains("1: the file has NUL bytes"), "{error}");
            }
        }
    });
}

#[test]
fn a_file_past_a_size_limit_is_refused() {
    with_certificates(|| {
        let tls = |more: String| format!("{TLS}  {more}");
        let aliases = |count| format!("[{}]", "*a,".repeat(count));
        let list = |count| format!("[{}]", "x,".repeat(count));
        let merges =
            (1..30).map(|level| format!("  - &a{level} {{<<: [{}]}}\n", format!("*a{},", level - 1).repeat(9)));
        for (config, message) in [
            (format!("a: &a {}\nb: {}", list(20_000), aliases(20_000)), "the key is not supported"),
            (
                tls(format!("cipher_suites: &a {}\n  curve_preferences: {}", list(20_000), aliases(20_000))),
                "expected a single value",
            ),
            (tls(format!("cert: &a x\n  client_allowed_sans: {}", aliases(20_000))), "more than 1,000 aliases"),
            (
                tls(format!("cert: &a {}\n  cipher_suites: {}", "x".repeat(500_000), aliases(900))),
                "more than 2.0 MiB of text",
            ),
            (
                format!("basic_auth_users:\n  <<:\n  - &a0 {{a: b}}\n{}", String::from_iter(merges)),
                "more than 50,000 keys and values",
            ),
            (tls(format!("client_allowed_sans: {}", list(400_000))), "more than 50,000 keys and values"),
            ("[".repeat(300_000), "nested more than 16 deep"),
            (tls(format!("cipher_suites: {}", "[".repeat(300_000))), "nested more than 16 deep"),
            ("? ".repeat(300_000), "nested more than 16 deep"),
            (tls(format!("min_version: {}", "x".repeat(300_000))), "use one of TLS10, TLS11, TLS12, TLS13"),
        ] {
            write_web_config(&config);
            let error = refusal("web.yml");
            assert!(error.contains(message) && error.len() < 2000, "{config:.200}\n{error:.2000}");
        }
    });
}

#[test]
fn client_auth_works_with_more_cas_than_fit_in_a_tls_handshake() {
    with_certificates(|| {
        issue("client", "ca", "DNS:client");
        certificate(&"n".repeat(60), "");
        sh("yes nnn*.crt | head -n 1000 | xargs cat ca.crt >many.crt");
        let _server =
            Server::start(format!("{TLS}  client_ca_file: many.crt\n  client_auth_type: RequireAndVerifyClientCert"));
        assert_eq!([https("--cert client.crt --key client.key"), https("")], [200, 0]);
    });
}

#[test]
fn keys_ignore_letter_case_and_user_names_are_kept_exactly() {
    with_certificates(|| {
        let _server = Server::start(format!(
            "Basic_Auth_Users:\n  \"Ada\u{a0}L\": &hash {SECOND_HASH}\n  o’neil: *hash # “quoted”\n{}",
            TLS.replace("cert_file", "CERT_FILE")
        ));
        let statuses = ["Ada\u{a0}L", "o’neil", "Ada L"].map(|user| https(&format!("--user '{user}:second'")));
        assert_eq!(statuses, [200, 200, 401]);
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
        let relaxed = format!("{TLS}  min_version: tls13\n  client_ca_file: ''\nhttp_server_config: {{http2: Off}}");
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
        let headers = "{X-Frame-Options: deny, Strict-Transport-Security: max-age=60, Content-Security-Policy: '', \
                       X-XSS-Protection: \"1;\\nmode=block\\n\"}";
        let _server = Server::start(format!(
            "basic_auth_users: {{ada: {SECOND_HASH}}}\nhttp_server_config: {{headers: {headers}}}"
        ));
        for options in ["", "--user ada:second"] {
            let response = curl("http", "/-/healthy", options).text;
            assert!(
                response.contains("x-frame-options: deny\r\n")
                    && response.contains("strict-transport-security: max-age=60")
            );
            assert!(!response.contains("content-security-policy"));
            assert!(response.contains("x-xss-protection: 1; mode=block\r\n"));
        }
    });
}

#[test]
fn a_damaged_file_never_turns_off_a_protection() {
    with_certificates(|| {
        issue("client", "ca", "DNS:client");
        let users = format!("basic_auth_users: {{ada: {SECOND_HASH}}}\n");
        let verified = format!("{TLS}  client_ca_file: ca.crt\n  client_auth_type: RequireAndVerifyClientCert\n");
        let named = format!("{verified}  client_allowed_sans: [client]\n");
        let server = Server::start(format!("{users}{named}"));
        for (config, message) in [
            (String::new(), "the file is empty"),
            (format!("{TLS}basic_auth_users:\n"), "basic_auth_users: the key has no value"),
            (users.clone(), "no longer has tls_server_config"),
            (format!("{users}{TLS}"), "no longer has RequireAndVerifyClientCert"),
            (format!("{users}{verified}"), "no longer has client_allowed_sans"),
            (format!("{named}basic_auth_users:\n"), "no longer has basic_auth_users"),
            ("basic_auth_users: {".into(), "web.yml: line 1: "),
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
