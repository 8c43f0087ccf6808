//! Programs that only ask for a job to be run, so that its processes are not their descendants.

use std::ffi::OsString;
use std::path::Path;

use crate::diagnosis::Place;

/// `podman`, `apptainer`, `enroot`, `torchrun` and `mpirun` start theirs as children, and are not here.
const CLIENTS: [(&str, Place); 6] = [
    ("docker", Place::Docker),
    ("nerdctl", Place::Docker),
    ("docker-compose", Place::Compose),
    ("kubectl", Place::Kubernetes),
    ("srun", Place::Slurm),
    ("ssh", Place::Unknown),
];

/// The client that `command` runs, and where that puts the job.
pub fn client_in(command: &[OsString]) -> Option<(&'static str, Place)> {
    let program = command.iter().filter_map(|word| Path::new(word).file_name()).find(|name| *name != "sudo")?;
    CLIENTS.into_iter().find(|(name, _)| program == *name)
}
