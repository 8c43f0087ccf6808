//! Recognises an interactive shell, whose output cannot be read.

use std::ffi::OsString;
use std::io::IsTerminal;
use std::path::Path;

const SHELLS: [&str; 8] = ["sh", "ash", "bash", "dash", "fish", "ksh", "tcsh", "zsh"];

/// Whether `command` is a shell with no script to run. A shell does its job control on its standard
/// error, which must then be the real terminal.
pub fn is_interactive_shell(command: &[OsString]) -> bool {
    let program = Path::new(&command[0]).file_name().unwrap_or_default();
    let only_options = command[1..].iter().all(|word| word.as_encoded_bytes().starts_with(b"-"));
    SHELLS.iter().any(|shell| program == *shell) && only_options && std::io::stdin().is_terminal()
}
