//! Looks up the names of pods and containers in files on the node. No runtime or API server is asked.

use std::fs;
use std::io::{BufReader, Read};
use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::model::{Uid, WorkloadId, WorkloadKind};
use crate::probe::{sys, tmpfs};

/// A user owns the files of their rootless containers, and can make them any size.
const MAX_FILE_BYTES: u64 = 8 << 20;
/// The longest name that Kubernetes and DNS allow.
const MAX_NAME_BYTES: usize = 253;

#[derive(Clone)]
pub struct NameFiles {
    /// The host's root.
    pub root: PathBuf,
    pub docker_roots: Vec<PathBuf>,
}

impl NameFiles {
    /// The pod, with its container's name if that can be found.
    pub fn pod(&self, uid: &str, container: Option<&str>) -> Option<WorkloadId> {
        let folder = self.entries("/var/log/pods").find(|name| name.rsplit('_').next() == Some(uid))?;
        let [namespace, pod, _] = folder.split('_').collect::<Vec<_>>()[..] else { return None };
        Some(WorkloadId {
            namespace: namespace.into(),
            pod: pod.into(),
            container: container
                .and_then(|id| self.pod_container(&format!("{pod}_{namespace}_"), id))
                .unwrap_or_default(),
            ..WorkloadId::new(WorkloadKind::Pod, format!("{namespace}/{pod}"))
        })
    }

    fn pod_container(&self, prefix: &str, id: &str) -> Option<String> {
        self.entries("/var/log/containers").find_map(|link| {
            let (container, link_id) = link.strip_prefix(prefix)?.strip_suffix(".log")?.rsplit_once('-')?;
            // A link's name is cut at 255 bytes, which shortens the id.
            (!link_id.is_empty() && id.starts_with(link_id) && (link_id == id || link.len() == 255))
                .then(|| container.into())
        })
    }

    pub fn container(&self, id: &str, user: Option<Uid>) -> Option<String> {
        let home = user.and_then(|uid| nix::unistd::User::from_uid(uid.into()).ok()?).map(|user| user.dir);
        let in_home = |folder| home.iter().map(move |home| home.join(".local/share").join(folder));
        let mut docker_roots =
            self.docker_roots.iter().cloned().chain(self.docker_data_root()).chain(in_home("docker"));
        let mut podman_stores =
            [PathBuf::from("/var/lib/containers/storage")].into_iter().chain(in_home("containers/storage"));
        docker_roots
            .find_map(|root| self.docker_name(&root, id))
            .or_else(|| podman_stores.find_map(|store| self.podman_name(&store, id)))
            .filter(|name| (1..=MAX_NAME_BYTES).contains(&name.len()))
    }

    fn docker_data_root(&self) -> Option<PathBuf> {
        #[derive(Deserialize)]
        struct Daemon {
            #[serde(rename = "data-root")]
            data_root: PathBuf,
        }
        self.json::<Daemon>("/etc/docker/daemon.json".as_ref()).map(|daemon| daemon.data_root)
    }

    fn docker_name(&self, root: &Path, id: &str) -> Option<String> {
        // The file also holds the container's environment, which must not be kept.
        #[derive(Deserialize)]
        struct Container {
            #[serde(rename = "Name")]
            name: String,
        }
        let container: Container = self.json(&root.join("containers").join(id).join("config.v2.json"))?;
        Some(container.name.trim_start_matches('/').into())
    }

    fn podman_name(&self, store: &Path, id: &str) -> Option<String> {
        #[derive(Deserialize)]
        struct Container {
            id: String,
            #[serde(default)]
            names: Vec<String>,
        }
        let lists = ["containers.json", "volatile-containers.json"].into_iter();
        let mut all = lists
            .filter_map(|list| self.json::<Vec<Container>>(&store.join("overlay-containers").join(list)))
            .flatten();
        all.find(|container| container.id == id)?.names.into_iter().next()
    }

