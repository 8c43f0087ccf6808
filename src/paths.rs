//! Where shmwarden keeps its own files.

use std::env;
use std::ffi::OsStr;
use std::fs::DirBuilder;
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

pub const SYSTEM_RUNTIME_FOLDER: &str = "/run/shmwarden";
const SYSTEM_STATE_FOLDER: &str = "/var/lib/shmwarden";

/// The folder for files that survive a restart: the audit log and incidents.
pub fn state_folder() -> PathBuf {
    let user_base = || from_variable("XDG_STATE_HOME").or_else(|| Some(env::home_dir()?.join(".local/state")));
    folder("STATE_DIRECTORY", user_base).unwrap_or_else(|| SYSTEM_STATE_FOLDER.into())
}

/// The folder for the agent's socket.
pub fn runtime_folder() -> PathBuf {
    let fallback = || if is_root() { SYSTEM_RUNTIME_FOLDER.into() } else { state_folder() };
    folder("RUNTIME_DIRECTORY", || from_variable("XDG_RUNTIME_DIR")).unwrap_or_else(fallback)
}

/// Creates the folder and its parents if they are missing. `mode` applies only to the folder itself.
pub fn create(folder: &Path, mode: u32) -> io::Result<()> {
    folder.parent().map_or(Ok(()), std::fs::create_dir_all)?;
    DirBuilder::new().recursive(true).mode(mode).create(folder)
}

fn folder(systemd_variable: &str, user_base: impl FnOnce() -> Option<PathBuf>) -> Option<PathBuf> {
    from_variable(systemd_variable).or_else(|| user_base().filter(|_| !is_root()).map(|base| base.join("shmwarden")))
}

fn from_variable(name: &str) -> Option<PathBuf> {
    choose_from_list(&env::var_os(name)?)
}

/// systemd joins a unit's folders with colons, and a drop-in can add some. Commands look in the one named `shmwarden`.
fn choose_from_list(list: &OsStr) -> Option<PathBuf> {
    let paths = || env::split_paths(list).filter(|path| !path.as_os_str().is_empty());
    paths().find(|path| path.ends_with("shmwarden")).or_else(|| paths().next())
}

fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn of_several_folders_the_one_named_shmwarden_is_chosen_or_else_the_first() {
        let chosen = ["/run/certs:/run/shmwarden", ":/run/a:/run/b", ""].map(|list| choose_from_list(list.as_ref()));
        assert_eq!(chosen, [Some("/run/shmwarden".into()), Some("/run/a".into()), None]);
    }
}
