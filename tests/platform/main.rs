//! Checks the man pages, the shell completions, and the .deb under systemd.
//!
//! CI runs these tests. `tests/platform/suite` checks the other packages and platforms.

#[path = "../support/guest.rs"]
mod guest;
#[path = "../support/mod.rs"]
mod support;

use std::fs;
use std::process::Command;

use support::product::BINARY;
use support::stdout_of;

/// The commands that `--help` lists.
fn commands() -> Vec<String> {
    let help = stdout_of(Command::new(BINARY).arg("--help"));
    let list = help.lines().skip_while(|line| *line != "Commands:").take_while(|line| !line.is_empty());
    let names = list.filter_map(|line| line.strip_prefix("  ")?.split(' ').next());
    names.filter(|name| !["", "help"].contains(name)).map(String::from).collect()
}

fn manual() -> tempfile::TempDir {
    let share = tempfile::tempdir().unwrap();
    stdout_of(Command::new(BINARY).arg("manual").arg(share.path()));
    share
}

#[test]
fn every_command_has_a_man_page() {
    let share = manual();
    let folder = share.path().join("man/man1");
    let commands = commands();
    assert_eq!(fs::read_dir(&folder).unwrap().count(), commands.len() + 1);
    for command in commands {
        let page = fs::read_to_string(folder.join(format!("shmwarden-{command}.1"))).unwrap();
        assert!(page.contains(r"\-\-config") && page.contains("EXIT STATUS"), "{page}");
    }
}

#[test]
fn bash_completes_commands_and_flags() {
    let share = manual();
    let complete = |words: &str| {
        let script = format!(
            "source bash-completion/completions/shmwarden; COMP_WORDS=(shmwarden {words}); \
             COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1)); \
             _shmwarden shmwarden \"${{COMP_WORDS[-1]}}\" \"${{COMP_WORDS[-2]}}\"; echo \"${{COMPREPLY[*]}}\""
        );
        stdout_of(Command::new("bash").args(["-c", &script]).current_dir(share.path()))
    };
    assert_eq!(complete("doc"), "doctor\n");
    assert_eq!(complete("gc --app"), "--apply\n");
    assert_eq!(complete("man"), "\n", "a hidden command is offered");
}

#[test]
#[ignore = "needs the guest"]
fn deb_works_from_install_to_purge_in_the_guest() {
    let dist = tempfile::tempdir().unwrap();
    let build = |revision| {
        let mut command = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/packaging/build"));
        command.args(["--binary", BINARY, "--revision", revision, "deb", "--out"]).arg(dist.path());
        stdout_of(command.envs([("DEB_COMPRESSION", "gzip"), ("DPKG_DEB_COMPRESSOR_LEVEL", "1")]))
    };
    let deb = build("1");
    build("2");

    let checked = stdout_of(Command::new("sha256sum").args(["--check", "SHA256SUMS"]).current_dir(dist.path()));
    assert_eq!(checked.lines().count(), 2, "{checked}");

    let lintian = Command::new("lintian").args(["--fail-on", "error", deb.trim()]).output().unwrap();
    assert!(lintian.status.success(), "{}", String::from_utf8_lossy(&lintian.stdout));

    let guest = guest::Guest::bare().copy(dist.path(), "/guest/dist").copy("tests/platform/guest", "/guest/tests");
    print!("{}", guest.option("--timeout", "3600").run("tests/platform/guest/systemd.sh"));
}
