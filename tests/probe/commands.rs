//! The command line as people and scripts use it.

use std::process::Stdio;

use serde_json::Value;

use crate::support::product::BINARY;
use crate::support::{Job, json, sandbox, scratch, sh, shm, shmwarden, stdout_of, tools};

fn names(args: &[&str]) -> String {
    let listing = json(&[&["ls"], args].concat());
    let names = listing["segments"].as_array().unwrap().iter().map(|segment| segment["name"].as_str().unwrap());
    names.collect::<Vec<_>>().join(" ")
}

#[test]
fn filters_and_orders_choose_the_rows() {
    sandbox::run(|| {
        shm::leave("zebra");
        sh("sleep 0.05");
        let job = Job::python("create('torch_1_2', 3); create('apple', 2); os.unlink('/dev/shm/apple'); pause()");
        for (args, expected) in [
            (&[][..], "torch_1_2 apple zebra"),
            (&["--sort", "name"], "apple torch_1_2 zebra"),
            (&["--sort", "age", "--kind", "named"], "zebra torch_1_2"),
            (&["*a*"], "apple zebra"),
            (&["--producer", "Torch"], "torch_1_2"),
            (&["--verdict", "unmanaged"], "zebra"),
            (&["--pid", &job.pid().to_string()], "torch_1_2 apple"),
            (&["--workload", "root", "--user", "root", "--mount", "/dev/shm"], "torch_1_2 apple"),
            (&["--user", "1001"], ""),
            (&["--mount", "web:*"], ""),
        ] {
            assert_eq!(names(args), expected, "{args:?}");
        }
        assert!(stdout_of(&mut shmwarden(&["ls", "-n", "1"])).contains("... and 2 more (--all)"));
        assert_eq!(json(&["ps"])["processes"][0]["pid"], job.pid());
        assert_eq!(json(&["ps", "--sort", "pid"])["processes"][0]["pid"], 1);
        assert_eq!(json(&["ps", "pyth*"])["processes"].as_array().unwrap().len(), 1);
        assert!(stdout_of(&mut shmwarden(&[])).starts_with("MOUNT"));
        assert_eq!(json(&[])["agent"], Value::Null);
    });
}

#[test]
fn bad_usage_and_a_bad_config_give_status_2_and_name_the_cause() {
    sandbox::run(|| {
        std::fs::write(scratch("bad.toml"), "[gc]\nmin_agee = '1m'").unwrap();
        let config_error = "bad.toml:2: gc.min_agee: unknown key; did you mean \"min_age\"?";
        let with_config = ["status", "ls", "ps", "gc", "serve", "check-config"]
            .map(|command| (vec![command, "--config", "bad.toml"], config_error));
        for (args, expected) in with_config.into_iter().chain([
            (vec!["ls", "--config", "missing.toml"], "cannot read the config missing.toml"),
            (vec!["gc", "--producer", "troch"], "did you mean \"torch\"?"),
            (vec!["gc", "--user", "no-such-user"], "no such user"),
            (vec!["gc", "--min-age", "10"], "has no unit"),
            (vec!["serve", "--web.listen-address", "10746"], "expected an address"),
        ]) {
            let output = shmwarden(&args).output().unwrap();
            let message = String::from_utf8_lossy(&output.stderr);
            assert!(output.status.code() == Some(2) && message.contains(expected), "{args:?}: {message}");
        }
    });
}

#[test]
fn check_config_prints_a_config_that_means_the_same() {
    sandbox::run(|| {
        let written = "\u{feff}[gc]\r\nmode = \"Enforce\"\r\nmin_age = \"1h 30m\"\r\nmax_bytes_per_pass = \"1.5 GiB\"\r\n[[gc.rules]]\r\naction = \"collect\"\r\n";
        std::fs::write(scratch("written.toml"), written).unwrap();
        let checked = json(&["check-config", "--config", "written.toml"]);
        assert_eq!([&checked["settings"]["gc"]["mode"], &checked["settings"]["gc"]["min_age"]], ["enforce", "1h 30m"]);
        assert!(checked["warnings"][0].as_str().unwrap().contains("matches everything"));
        std::fs::write(
            scratch("printed.toml"),
            stdout_of(&mut shmwarden(&["check-config", "--config", "written.toml"])),
        )
        .unwrap();
        assert_eq!(json(&["check-config", "--config", "printed.toml"])["settings"], checked["settings"]);
    });
}

#[test]
fn a_closed_pipe_ends_a_command_quietly() {
    sandbox::run(|| {
        shm::leave("nccl-abcdef");
        for args in [&["status"][..], &["ls"], &["ls", "--json"], &["ps"], &["gc"], &["check-config"]] {
            let (reader, writer) = std::io::pipe().unwrap();
            drop(reader);
            let output = shmwarden(args).stdout(writer).stderr(Stdio::piped()).output().unwrap();
            assert_eq!((output.status.code(), &output.stderr[..]), (Some(0), &b""[..]), "{args:?}");
        }
    });
}

#[test]
fn colour_follows_the_terminal_and_no_color() {
    sandbox::run(|| {
        let in_terminal = |variables: &str| {
            let spawn = "import pty, sys; pty.spawn(sys.argv[1:])";
            sh(&format!("env -u NO_COLOR TERM=xterm {variables} {} -c '{spawn}' {BINARY} ps </dev/null", tools::PYTHON))
        };
        assert!(in_terminal("").contains('\x1b'));
        assert!(!in_terminal("NO_COLOR=1").contains('\x1b'));
        assert!(!stdout_of(&mut shmwarden(&["ps"])).contains('\x1b'));
    });
}