    fn entries(&self, folder: &str) -> impl Iterator<Item = String> + use<> {
        let entries =
            tmpfs::open_in_root(&self.root, folder.as_ref()).and_then(|handle| fs::read_dir(sys::path_of(&handle)));
        let entries = entries.into_iter().flatten();
        entries.filter_map(|entry| entry.ok()?.file_name().into_string().ok())
    }

    fn json<T: DeserializeOwned>(&self, path: &Path) -> Option<T> {
        // Opening a FIFO or a device can block or have side effects, so check the type on an `O_PATH` descriptor.
        let handle = fs::File::from(tmpfs::open_in_root(&self.root, path).ok()?);
        // Reading a file in /proc can also block. Such files have size 0, so skip empty files.
        handle.metadata().ok().filter(|file| file.is_file() && (1..=MAX_FILE_BYTES).contains(&file.len()))?;
        let file = fs::File::open(sys::path_of(&handle)).ok()?;
        serde_json::from_reader(BufReader::new(file.take(MAX_FILE_BYTES))).ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn host(files: &[(&str, &str)]) -> (tempfile::TempDir, NameFiles) {
        let root = tempfile::tempdir().unwrap();
        for (path, text) in files {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        let names = NameFiles { root: root.path().into(), docker_roots: vec!["/var/lib/docker".into()] };
        (root, names)
    }

    #[test]
    fn a_pod_is_named_from_its_logs_even_when_the_link_is_cut() {
        let (id, long) = ("ab".repeat(32), "p".repeat(200));
        let cut = format!("{long}_ns_main-{id}");
        let (_root, names) = host(&[
            ("var/log/pods/vision_train-7_u1/x", ""),
            (&format!("var/log/containers/train-7_vision_side-car-{id}.log"), ""),
            (&format!("var/log/pods/ns_{long}_u2/x"), ""),
            (&format!("var/log/containers/{}.log", &cut[..251]), ""),
        ]);
        let pod = names.pod("u1", Some(&id)).unwrap();
        assert_eq!(
            [pod.name, pod.namespace, pod.pod, pod.container],
            ["vision/train-7", "vision", "train-7", "side-car"]
        );
        assert_eq!(names.pod("u1", Some(&"cd".repeat(32))).unwrap().container, "");
        assert_eq!(names.pod("u2", Some(&id)).unwrap().container, "main");
        assert_eq!(names.pod("u3", None), None);
    }

    #[test]
    fn an_absolute_link_leads_where_it_does_on_the_host() {
        let (root, names) = host(&[
            ("data/docker/containers/a/config.v2.json", r#"{"Name": "/web"}"#),
            ("data/log/pods/vision_train-7_u1/x", ""),
            ("var/lib/other", ""),
        ]);
        for (target, link) in [("/data/docker", "var/lib/docker"), ("/data/log", "var/log")] {
            std::os::unix::fs::symlink(target, root.path().join(link)).unwrap();
        }
        assert_eq!(names.container("a", None).unwrap(), "web");
        assert_eq!(names.pod("u1", None).unwrap().name, "vision/train-7");
    }

    #[test]
    fn containers_are_named_from_their_runtimes_files() {
        let (root, names) = host(&[
            ("var/lib/docker/containers/a/config.v2.json", r#"{"Config": {"Env": ["KEY=1"]}, "Name": "/web"}"#),
            ("etc/docker/daemon.json", r#"{"data-root": "/raid/docker"}"#),
            ("raid/docker/containers/b/config.v2.json", r#"{"Name": "/moved"}"#),
            (
                "var/lib/containers/storage/overlay-containers/volatile-containers.json",
                r#"[{"id": "x"}, {"id": "c", "names": ["db"]}]"#,
            ),
            ("var/lib/docker/containers/fifo/other", ""),
        ]);
        nix::unistd::mkfifo(
            &root.path().join("var/lib/docker/containers/fifo/config.v2.json"),
            nix::sys::stat::Mode::S_IRWXU,
        )
        .unwrap();
        let found = ["a", "b", "c", "d", "fifo"].map(|id| names.container(id, None).unwrap_or_default());
        assert_eq!(found, ["web", "moved", "db", "", ""]);
    }
}
