//! Where shmwarden keeps its own files.

use std::env;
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

/// The first path in an environment variable. systemd may give a list.
fn from_variable(name: &str) -> Option<PathBuf> {
    env::split_paths(&env::var_os(name)?).find(|path| !path.as_os_str().is_empty())
}

fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}
