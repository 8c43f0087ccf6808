//! Recognises the commands that cannot be watched in the usual way.

use std::ffi::OsString;
use std::io::IsTerminal;
use std::path::Path;

use crate::model::Place;

/// These programs ask a server to run the job, so the job's processes are not descendants of `shmwarden run`.
const CLIENTS: [(&str, Place); 6] = [
    ("docker", Place::Docker),
    ("nerdctl", Place::Docker),
    ("docker-compose", Place::Compose),
    ("kubectl", Place::Kubernetes),
    ("srun", Place::Slurm),
    ("ssh", Place::Unknown),
];
const SHELLS: [&str; 8] = ["sh", "ash", "bash", "dash", "fish", "ksh", "tcsh", "zsh"];

/// The client that `command` runs, and the place where the job then runs.
pub fn client_in(command: &[OsString]) -> Option<(&'static str, Place)> {
    let mut words = command.iter().filter_map(|word| Path::new(word).file_name());
    let program = words.find(|word| *word != "sudo" && !word.as_encoded_bytes().starts_with(b"-"))?;
    CLIENTS.into_iter().find(|(name, _)| program == *name)
}

/// Whether `command` is a shell with no script to run. A shell does its job control on its standard
/// error, which must then be the real terminal.
pub fn is_interactive_shell(command: &[OsString]) -> bool {
    let program = Path::new(&command[0]).file_name().unwrap_or_default();
    let only_options = command[1..].iter().all(|word| word.as_encoded_bytes().starts_with(b"-"));
    SHELLS.iter().any(|shell| program == *shell) && only_options && std::io::stdin().is_terminal()
}
