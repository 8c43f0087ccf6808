//! Finds the removals that this user may see, for `gc --history` and `explain`.

use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use crate::agent::client;
use crate::gc::AuditReader;
use crate::model::Removal;
use crate::paths;

#[derive(Default)]
pub struct Removals {
    /// Oldest first.
    pub removals: Vec<Removal>,
    /// Why some removals may be missing, each as a sentence.
    pub errors: Vec<String>,
    /// This user is not root, and no agent runs that could read the system's log for them.
    pub lacks_system_log: bool,
}

/// Reads this user's own audit log, and asks the agents for theirs.
pub fn load(is_wanted: impl Fn(&Removal) -> bool) -> Removals {
    let (folder, is_root) = (paths::state_folder(), rustix::process::geteuid().is_root());
    let mut found = Removals::default();
    let own_log = read(&folder, &is_wanted, &mut found.removals);
    // Root's log is normally the agent's, so root need not depend on the agent.
    let answers = if is_root && matches!(own_log, Ok(true)) { Vec::new() } else { client::removals() };
    found.lacks_system_log = !is_root && answers.is_empty();
    match own_log {
        Err(error) if error.kind() != ErrorKind::PermissionDenied || answers.is_empty() => {
            found.errors.push(format!("cannot read the audit log in {}: {error}", folder.display()));
        }
        _ => {}
    }
    for answer in answers {
        match answer {
            Ok(removals) => found.removals.extend(removals.into_iter().filter(&is_wanted)),
            Err(error) => found.errors.push(error),
        }
    }
    // An agent may have read the same log.
    found.removals.sort();
    found.removals.dedup();
    found
}

/// Returns whether the folder has a log.
fn read(folder: &Path, is_wanted: impl Fn(&Removal) -> bool, removals: &mut Vec<Removal>) -> io::Result<bool> {
    let uid = rustix::process::geteuid().as_raw();
    let sees_all = uid == 0 || folder.metadata().is_ok_and(|folder| folder.uid() == uid);
    let mut has_log = false;
    for chunk in AuditReader::open(folder, (!sees_all).then_some(uid))? {
        removals.extend(chunk?.into_iter().filter(&is_wanted));
        has_log = true;
    }
    Ok(has_log)
}
