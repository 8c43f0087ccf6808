//! Removes exactly the inode that was judged, even if its name is replaced at that instant.
//!
//! `unlink` works on a name, and the name can be given to another file between a check and the call. So the object is
//! first renamed to a reserved name ("set aside"), checked there, and only then unlinked. If the check fails, the
//! object is renamed back. A collector that is killed in between leaves the reserved name. That name contains the
//! original name, which the next pass restores.

use std::io;
use std::os::fd::OwnedFd;

use rustix::fs::{AtFlags, RenameFlags, renameat_with, unlinkat};
use rustix::io::Errno;

use super::audit::Intent;
use super::proof::Proven;
use super::target::Contents;
use crate::analysis::verdicts::KernelAnswer;
use crate::model::SET_ASIDE_PREFIX;
use crate::probe::sys;

#[derive(Debug)]
pub enum NotRemoved {
    Kept(KernelAnswer),
    Failed(io::Error),
}

pub fn remove(proven: Proven, _recorded: &Intent) -> Result<(), NotRemoved> {
    let (root, entry) = (proven.root, &proven.target.entry);
    let aside = [SET_ASIDE_PREFIX, format!("{}.", entry.id.inode).as_bytes(), entry.name.bytes()].concat();
    renameat_with(root, entry.name.bytes(), root, &*aside, RenameFlags::NOREPLACE).map_err(not_removed)?;
    let result =
        proven.check(&aside).map_err(NotRemoved::Kept).and_then(|()| unlink(&proven, &aside).map_err(not_removed));
    if result.is_err() {
        // If this fails too, the next pass tries again and reports the error.
        let _ = renameat_with(root, &*aside, root, entry.name.bytes(), RenameFlags::NOREPLACE);
    }
    result
}

fn unlink(proven: &Proven, name: &[u8]) -> Result<(), Errno> {
    let (Some(folder), Contents::Folder(files)) = (&proven.folder, &proven.target.contents) else {
        return unlinkat(proven.root, name, AtFlags::empty());
    };
    files.iter().try_for_each(|file| unlinkat(folder, file.name.bytes(), AtFlags::empty()))?;
    unlinkat(proven.root, name, AtFlags::REMOVEDIR)
}

fn not_removed(error: Errno) -> NotRemoved {
    match error {
        // The owner or another collector changed the object first.
        Errno::NOENT | Errno::EXIST | Errno::NOTEMPTY | Errno::BUSY => NotRemoved::Kept(KernelAnswer::Changed),
        error => NotRemoved::Failed(error.into()),
    }
}

fn original_name(name: &[u8]) -> Option<&[u8]> {
    let rest = name.strip_prefix(SET_ASIDE_PREFIX)?;
    let digits = rest.iter().take_while(|byte| byte.is_ascii_digit()).count();
    rest[digits..].strip_prefix(b".").filter(|original| digits > 0 && !original.is_empty())
}

/// The reserved names in a mount's root.
pub fn find_set_aside(root: &OwnedFd) -> io::Result<Vec<Vec<u8>>> {
    let mut names = Vec::new();
    sys::each_entry(sys::open_folder(root, c".")?, |name| {
        names.extend(original_name(name.to_bytes()).map(|_| name.to_bytes().to_vec()))
    })?;
    Ok(names)
}

/// Restores an object's original name, and returns that name. Any user can create a reserved name, so this removes
/// nothing: the object is judged again.
pub fn restore<'a>(root: &OwnedFd, aside: &'a [u8]) -> io::Result<&'a [u8]> {
    let original = original_name(aside).ok_or(Errno::INVAL)?;
    renameat_with(root, aside, root, original, RenameFlags::NOREPLACE)?;
    Ok(original)
}
