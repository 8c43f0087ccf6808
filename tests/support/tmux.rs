//! Drives an interactive shell in a real terminal, through tmux.

use std::process::Command;

use super::tools::PYTHON;
use super::{eventually, scratch, stdout_of};

pub struct Terminal;

impl Terminal {
    /// Opens a terminal of 80 by 24, with `shmwarden` and `python` on the path and `$ ` as the prompt.
    pub fn open() -> Self {
        let bin = scratch("bin");
        std::fs::create_dir(&bin).unwrap();
        std::os::unix::fs::symlink(super::product::BINARY, bin.join("shmwarden")).unwrap();
        std::os::unix::fs::symlink(PYTHON, bin.join("python")).unwrap();
        let shell = format!("exec env PS1='$ ' HISTFILE= PATH={}:/usr/bin:/bin bash --norc", bin.display());
        let terminal = Self;
        terminal.tmux(&["set", "-g", "status", "off", ";", "new-session", "-d", "-x", "80", "-y", "24", &shell]);
        terminal.wait_for_prompt();
        terminal
    }

    pub fn tmux(&self, args: &[&str]) -> String {
        let mut tmux = Command::new("tmux");
        tmux.args(["-u", "-f", "/dev/null", "-S", "tmux.socket"]).args(args).current_dir(scratch(""));
        stdout_of(tmux.env("LC_ALL", "C.UTF-8").env("SHELL", "/bin/sh").env_remove("TMUX"))
    }

    /// Presses keys by their tmux names, such as `C-c` or `Down`.
    pub fn press(&self, keys: &[&str]) {
        self.tmux(&[&["send-keys"], keys].concat());
    }

    pub fn enter(&self, line: &str) {
        self.press(&["-l", line]);
        self.press(&["Enter"]);
    }

    pub fn resize(&self, columns: u16, rows: u16) {
        self.tmux(&["resize-window", "-x", &columns.to_string(), "-y", &rows.to_string()]);
    }

    pub fn screen(&self) -> String {
        self.tmux(&["capture-pane", "-p"]).trim_end().to_owned()
    }

    /// Returns the first screen that passes `check`.
    #[track_caller]
    pub fn wait_until(&self, what: &str, check: impl Fn(&str) -> bool) -> String {
        /// Shows the screen if the wait fails.
        struct LastScreen(String);
        impl Drop for LastScreen {
            fn drop(&mut self) {
                if std::thread::panicking() {
                    eprintln!("{}", self.0);
                }
            }
        }
        let mut last = LastScreen(String::new());
        eventually(what, || {
            last.0 = self.screen();
            check(&last.0).then(|| last.0.clone())
        })
    }

    #[track_caller]
    pub fn wait_for(&self, text: &str) -> String {
        self.wait_until(&format!("the screen shows {text:?}"), |screen| screen.contains(text))
    }

    #[track_caller]
    pub fn wait_for_prompt(&self) -> String {
        self.wait_until("the shell prompts", |screen| screen.lines().last() == Some("$"))
    }
}
