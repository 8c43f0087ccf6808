//! Finds protect rules that can never match. Such a rule is dangerous, because its author believes the data is safe.

use super::overlap::RegexMatcher;
use super::values::AnyOf;
use super::{Action, Config, Glob, Rule};
use crate::producers::{Collected, Producer};

/// About 0.2 s of work. A config that needs more gets a warning that it was not fully checked.
const MAX_STEPS: usize = 20_000_000;
/// Matches the id of a workload's /dev/shm or of a pod's volume. `@DEVICE` is appended where two ids would be equal.
const WORKLOAD_MOUNT_IDS: &str = r"[\w/][^:]*:(/dev/shm|[a-z0-9-]+)(@\d+:\d+)?";
/// System V segments are named after their keys.
const SYSV_NAMES: &str = "SYSV[0-9a-f]{8}";

/// Refuses a pattern that is a mistake on any node. The error is the pattern's key and a message.
pub fn check_patterns(rule: &Rule) -> Result<(), (&'static str, String)> {
    for (key, patterns) in [("name", &rule.name), ("mount", &rule.mount), ("workload", &rule.workload)] {
        for pattern in &patterns.0 {
            if let Some(mistake) = pattern_mistake(key, pattern.as_str()) {
                return Err((key, format!("\"{pattern}\" would protect nothing: {mistake}")));
            }
        }
    }
    Ok(())
}

fn pattern_mistake(key: &str, pattern: &str) -> Option<&'static str> {
    // Neither `\x2d`, as in a unit's name, nor the class `[^a]` suggests a regular expression.
    let has_regex_syntax = pattern.replace("[^", "[").replace(r"\x", "").contains(['^', '$', '\\', '|']);
    Some(match key {
        _ if has_regex_syntax || pattern.contains("]+") || pattern.contains(".+") => {
            "write a shell pattern with *, ? and [a-z], not a regular expression. For several patterns, give a list"
        }
        _ if pattern.contains('{') => "braces are not expanded. For several patterns, give a list",
        _ if pattern.contains("[:") && pattern.contains(":]") => {
            "a named class such as [:digit:] is not supported. Write a range such as [0-9]"
        }
        _ if pattern.trim() != pattern => "the pattern begins or ends with a space",
        "name" if pattern.contains('/') => {
            "give the name of an entry at the mount's root, such as \"torch_*\", not a path"
        }
        "mount" if pattern.ends_with('/') || pattern.ends_with("/dev/shm/*") || pattern.contains("//") => {
            "a mount's id ends with the mount's own name, as in \"/dev/shm\". `shmwarden status` shows the ids"
        }
        "mount" if !pattern.contains(['/', ':', '*', '?', '[']) => {
            "a mount's id looks like \"/dev/shm\" or \"web:/dev/shm\". `shmwarden status` shows the ids"
        }
        _ => return None,
    })
}

impl Config {
    /// Warnings about protect rules that are valid, but protect nothing under this config.
    pub fn protect_warnings(&self) -> Vec<String> {
        let (rules, catalogue) = (&self.gc.rules, self.catalogue());
        let producers = catalogue.iter().filter(|producer| producer.collected != Collected::Never);
        let names_of = |producer: &Producer| {
            RegexMatcher::new(if producer.pattern.is_empty() { SYSV_NAMES } else { &producer.pattern })
        };
        let mut producers: Vec<_> = producers.map(|producer| (producer, names_of(producer))).collect();
        let mut mount_ids = RegexMatcher::new(WORKLOAD_MOUNT_IDS);
        let (mut warnings, mut steps_left) = (Vec::new(), MAX_STEPS);
        for (index, rule) in rules.iter().enumerate().filter(|(_, rule)| rule.action == Action::Protect) {
            let mut warn = |why: String| warnings.push(format!("rule {} protects nothing{why}", index + 1));
            let mut matched: Vec<_> =
                producers.iter_mut().filter(|(producer, _)| allows_producer(rule, producer)).collect();
            for name in &rule.name.0 {
                if !matched.iter_mut().any(|(_, names)| names.overlaps(name, &mut steps_left)) {
                    warn(format!(
                        " by the name \"{name}\": no collected object has such a name. The shell pattern must match the whole name"
                    ));
                }
            }
            matched.retain_mut(|(_, names)| rule.name.allows(|name| names.overlaps(name, &mut steps_left)));
            if let Some(earlier) = shadowing_rule(rule, &rules[..index], matched.iter().map(|(producer, _)| *producer))
            {
                warn(format!(
                    ": rule {} comes first and collects the same objects. Put the protect rule above it",
                    earlier + 1
                ));
            }
            let host_mounts =
                || self.scan.extra_mounts.iter().map(|path| path.to_string_lossy()).chain(["/dev/shm".into()]);
            for id in rule.mount.0.iter().filter(|id| !host_mounts().any(|path| id.matches(&path))) {
                // A workload can be named by its cgroup's path, but a path here almost always means a mount point.
                let is_path = id.as_str().starts_with('/') && !id.as_str().contains([':', '@']);
                if is_path || !(id.as_str().contains('@') || mount_ids.overlaps(id, &mut steps_left)) {
                    warn(format!(
                        " in the mount \"{id}\": no mount can have that id; `shmwarden status` shows the ids"
                    ));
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
                    "there are too many patterns; rule {} and later rules were not fully checked",
                    index + 1
                ));
                break;
            }
        }
        warnings
    }
}

