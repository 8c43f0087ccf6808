//! Chooses the fixes for a file in /dev/shm that should not be there, or that is missing.

use super::{FixContext, code, programs};
use crate::diagnosis::Fix;
use crate::diagnosis::log::Figure;
use crate::model::Place;
use crate::producers::Collected;
use crate::producers::torch_name::TorchName;

impl FixContext<'_> {
    pub(super) fn for_stale_name(&self) -> Vec<Fix> {
        let is_from_1_10 = |name: &String| TorchName::parse(name.as_bytes()).is_some_and(|name| name.recurs);
        if self.names().any(is_from_1_10) || self.names().next().is_none() && self.matches.is_empty() {
            return for_stale_torch_names(self.names_a_young_torch_file());
        }
        if self.hinted("streaming") {
            return vec![programs::clean_streaming()];
        }
        let catalogue = &self.evidence.settings.catalogue;
        // A name from the log scanner needs no quoting, but one with a slash could lead out of /dev/shm.
        let removal = self.names().find(|name| !name.contains('/')).map(|name| {
            match catalogue.get(catalogue.recognise(name.as_bytes())).collected {
                Collected::ByDefault => gc_command(self.names_a_young_torch_file()),
                _ => Fix::new("remove_stale", "If no other run uses it, remove the old object before the job starts")
                    .shell(format!("rm /dev/shm/{name}")),
            }
        });
        removal.or_else(|| self.gc()).into_iter().chain([code::unique_name()]).collect()
    }

    pub(super) fn for_removal(&self) -> Vec<Fix> {
        let tracker = self.hinted("python_shm").then(|| code::stop_tracking(self.figure(Figure::PythonMinor)));
        let mut others = vec![Fix::new(
            "stop_cleaners",
            "Look for a cron job, a Slurm epilog or another job's script that empties /dev/shm. Have it run `shmwarden gc --apply` instead, which keeps the files in use",
        )];
        others.extend(self.is_pytorch().then(code::file_descriptor_strategy));
        let mut logind = self.disable_remove_ipc();
        logind.push(Fix::new(
            "stay_logged_in",
            "If logind is the cause and you are not root, keep one login to the node open while the job runs",
        ));
        let is_known = self.mount().is_some();
        let rest = match self.evidence.host.remove_ipc {
            Some(_) if is_known => [logind, others].concat(),
            // The host's logind is not visible from here, and affects only a container that shares the host's /dev/shm.
            _ if self.in_container() => [others, logind].concat(),
            None if is_known || self.place == Place::Hosted => others,
            _ => [logind, others].concat(),
        };
        tracker.into_iter().chain(rest).collect()
    }

    /// `None` unless the command would remove something. `doctor` has no log, and checks that itself.
    pub(super) fn gc(&self) -> Option<Fix> {
        let (leftovers, has_young_file) = (self.evidence.files.leftovers, self.names_a_young_torch_file());
        let has_leftovers = self.hinted("listed_leftovers") || self.is_here && leftovers.old_enough;
        let has_young = has_young_file && self.evidence.job.is_none() || self.is_here && leftovers.young_tensors;
        (self.log.is_none() || has_leftovers || has_young).then(|| gc_command(has_young && !has_leftovers))
    }

    /// Whether the log names a PyTorch file that `gc` would keep because of its age.
    fn names_a_young_torch_file(&self) -> bool {
        let mut torch_files = self.named_files().filter(|file| TorchName::parse(file.name.as_bytes()).is_some());
        torch_files.any(|file| file.age < self.evidence.settings.gc_min_age)
    }
}

pub fn gc() -> Fix {
    gc_command(false)
}

/// Lowers the minimum age for PyTorch only: `gc` keeps its files at any age while their creator or manager runs.
/// For producers such as NCCL, only the minimum age protects a file that a peer has not opened yet.
fn gc_command(young_torch_files: bool) -> Fix {
    let flags = if young_torch_files { " --producer torch --min-age 0s" } else { "" };
    let command = format!("shmwarden gc --apply{flags}");
    Fix::new("gc", "Remove the files that ended jobs left in /dev/shm; files in use are kept").shell(command)
}

pub fn why_kept() -> Fix {
    Fix::new("why_kept", "See why each file is kept").shell("shmwarden gc")
}

pub fn for_stale_torch_names(young: bool) -> Vec<Fix> {
    vec![code::upgrade_from_1_10(), gc_command(young), code::skip_stale_names()]
}
