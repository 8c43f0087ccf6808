//! Proves and removes System V segments. They have no file to lease, so test 7 of `docs/safety.md` uses the
//! kernel's count of attachments. If a process attaches just before the removal, the kernel keeps the segment
//! until that process detaches.

use std::io;
use std::mem::MaybeUninit;

use nix::libc;

use super::audit::Intent;
use super::proof::answer_for;
use super::removal::NotRemoved;
use super::target::Entry;
use crate::analysis::verdicts::KernelAnswer;
use crate::model::{Pid, WallTime};
use crate::probe::in_ipc_namespace;

/// Call this only on a thread that is about to end: see [`in_ipc_namespace`].
pub fn prove(entry: &Entry, member: Option<Pid>) -> Result<(), KernelAnswer> {
    let read = || shmctl(entry, libc::IPC_STAT);
    let status =
        in_ipc_namespace(entry.id.ipc_namespace, member.ok_or(KernelAnswer::Changed)?, read).map_err(|error| {
            let id_is_gone = matches!(error.raw_os_error(), Some(libc::EINVAL | libc::EIDRM));
            if id_is_gone { KernelAnswer::Changed } else { answer_for(&error) }
        })?;
    let touched = WallTime::new(status.shm_ctime.max(status.shm_atime).max(status.shm_dtime), 999_999_999);
    let same = (touched, status.shm_segsz as u64, status.shm_perm.uid)
        == (entry.facts.touched, entry.facts.size_bytes, entry.facts.uid);
    match status.shm_nattch {
        0 if same => Ok(()),
        0 => Err(KernelAnswer::Changed),
        _ => Err(KernelAnswer::Held),
    }
}

/// Removes the segment by its id. The id includes a sequence number, so it cannot refer to a newer segment.
pub fn remove(entry: &Entry, member: Option<Pid>, _recorded: &Intent) -> Result<(), NotRemoved> {
    prove(entry, member).map_err(NotRemoved::Kept)?;
    shmctl(entry, libc::IPC_RMID).map(drop).map_err(NotRemoved::Failed)
}

fn shmctl(entry: &Entry, command: libc::c_int) -> io::Result<libc::shmid_ds> {
    let mut status = MaybeUninit::<libc::shmid_ds>::zeroed();
    // SAFETY: the pointer is to a whole `shmid_ds`, for which all zeros is a valid value.
    unsafe {
        match libc::shmctl(entry.id.inode as libc::c_int, command, status.as_mut_ptr()) {
            -1 => Err(io::Error::last_os_error()),
            _ => Ok(status.assume_init()),
        }
    }
}
