//! Whether systemd-logind deletes a user's shared memory at their last logout.

use std::collections::BTreeMap;

use super::RootFs;
use crate::model::Uid;

/// In order of precedence.
const FOLDERS: [&str; 5] = ["etc/systemd", "run/systemd", "usr/local/lib/systemd", "usr/lib/systemd", "lib/systemd"];
/// logind exempts system users, whose uids are lower.
const FIRST_ORDINARY_UID: Uid = 1000;

impl RootFs {
    /// The file or default that turns `RemoveIPC` on. `None` if the setting is off.
    pub fn remove_ipc(&self) -> Option<String> {
        let main = FOLDERS.iter().map(|folder| format!("{folder}/logind.conf")).find(|file| self.path(file).exists());
        let set_in = |file: String| Some((setting(&self.read(&file)?, "")?, file));
        if let Some((on, file)) = main.clone().into_iter().chain(self.drop_ins()).filter_map(set_in).next_back() {
            return on.then(|| format!("/{file}"));
        }
        // The default matters only where logind runs. Many container images have its files but do not run it.
        if !self.path("run/systemd/users").is_dir() {
            return None;
        }
        // Red Hat builds with another default, which the shipped file shows in a comment.
        let default = main.and_then(|file| setting(&self.read(file)?, "#")).unwrap_or(true);
        default.then(|| "logind's default".into())
    }

    pub fn remove_ipc_applies_to(&self, uid: Uid) -> bool {
        let lingers = || {
            let users = self.read("etc/passwd").unwrap_or_default();
            let listed = users.lines().find(|line| line.split(':').nth(2) == Some(&uid.to_string()));
            let name = listed.and_then(|line| line.split(':').next()).map(String::from).or(std::env::var("USER").ok());
            name.is_some_and(|name| !name.is_empty() && self.path("var/lib/systemd/linger").join(name).is_file())
        };
        uid >= FIRST_ORDINARY_UID && !lingers()
    }

    /// The drop-in files, in the order in which they apply. A file hides files of the same name in later `FOLDERS`.
    fn drop_ins(&self) -> Vec<String> {
        let mut by_name = BTreeMap::new();
        for folder in FOLDERS {
            let entries = std::fs::read_dir(self.path(folder).join("logind.conf.d")).into_iter().flatten().flatten();
            for name in entries.filter_map(|entry| entry.file_name().into_string().ok()) {
                if name.ends_with(".conf") && !name.starts_with('.') {
                    by_name.entry(name.clone()).or_insert(format!("{folder}/logind.conf.d/{name}"));
                }
            }
        }
        by_name.into_values().collect()
    }
}

/// The last valid `RemoveIPC` of the `[Login]` section, on a line that starts with `prefix`.
fn setting(file: &str, prefix: &str) -> Option<bool> {
    let mut in_section = false;
    let mut value = None;
    for line in file.lines().map(str::trim) {
        if line.starts_with('[') {
            in_section = line == "[Login]";
        } else if let Some((key, word)) = line.strip_prefix(prefix).and_then(|line| line.split_once('='))
            && in_section
            && key.trim() == "RemoveIPC"
        {
            match word.trim().to_lowercase().as_str() {
                "1" | "yes" | "y" | "true" | "t" | "on" => value = Some(true),
                "0" | "no" | "n" | "false" | "f" | "off" => value = Some(false),
                _ => {}
            }
        }
    }
    value
}

#[cfg(test)]
mod tests {
    use super::super::fixture;

    const RUNNING: (&str, &str) = ("run/systemd/users/1000", "");
    const MAIN: &str = "etc/systemd/logind.conf";
    const ON: &str = "[Login]\nRemoveIPC=yes\n";
    const OFF: &str = "[Login]\r\n RemoveIPC = No\r\n";

    fn source(files: &[(&str, &str)]) -> Option<String> {
        fixture(files).1.remove_ipc()
    }

    #[test]
    fn the_default_counts_only_where_logind_runs() {
        assert_eq!(source(&[RUNNING]).unwrap(), "logind's default");
        assert_eq!(source(&[(MAIN, "[Login]\n#RemoveIPC=yes\n")]), None);
        assert_eq!(source(&[RUNNING, (MAIN, "[Login]\n#RemoveIPC=no\n")]), None);
        assert!(source(&[RUNNING, (MAIN, "[Other]\nRemoveIPC=no\n[Login]\nRemoveIPC=maybe\n")]).is_some());
    }

    #[test]
    fn drop_ins_apply_by_name_across_folders() {
        let (etc, lib) = ("etc/systemd/logind.conf.d/10-a.conf", "usr/lib/systemd/logind.conf.d/20-b.conf");
        assert_eq!(source(&[(MAIN, ON), (etc, OFF)]), None);
        assert_eq!(source(&[(etc, OFF), (lib, ON)]).unwrap(), format!("/{lib}"));
        assert_eq!(source(&[(etc, OFF), (lib, ON), ("etc/systemd/logind.conf.d/20-b.conf", "")]), None);
        assert!(source(&[(MAIN, ON), ("etc/systemd/logind.conf.d/off.conf.bak", OFF)]).is_some());
    }

    #[test]
    fn system_users_and_lingering_users_are_exempt() {
        let users = "ann:x:1000:1000::/:/bin/sh\nbob:x:1001:1001::/:/bin/sh\n";
        let (_folder, root) = fixture(&[("etc/passwd", users), ("var/lib/systemd/linger/ann", "")]);
        assert_eq!([0, 1000, 1001].map(|uid| root.remove_ipc_applies_to(uid)), [false, false, true]);
    }
}
