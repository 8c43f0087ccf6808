//! Finds protect rules that can never match. Whoever wrote one believes that their data is safe.

use super::overlap::Language;
use super::values::AnyOf;
use super::{Action, Config, Glob, Rule};
use crate::producers::{Collected, Producer};

/// About a fifth of a second's worth. A config that needs more is told that it was not fully checked.
const MAX_STEPS: usize = 20_000_000;
/// A workload's /dev/shm or a pod's volume, with the device if two would be equal.
const WORKLOAD_MOUNT_IDS: &str = r"[\w/][^:]*:(/dev/shm|[a-z0-9-]+)(@\d+:\d+)?";
/// System V segments are named after their keys.
const SYSV_NAMES: &str = "SYSV[0-9a-f]{8}";

/// A pattern that is a mistake whatever the node has: its key, and why.
pub fn fault(rule: &Rule) -> Option<(&'static str, String)> {
    let patterns = [("name", &rule.name), ("mount", &rule.mount), ("workload", &rule.workload)];
    patterns.into_iter().flat_map(|(key, list)| list.0.iter().map(move |one| (key, one.as_str()))).find_map(
        |(key, text)| {
            // A unit's name may have `\x2d`, and `[^a]` is a class.
            let outside_classes = text.replace("[^", "[").replace(r"\x", "");
            let why = match key {
                _ if outside_classes.contains(['^', '$', '\\', '|', '{'])
                    || text.contains("]+")
                    || text.contains(".+") =>
                {
                    "it is not a regular expression, but a shell pattern with *, ? and [a-z]. For several, give a list"
                }
                _ if text.trim() != text => "it begins or ends with a space",
                "name" if text.contains('/') => {
                    "a name is that of one entry at the mount's root, such as \"torch_*\", with no folder"
                }
                "mount" if text.ends_with('/') || text.ends_with("/dev/shm/*") || text.contains("//") => {
                    "a mount's id, as `shmwarden status` shows it, ends with the mount's own name, as in \"/dev/shm\""
                }
                "mount" if !text.contains(['/', ':', '*', '?', '[']) => {
                    "a mount's id, as `shmwarden status` shows it, is such as \"/dev/shm\" or \"web:/dev/shm\""
                }
                _ => return None,
            };
            Some((key, format!("\"{text}\" would protect nothing: {why}")))
        },
    )
}

impl Config {
    /// Rules that are well formed, and still protect nothing under this config.
    pub fn protect_warnings(&self) -> Vec<String> {
        let (rules, catalogue) = (&self.gc.rules, self.catalogue());
        let producers = catalogue.iter().filter(|producer| producer.collected != Collected::Never);
        let names_of = |one: &Producer| Language::new(if one.pattern.is_empty() { SYSV_NAMES } else { &one.pattern });
        let mut producers: Vec<_> = producers.map(|producer| (producer, names_of(producer))).collect();
        let mut mount_ids = Language::new(WORKLOAD_MOUNT_IDS);
        let (mut warnings, mut steps_left) = (Vec::new(), MAX_STEPS);
        for (index, rule) in rules.iter().enumerate().filter(|(_, rule)| rule.action == Action::Protect) {
            let mut warn = |why: String| warnings.push(format!("rule {} protects nothing{why}", index + 1));
            let mut matched: Vec<_> = producers.iter_mut().filter(|(producer, _)| names(rule, producer)).collect();
            for name in &rule.name.0 {
                if !matched.iter_mut().any(|(_, names)| names.overlaps(name, &mut steps_left)) {
                    warn(format!(
                        " by the name \"{name}\": nothing that is ever collected has such a name. It is a shell pattern for the whole name"
                    ));
                }
            }
            matched.retain_mut(|(_, names)| rule.name.allows(|name| names.overlaps(name, &mut steps_left)));
            if let Some(earlier) = collected_first(rule, &rules[..index], matched.iter().map(|one| one.0)) {
                warn(format!(
                    ": rule {} comes first and collects the same objects. Put the protect rule above it",
                    earlier + 1
                ));
            }
            let host_mounts =
                || self.scan.extra_mounts.iter().map(|path| path.to_string_lossy()).chain(["/dev/shm".into()]);
            for id in rule.mount.0.iter().filter(|id| !host_mounts().any(|path| id.matches(&path))) {
                // A cgroup's path can be a workload's name, but nobody means that.
                let is_path = id.as_str().starts_with('/') && !id.as_str().contains([':', '@']);
                if is_path || !(id.as_str().contains('@') || mount_ids.overlaps(id, &mut steps_left)) {
                    warn(format!(" in the mount \"{id}\": no mount can have that id; `shmwarden status` shows theirs"));
                }
            }
            for workload in &rule.workload.0 {
                let start = workload.as_str().strip_suffix(".*");
                if let Some(start) = start.filter(|start| !start.ends_with(|c: char| c.is_alphanumeric() || c == '*')) {
                    warn(format!(
                        " of the workload \"{workload}\", unless its name has that dot. Did you mean \"{start}*\"?"
                    ));
                }
            }
            if steps_left == 0 {
                warnings.push(format!(
                    "there are too many patterns to check that those from rule {} on can match",
                    index + 1
                ));
                break;
            }
        }
        warnings
    }
}

fn names(rule: &Rule, producer: &Producer) -> bool {
    rule.producer.allows(|name| name.eq_ignore_ascii_case(&producer.name))
}

