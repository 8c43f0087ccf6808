//! A job under `run` in a real terminal.

use crate::support::tmux::Terminal;
use crate::support::{sandbox, scratch, tools};

/// Starts `shmwarden run -- WRAPPER python job.py` at a shell's prompt, and checks after `test` that the
/// terminal's modes are as they were.
fn in_terminal(wrapper: &str, script: &str, test: impl FnOnce(&Terminal)) {
    if tools::program("tmux").is_none() {
        return;
    }
    sandbox::run(|| {
        std::fs::write(scratch("job.py"), format!("import os, signal, sys, time\n{script}")).unwrap();
        let terminal = Terminal::open();
        terminal.enter(&format!("modes=$(stty -g); clear; shmwarden run -- {wrapper} python job.py"));
        test(&terminal);
        terminal.wait_for_prompt();
        terminal.enter(r#"[ "$modes" = "$(stty -g)" ]; echo "modes differ: $?""#);
        terminal.wait_for("modes differ: 0");
    });
}

#[test]
fn the_job_sees_a_terminal_and_its_size_and_draws_a_progress_bar() {
    let script = "
def show(*_):
    os.write(1, f'size {tuple(os.get_terminal_size(1))} {tuple(os.get_terminal_size(2))}\\n'.encode())
signal.signal(signal.SIGWINCH, show)
print('tty', *map(os.isatty, range(3)))
show()
for done in range(0, 51, 10):
    sys.stderr.write(f'\\rprogress {done}%')
    sys.stderr.flush()
os.read(0, 9)";
    in_terminal("", script, |terminal| {
        let screen = terminal.wait_for("progress 50%");
        assert_eq!(screen, "tty True True True\nsize (80, 24) (80, 24)\nprogress 50%");
        terminal.resize(100, 30);
        terminal.wait_for("size (100, 30) (100, 30)");
        terminal.enter("");
    });
}

const COUNT_INTERRUPTS: &str = "
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
print('name?', input('ready '))
signal.sigwait([signal.SIGINT])
print('again:', signal.sigtimedwait([signal.SIGINT], 0.5) is not None)";

fn stop_continue_and_interrupt(terminal: &Terminal) {
    terminal.wait_for("ready");
    terminal.press(&["C-z"]);
    terminal.wait_for("Stopped");
    terminal.wait_for_prompt();
    terminal.enter("fg");
    terminal.wait_until("the job is back", |screen| screen.ends_with("job.py"));
    terminal.enter("typed");
    terminal.wait_for("name? typed");
    terminal.press(&["C-c"]);
}

#[test]
fn ctrl_z_and_fg_work_and_ctrl_c_arrives_once() {
    in_terminal("", COUNT_INTERRUPTS, |terminal| {
        stop_continue_and_interrupt(terminal);
        terminal.wait_for("again: False");
    });
}

#[test]
fn a_job_that_makes_its_own_process_group_keeps_the_terminal() {
    in_terminal("", &format!("os.setpgid(0, 0)\n{COUNT_INTERRUPTS}"), |terminal| {
        stop_continue_and_interrupt(terminal);
        terminal.wait_for("again: False");
    });
}

#[test]
fn pdb_edits_lines_and_pages_help() {
    if tools::program("less").is_none() {
        return;
    }
    in_terminal("env PAGER=less", "answer = 6 * 7\nbreakpoint()\nprint('went on')", |terminal| {
        let prompts = |screen: &str| screen.ends_with("(Pdb)");
        terminal.wait_until("pdb prompts", prompts);
        terminal.enter("p answer + 1");
        terminal.wait_for("43\n(Pdb)");
        terminal.press(&["Up", "BSpace", "2", "Enter"]);
        terminal.wait_for("44\n(Pdb)");
        terminal.enter("!help(os)");
        terminal.wait_for("Help on module os");
        terminal.press(&["q"]);
        terminal.wait_until("the pager ends", prompts);
        terminal.enter("c");
        terminal.wait_for("went on");
    });
}

#[test]
fn a_line_editor_that_starts_as_a_pager_ends_gets_its_keys() {
    let script = "
import termios, tty
before_pager = termios.tcgetattr(1)
tty.setcbreak(1)
while termios.tcgetattr(0)[3] & termios.ICANON:
    time.sleep(0.01)
time.sleep(0.2)
before_editor = termios.tcgetattr(0)
termios.tcsetattr(0, termios.TCSANOW, [before_editor[0] & ~termios.ICRNL, *before_editor[1:]])
termios.tcsetattr(1, termios.TCSANOW, before_pager)
print('prompt')
print('got', os.read(0, 1))
termios.tcsetattr(0, termios.TCSANOW, before_editor)";
    in_terminal("", script, |terminal| {
        terminal.wait_for("prompt");
        terminal.press(&["Enter"]);
        terminal.wait_for(r"got b'\r'");
    });
}

#[test]
fn an_interactive_shell_has_job_control() {
    in_terminal("", "", |terminal| {
        terminal.wait_for("succeeded");
        terminal.enter("clear; PS1='inner> ' shmwarden run -- bash --norc");
        terminal.wait_for("inner>");
        terminal.enter("sh -c 'echo started $((6 * 7)); exec cat'");
        terminal.wait_for("started 42");
        terminal.press(&["C-z"]);
        terminal
            .wait_until("the inner shell is back", |screen| screen.contains("Stopped") && screen.ends_with("inner>"));
        terminal.enter("exec true");
        terminal.wait_for("succeeded");
    });
}

#[test]
fn curses_gets_single_keys() {
    let script = "
import curses
def main(screen):
    screen.addstr('press a key')
    return screen.getkey()
print('got', curses.wrapper(main))";
    in_terminal("", script, |terminal| {
        terminal.wait_for("press a key");
        terminal.press(&["Up"]);
        terminal.wait_for("got KEY_UP");
    });
}

#[test]
fn what_is_typed_ahead_is_left_for_the_shell() {
    in_terminal("", "print('busy')\nwhile not os.path.exists('go'): time.sleep(0.02)\ntime.sleep(0.2)", |terminal| {
        terminal.wait_for("busy");
        terminal.enter("echo $((6 * 7))");
        std::fs::write(scratch("go"), "").unwrap();
        terminal.wait_for("\n42\n");
    });
}

#[test]
fn the_rest_of_a_pipeline_keeps_the_terminal() {
    in_terminal("", "", |terminal| {
        terminal.wait_for("succeeded");
        let pager = "read a; echo job is $a; read b </dev/tty; echo got $b; cat";
        terminal.enter(&format!("clear; shmwarden run -- sh -c 'echo up; exec sleep 600' | sh -c '{pager}'"));
        terminal.wait_for("job is up");
        terminal.enter("keys");
        terminal.wait_for("got keys");
        terminal.press(&["C-c"]);
        terminal.wait_for("ended by SIGINT");
    });
}

#[test]
fn ctrl_z_stops_a_whole_pipeline_whose_job_makes_a_process_group() {
    in_terminal("", "", |terminal| {
        terminal.wait_for("succeeded");
        terminal.enter("clear; shmwarden run -- timeout 600 sh -c 'echo up $((6 * 7)); exec sleep 600' | cat");
        terminal.wait_for("up 42");
        terminal.press(&["C-z"]);
        terminal.wait_for("Stopped");
        terminal.wait_for_prompt();
        terminal.enter("kill %1");
        terminal.wait_for("shmwarden: the job");
        terminal.enter("");
    });
}
