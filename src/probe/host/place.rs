//! Detects the kind of place that this process runs in, such as Docker or Slurm.

use super::RootFs;
use crate::model::Place;

const HOSTED_VARIABLES: &[&str] = &[
    "COLAB_RELEASE_TAG",
    "COLAB_GPU",
    "KAGGLE_KERNEL_RUN_TYPE",
    "SM_CURRENT_HOST",
    "AWS_LAMBDA_FUNCTION_NAME",
    "DATABRICKS_RUNTIME_VERSION",
];

impl RootFs {
    /// `is_set` says whether this process has an environment variable.
    pub(super) fn place(&self, is_set: impl Fn(&str) -> bool) -> Place {
        let any_set = |names: &[&str]| names.iter().any(|name| is_set(name));
        let exists = |path| self.path(path).exists();
        let cgroups = self.read("proc/self/cgroup").unwrap_or_default();
        if any_set(HOSTED_VARIABLES) {
            Place::Hosted
        } else if any_set(&["SLURM_JOB_ID", "SLURM_JOBID"]) {
            Place::Slurm
        } else if is_set("AIRFLOW_CTX_DAG_ID") {
            Place::Airflow
        } else if is_set("KUBERNETES_SERVICE_HOST") || cgroups.contains("kubepods") {
            Place::Kubernetes
        } else if exists("run/.containerenv") {
            Place::Podman
        } else if exists(".dockerenv") || cgroups.contains("/docker/") || cgroups.contains("/docker-") {
            Place::Docker
        } else if let Some(service) = service_of(&cgroups).filter(|_| is_set("INVOCATION_ID")) {
            Place::Systemd(Some(service.into()))
        } else {
            Place::Shell
        }
    }
}

/// Only system services count, because a desktop's terminal runs as a service of the user's own systemd.
fn service_of(cgroups: &str) -> Option<&str> {
    let path = cgroups.lines().find_map(|line| line.split_once(":/system.slice/"))?.1;
    path.split('/').find(|name| name.ends_with(".service"))
}

#[cfg(test)]
mod tests {
    use super::super::fixture;
    use crate::model::Place;

    fn place(variables: &[&str], files: &[(&str, &str)]) -> Place {
        fixture(files).1.place(|name| variables.contains(&name))
    }

    #[test]
    fn a_scheduler_wins_over_its_container_runtime() {
        let docker = [(".dockerenv", "")];
        assert_eq!(place(&[], &[]), Place::Shell);
        assert_eq!(place(&[], &docker), Place::Docker);
        assert_eq!(place(&["KUBERNETES_SERVICE_HOST"], &docker), Place::Kubernetes);
        assert_eq!(place(&["KUBERNETES_SERVICE_HOST", "AIRFLOW_CTX_DAG_ID"], &docker), Place::Airflow);
        assert_eq!(place(&["COLAB_RELEASE_TAG"], &docker), Place::Hosted);
        assert_eq!(place(&["SLURM_JOB_ID"], &[("run/.containerenv", "")]), Place::Slurm);
    }

    #[test]
    fn a_terminal_is_not_a_service() {
        let service = [("proc/self/cgroup", "0::/system.slice/train.service\n")];
        let terminal =
            [("proc/self/cgroup", "0::/user.slice/user-1000.slice/user@1000.service/app.slice/term.service\n")];
        assert_eq!(place(&["INVOCATION_ID"], &service), Place::Systemd(Some("train.service".into())));
        assert_eq!(place(&["INVOCATION_ID"], &terminal), Place::Shell);
    }
}