/// The first of the `earlier` rules, if between them they collect all that `rule` could keep of these producers.
fn collected_first<'a>(rule: &Rule, earlier: &[Rule], producers: impl Iterator<Item = &'a Producer>) -> Option<usize> {
    let is_wider = |(_, other): &(usize, &Rule)| {
        other.action == Action::Collect
            && other.pressure.map_or(0.0, |from| from.0) <= rule.pressure.map_or(0.0, |from| from.0)
            && includes(&other.user, &rule.user, |wide, one| wide == one || (wide.uid.is_some() && wide.uid == one.uid))
            && globs_include(&other.mount, &rule.mount)
            && globs_include(&other.workload, &rule.workload)
    };
    let wider = earlier.iter().enumerate().filter(is_wider);
    let wider: Vec<_> = wider.map(|(index, other)| (index, other, globs_include(&other.name, &rule.name))).collect();
    let mut first = None::<usize>;
    for producer in producers {
        let is_opted_in = |other: &Rule| producer.collected == Collected::ByDefault || !other.producer.is_empty();
        let has_all_its_names = |other: &Rule| {
            other
                .name
                .0
                .iter()
                .filter_map(|name| name.as_str().strip_suffix('*'))
                .any(|start| producer.always_starts_with(start))
        };
        let mut collecting = wider.iter().filter(|(_, other, _)| names(other, producer) && is_opted_in(other));
        match collecting.find(|(_, other, has_the_names)| *has_the_names || has_all_its_names(other)) {
            Some(&(index, ..)) => first = Some(first.map_or(index, |first| first.min(index))),
            None if producer.collected == Collected::ByDefault || !rule.producer.is_empty() => return None,
            None => {}
        }
    }
    first
}

fn includes<T>(wide: &AnyOf<T>, narrow: &AnyOf<T>, includes: impl Fn(&T, &T) -> bool) -> bool {
    wide.is_empty() || (!narrow.is_empty() && narrow.0.iter().all(|one| wide.0.iter().any(|wide| includes(wide, one))))
}

fn globs_include(wide: &AnyOf<Glob>, narrow: &AnyOf<Glob>) -> bool {
    wide.0.iter().any(Glob::matches_everything) || includes(wide, narrow, |wide, one| wide.matches(one.as_str()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn protect(before: &str, conditions: &str) -> Result<Vec<String>, String> {
        let earlier =
            if before.is_empty() { String::new() } else { format!("[[gc.rules]]\naction = 'collect'\n{before}\n") };
        let config = Config::parse(&format!("{earlier}[[gc.rules]]\naction = 'protect'\n{conditions}"));
        config.map(|config| config.protect_warnings()).map_err(|fault| fault.to_string())
    }

    #[test]
    fn a_path_or_a_regular_expression_is_refused() {
        for condition in [
            "name = '/dev/shm/torch_*'",
            "name = ['torch_*', '^nccl-.*$']",
            r"name = 'torch_\d+'",
            "name = 'torch_[0-9]+_.*'",
            "name = '{torch,nccl}*'",
            "name = 'torch_* '",
            "mount = '/dev/shm/'",
            "mount = '/dev/shm/*'",
            "mount = 'shm'",
            "workload = 'vision/(a|b)'",
        ] {
            assert!(protect("", condition).is_err_and(|error| error.contains("would protect nothing")), "{condition}");
        }
    }

    #[test]
    fn a_rule_that_matches_nothing_collected_is_warned_of() {
        for (before, conditions) in [
            ("", "name = 'torch_.*'"),
            ("", "name = 'torch_'"),
            ("", "name = 'Torch_*'"),
            ("", "name = 'torch_*'\nproducer = 'nccl'"),
            ("", "mount = '/run/shm'"),
            ("", "workload = 'vision/.*'"),
            ("", "name = 'torch_[a-z]*'"),
            ("", "mount = 'dev/shm'"),
            ("", "mount = '.*'"),
            ("", "mount = 'web:/dev/shm/torch_*'"),
            ("name = 'torch_*'", "producer = 'torch'"),
            ("producer = 'torch'\n[[gc.rules]]\naction = 'collect'\nproducer = 'nccl'", "producer = ['nccl', 'torch']"),
            ("producer = 'torch'", "producer = 'torch'\nuser = 7"),
            ("producer = 'torch'", "name = 'torch_12_*'"),
            ("name = 'torch_*'", "name = 'torch_12_*'"),
            ("user = 0", "user = 'root'"),
            ("min_age = '1h'", "workload = 'web'"),
        ] {
            assert_eq!(protect(before, conditions).unwrap().len(), 1, "{before}; {conditions}");
        }
    }

    #[test]
    fn a_dead_rule_is_found_behind_hundreds_of_live_ones() {
        let rule = |name: &str| format!("[[gc.rules]]\naction = 'protect'\nname = '{name}'\n");
        let live: String = (0..300).map(|number| rule(&format!("*_{number}_*"))).collect();
        let warnings = Config::parse(&(live + &rule("torch_.*"))).unwrap().protect_warnings();
        assert!(warnings.len() == 1 && warnings[0].starts_with("rule 301 protects nothing"), "{warnings:?}");
    }

    #[test]
    fn a_rule_that_can_match_is_accepted_in_silence() {
        for (before, conditions) in [
            ("", "name = ['torch_*', 'sem.*', '*_12_?', 'nccl-[a-k]*', 'SYSV*', 'psm_0123abcd']"),
            ("", "mount = ['/dev/shm', 'web:*', 'vision/*', '*']"),
            ("", r"workload = ['42[2]', 'a\x2db.service', 'web.*', 'vision/*']"),
            ("producer = 'torch'", "name = '*'"),
            ("producer = 'torch'", "user = 7"),
            ("pressure = 0.9", "user = 7"),
            ("name = 'torch_12_*'", "name = 'torch_*'"),
            ("min_age = '1h'", "producer = 'python-shm'"),
        ] {
            assert_eq!(protect(before, conditions), Ok(Vec::new()), "{before}; {conditions}");
        }
    }
}