fn allows_producer(rule: &Rule, producer: &Producer) -> bool {
    rule.producer.allows(|name| name.eq_ignore_ascii_case(&producer.name))
}

/// If the `earlier` rules together collect everything that `rule` could protect of these producers, returns the
/// index of the first of them.
fn shadowing_rule<'a>(rule: &Rule, earlier: &[Rule], producers: impl Iterator<Item = &'a Producer>) -> Option<usize> {
    let is_wider = |(_, other): &(usize, &Rule)| {
        other.action == Action::Collect
            && other.pressure.map_or(0.0, |from| from.0) <= rule.pressure.map_or(0.0, |from| from.0)
            && includes(&other.user, &rule.user, |wide, value| {
                wide == value || (wide.uid.is_some() && wide.uid == value.uid)
            })
            && globs_include(&other.mount, &rule.mount)
            && globs_include(&other.workload, &rule.workload)
    };
    let wider = earlier.iter().enumerate().filter(is_wider);
    let wider: Vec<_> = wider.map(|(index, other)| (index, other, globs_include(&other.name, &rule.name))).collect();
    let mut first = None::<usize>;
    for producer in producers {
        let is_opted_in = |other: &Rule| producer.collected == Collected::ByDefault || !other.producer.is_empty();
        let covers_all_names = |other: &Rule| {
            other
                .name
                .0
                .iter()
                .filter_map(|name| name.as_str().strip_suffix('*'))
                .any(|start| producer.always_starts_with(start))
        };
        let mut collecting =
            wider.iter().filter(|(_, other, _)| allows_producer(other, producer) && is_opted_in(other));
        match collecting.find(|(_, other, covers_protected_names)| *covers_protected_names || covers_all_names(other)) {
            Some(&(index, ..)) => first = Some(first.map_or(index, |first| first.min(index))),
            None if producer.collected == Collected::ByDefault || !rule.producer.is_empty() => return None,
            None => {}
        }
    }
    first
}

/// Whether `wide` allows everything that `narrow` allows.
fn includes<T>(wide: &AnyOf<T>, narrow: &AnyOf<T>, includes: impl Fn(&T, &T) -> bool) -> bool {
    wide.is_empty()
        || (!narrow.is_empty() && narrow.0.iter().all(|value| wide.0.iter().any(|wide| includes(wide, value))))
}

fn globs_include(wide: &AnyOf<Glob>, narrow: &AnyOf<Glob>) -> bool {
    wide.0.iter().any(Glob::matches_everything) || includes(wide, narrow, |wide, value| wide.matches(value.as_str()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn protect(before: &str, conditions: &str) -> Result<Vec<String>, String> {
        let earlier =
            if before.is_empty() { String::new() } else { format!("[[gc.rules]]\naction = 'collect'\n{before}\n") };
        let config = Config::parse(&format!("{earlier}[[gc.rules]]\naction = 'protect'\n{conditions}"));
        config.map(|config| config.protect_warnings()).map_err(|error| error.to_string())
    }

    #[test]
    fn a_path_or_a_regular_expression_is_refused() {
        for condition in [
            "name = '/dev/shm/torch_*'",
            "name = ['torch_*', '^nccl-.*$']",
            r"name = 'torch_\d+'",
            "name = 'torch_[0-9]+_.*'",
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
    fn braces_and_named_classes_are_refused_as_what_they_are() {
        assert!(protect("", "name = '{torch,nccl}*'").unwrap_err().contains("braces are not expanded"));
        assert!(protect("", "workload = 'job-[[:digit:]]*'").unwrap_err().contains("a named class"));
    }

    #[test]
    fn a_rule_that_matches_nothing_collected_gets_a_warning() {
        for (before, conditions) in [
            ("", "name = 'torch_.*'"),
            ("", "name = 'torch_'"),
            ("", "name = 'Torch_*'"),
            ("", "name = 'torch_*'\nproducer = 'nccl'"),
            ("", "mount = '/run/shm'"),
            ("", "workload = 'vision/.*'"),
            ("", "name = 'torch_[a-z]*'"),
            ("", "name = 'torch_[^0-9]*'"),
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
    fn a_useless_rule_is_found_after_hundreds_of_working_ones() {
        let rule = |name: &str| format!("[[gc.rules]]\naction = 'protect'\nname = '{name}'\n");
        let live: String = (0..300).map(|number| rule(&format!("*_{number}_*"))).collect();
        let warnings = Config::parse(&(live + &rule("torch_.*"))).unwrap().protect_warnings();
        assert!(warnings.len() == 1 && warnings[0].starts_with("rule 301 protects nothing"), "{warnings:?}");
    }

    #[test]
    fn a_rule_that_can_match_gets_no_warning() {
        for (before, conditions) in [
            ("", "name = ['torch_*', 'sem.*', '*_12_?', 'nccl-[a-k]*', 'SYSV*', 'psm_0123abcd']"),
            ("", "mount = ['/dev/shm', 'web:*', 'vision/*', '*']"),
            ("", r"workload = ['42[2]', 'a\x2db.service', 'web.*', 'vision/*']"),
            ("", "name = 'torch_[^a-z]*'"),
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
