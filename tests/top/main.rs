//! `top` in a real terminal.

#[path = "../support/mod.rs"]
mod support;

use std::process::Command;

use crate::support::tmux::Terminal;
use crate::support::{Agent, Job, eventually, sandbox, sh, shmwarden, tools};

/// Starts `top` and two processes that hold segments, and runs `test`, which must end `top`. Then checks that `top` has
/// restored the terminal. `evaluator` holds 1 MiB. `trainer` holds 32 MiB, and leaks once `test` resumes it.
fn with_top(test: impl FnOnce(&Terminal, &mut Job)) {
    if tools::program("tmux").is_none() {
        return;
    }
    sandbox::run(|| {
        let _small = Job::python("rename_self('evaluator'); create('name\\x1b[2J\\n', 256); pause()");
        let mut trainer = Job::python(
            "import time
rename_self('trainer')
create('weights', 7936); create('torch_7_1_0', 256); os.unlink('/dev/shm/torch_7_1_0')
pause()
for i in range(1000):
    create(f'leak{i}', 24)
    time.sleep(0.25)",
        );
        let terminal = Terminal::open();
        terminal.enter("modes=$(stty -g); clear; echo before; shmwarden top --interval 500ms");
        terminal.wait_for("WORKLOAD");
        test(&terminal, &mut trainer);
        assert!(terminal.wait_for_prompt().starts_with("before"));
        assert_eq!(terminal.tmux(&["display", "-p", "#{alternate_on} #{cursor_flag}"]), "0 1\n");
        terminal.enter(r#"[ "$modes" = "$(stty -g)" ]; echo "modes differ: $?""#);
        terminal.wait_for("modes differ: 0");
    });
}

/// The line of the screen that has `text`, with single spaces.
#[track_caller]
fn line_with(screen: &str, text: &str) -> String {
    let line = screen.lines().find(|line| line.contains(text)).unwrap_or_else(|| panic!("no {text} in\n{screen}"));
    line.split_whitespace().collect::<Vec<_>>().join(" ")
}

fn is_above(screen: &str, upper: &str, lower: &str) -> bool {
    screen.find(upper).zip(screen.find(lower)).is_some_and(|(upper, lower)| upper < lower)
}

#[test]
fn rows_can_be_opened_sorted_and_filtered() {
    with_top(|terminal, trainer| {
        let screen = terminal.wait_for("q quit");
        assert_eq!(screen.lines().count(), 24);
        let mount = line_with(&screen, "/dev/shm");
        assert!(mount.contains("33 MiB 64 MiB") && mount.contains("█░") && mount.contains("51%"), "{screen}");

        terminal.press(&["Enter"]);
        let screen = terminal.wait_for("> Processes");
        assert!(line_with(&screen, "trainer").starts_with(&format!("{} trainer 32 MiB", trainer.pid())), "{screen}");
        assert!(is_above(&screen, "trainer", "evaluator"), "{screen}");

        terminal.press(&["Enter"]);
        let screen = terminal.wait_for("> Segments");
        assert!(line_with(&screen, "torch_7_1_0").contains("1.0 MiB unlinked torch 1 in_use"), "{screen}");
        assert!(is_above(&screen, "weights", "torch_7_1_0") && !screen.contains("name\\u{1b}"), "{screen}");
        terminal.press(&["r"]);
        terminal.wait_until("the order is reversed", |screen| is_above(screen, "torch_7_1_0", "weights"));
        terminal.press(&["Down", "Enter"]);
        assert!(line_with(&terminal.wait_for("weights > Holders"), " 32 MiB").contains("trainer"));

        terminal.press(&["Left", "Left", "/", "E", "v", "a", "l", "u", "Enter"]);
        let screen = terminal.wait_for("filter: Evalu  q quit");
        assert!(screen.contains("evaluator") && !screen.contains("trainer"), "{screen}");
        terminal.press(&["Enter"]);
        terminal.wait_for("name\\u{1b}[2J\\n");

        terminal.press(&["2", "S"]);
        let screen = terminal.wait_for("COMMAND▲");
        assert!(is_above(&screen, "bash", "evaluator") && is_above(&screen, "evaluator", "trainer"), "{screen}");
        terminal.press(&["?"]);
        terminal.wait_for("Not visible: processes outside this container");
        terminal.press(&["x", "q"]);
    });
}

#[test]
fn a_leak_gets_a_rising_trend_and_a_time_to_exhaustion() {
    with_top(|terminal, trainer| {
        trainer.resume();
        terminal.press(&["4"]);
        let screen = terminal.wait_for("because of trainer");
        let mount = line_with(&screen, "/dev/shm");
        let words: Vec<&str> = mount.split(' ').collect();
        let trend = words.iter().position(|word| word.ends_with('%')).unwrap() + 1;
        assert!(words[trend].chars().next() < words[trend].chars().last(), "{screen}");
        assert!(words[trend + 1].ends_with(['s', 'm']), "{screen}");
        terminal.press(&["C-c"]);
    });
}

#[test]
fn with_an_agent_the_first_frame_has_a_forecast() {
    if tools::program("tmux").is_none() {
        return;
    }
    sandbox::run(|| {
        let agent = Agent::start("");
        let _leak = Job::start(
            Command::new("sh").args(["-c", "while sleep 0.25; do head -c 100k /dev/zero; done >/dev/shm/leak"]),
        );
        eventually("the agent has a forecast", || {
            agent.scrape().matching("shmwarden_limit_exhaustion_seconds", &[("resource", "shm_bytes")]).pop().map(drop)
        });
        let terminal = Terminal::open();
        terminal.enter("shmwarden top --interval 10s");
        let screen = terminal.wait_for("q quit");
        assert!(line_with(&screen, "/dev/shm").ends_with(['s', 'm']), "{screen}");
    });
}

#[test]
fn top_survives_resizes_and_a_stop_and_restores_the_terminal_when_killed() {
    with_top(|terminal, _| {
        for (columns, rows) in [(20, 5), (1, 1), (150, 40)] {
            terminal.resize(columns, rows);
            terminal.press(&["2", "End", "?", "x"]);
        }
        terminal
            .wait_until("top fills the screen", |screen| screen.contains("MAPPINGS") && screen.lines().count() == 40);
        terminal.resize(80, 24);
        terminal.wait_until("top fits again", |screen| screen.contains("FULL IN") && screen.contains("q quit"));

        terminal.press(&["C-z"]);
        terminal.wait_for("Stopped");
        terminal.wait_for_prompt();
        terminal.enter("fg");
        terminal.wait_for("q quit");
        terminal.press(&["3"]);
        terminal.wait_for("VERDICT");
        sh("pkill -TERM -x shmwarden");
    });
}

#[test]
fn without_a_terminal_top_suggests_other_commands() {
    sandbox::run(|| {
        let output = shmwarden(&["top"]).output().unwrap();
        assert_eq!(output.status.code(), Some(2));
        assert!(String::from_utf8_lossy(&output.stderr).contains("shmwarden status"));
    });
}
