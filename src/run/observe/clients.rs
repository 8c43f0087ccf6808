//! Recognises the programs that ask a server to run a job. The job's processes are then not descendants of `run`.

use crate::model::Place;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Client {
    pub name: &'static str,
    /// Where the job then runs.
    pub place: Place,
}

/// These run a job only with one of [`JOB_COMMANDS`].
const CONTAINER_CLIENTS: [(&str, Place); 4] = [
    ("docker", Place::Docker),
    ("nerdctl", Place::Docker),
    ("docker-compose", Place::Compose),
    ("kubectl", Place::Kubernetes),
];
const JOB_COMMANDS: [&str; 6] = ["run", "exec", "up", "start", "attach", "logs"];
/// These words are also common as arguments, so they count only as the program.
const REMOTE_SHELLS: [(&str, Place); 2] = [("srun", Place::Slurm), ("ssh", Place::Unknown)];

impl Client {
    /// The client that `command_line` runs, possibly under an interpreter or a wrapper such as `env` or `sudo`.
    pub fn find(command_line: &str) -> Option<Self> {
        let is_for_a_wrapper = |word: &&str| {
            ["env", "sudo", "nohup", "nice", "time", "timeout", "exec", "sh", "bash"].contains(word)
                // The script after `-c` may also run other commands. Its client is found as a process of its own.
|| word.starts_with(|first: char| first == '-' || first.is_ascii_digit()) && *word != "-c"
                || word.starts_with("python")
        };
        let words = command_line.split(' ').filter(|word| !word.contains('='));
        let mut words = words.map(|word| word.rsplit('/').next().unwrap_or(word)).skip_while(is_for_a_wrapper);
        let program = words.next()?;
        let runs_a_job = words.clone().any(|word| JOB_COMMANDS.contains(&word));
        let mut clients = CONTAINER_CLIENTS.into_iter().filter(|_| runs_a_job).chain(REMOTE_SHELLS);
        let (name, place) = clients.find(|(name, _)| *name == program)?;
        let is_compose = place == Place::Docker && words.next() == Some("compose");
        Some(Self { name, place: if is_compose { Place::Compose } else { place } })
    }

    pub fn notice(&self) -> String {
        let name = self.name;
        format!(
            "{name} runs the job elsewhere, so only its output is read. For measurements, have {name} start `shmwarden run`."
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_client_is_found_behind_wrappers_but_not_among_arguments() {
        for (line, expected) in [
            ("env A=1 sudo -E /usr/bin/docker run img", Some(Place::Docker)),
            ("python3 /opt/bin/docker compose up", Some(Place::Compose)),
            ("timeout 10m srun python train.py", Some(Place::Slurm)),
            ("sh -c ssh host prepare; python train.py", None),
            ("docker ps", None),
            ("python train.py --launcher ssh", None),
            ("echo docker run", None),
        ] {
            assert_eq!(Client::find(line).map(|client| client.place), expected, "{line}");
        }
    }
}
