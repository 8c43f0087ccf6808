//! Checks a parsed config as a whole: errors that refuse it, and warnings about likely mistakes.

use super::{Action, Config, CustomProducer, Mode, Rule, protect};
use crate::producers::{Catalogue, Collected, MAX_REGEX_BYTES, Producer};

/// Each object is matched against every producer, rule and shell pattern, so their numbers are limited.
const MAX_ENTRIES: usize = 1000;
const MAX_GLOBS: usize = 1000;
/// The source of all producers' patterns together. This limits the work of compiling them.
const MAX_PATTERN_BYTES: usize = 64 << 10;
/// The memory for all compiled patterns, which the producers share evenly.
const MAX_COMPILED_BYTES: usize = 16 << 20;

impl Config {
    /// The error is a key such as `gc.rules[0].producer`, and a message.
    pub(super) fn validate(&self) -> Result<(), (String, String)> {
        self.check_sizes().map_err(|(key, message)| (key.to_owned(), message))?;
        let built_in = Catalogue::new([]);
        for (index, producer) in self.producers.iter().enumerate() {
            let max_compiled_bytes = MAX_REGEX_BYTES.min(MAX_COMPILED_BYTES / self.producers.len());
            let in_table = |key, message| (format!("producers[{index}].{key}"), message);
            check_producer_name(&producer.name, &built_in).map_err(|message| in_table("name", message))?;
            check_producer_pattern(&producer.pattern, max_compiled_bytes)
                .map_err(|message| in_table("pattern", message))?;
        }
        let catalogue = self.catalogue();
        for (index, rule) in self.gc.rules.iter().enumerate() {
            check_rule(rule, &catalogue).map_err(|(key, message)| (format!("gc.rules[{index}].{key}"), message))?;
        }
        Ok(())
    }

    fn check_sizes(&self) -> Result<(), (&'static str, String)> {
        for (key, count) in [("producers", self.producers.len()), ("gc.rules", self.gc.rules.len())] {
            if count > MAX_ENTRIES {
                return Err((key, format!("expected at most {MAX_ENTRIES} entries")));
            }
        }
        if self.producers.iter().map(|producer| producer.pattern.len()).sum::<usize>() > MAX_PATTERN_BYTES {
            return Err(("producers", "expected at most 64 KiB of patterns in all".into()));
        }
        let count_globs = |rule: &Rule| rule.name.0.len() + rule.mount.0.len() + rule.workload.0.len();
        if self.gc.rules.iter().map(count_globs).sum::<usize>() > MAX_GLOBS {
            return Err(("gc.rules", format!("expected at most {MAX_GLOBS} names, mounts and workloads in all")));
        }
        Ok(())
    }

    /// Settings that are valid but probably not intended.
    pub fn warnings(&self) -> Vec<String> {
        let mut warnings = Vec::new();
        for (rule, number) in self.gc.rules.iter().zip(1..) {
            if rule.matches_everything() {
                let effect = match rule.action {
                    Action::Collect => "it overrides every later rule, including protect rules",
                    Action::Protect => "only earlier rules can collect anything",
                };
                warnings.push(format!("rule {number} matches everything, so {effect}"));
            }
            for user in rule.user.0.iter().filter(|user| user.uid.is_none()) {
                warnings.push(format!("rule {number} names the user \"{user}\", who does not exist on this machine"));
            }
        }
        warnings.extend(self.protect_warnings());
        for producer in self.producers.iter().map(CustomProducer::to_producer) {
            if ["torch_model.pt", "imagenet", "x"].iter().any(|name| producer.makes(name.as_bytes())) {
                warnings.push(format!(
                    "the pattern of producer \"{}\" matches everything or nearly everything, including users' data",
                    producer.name
                ));
            }
        }
        if self.gc.assume_full_view && self.gc.mode == Mode::Enforce {
            warnings.push(
                "assume_full_view is on: a job that shmwarden cannot see may lose objects that it does not hold".into(),
            );
        }
        warnings
    }
}

fn check_producer_name(name: &str, built_in: &Catalogue) -> Result<(), String> {
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
    if name.is_empty() || name.len() > 40 || !name.chars().all(is_allowed) {
        return Err("expected 1 to 40 letters, digits, dots, dashes and underscores".into());
    }
    if built_in.iter().any(|producer| producer.name.eq_ignore_ascii_case(name)) {
        return Err(format!("\"{name}\" is a built-in producer; choose another name"));
    }
    Ok(())
}

fn check_producer_pattern(pattern: &str, max_compiled_bytes: usize) -> Result<(), String> {
    // Refuse the flags u and i together, since folding the case of one Unicode class takes 30 ms.
    let groups = pattern.split("(?").skip(1);
    let flags: String = groups.flat_map(|group| group.chars().take_while(char::is_ascii_lowercase)).collect();
    if flags.contains('u') && flags.contains('i') {
        return Err("the flags u and i cannot be used together; leave out u".into());
    }
    let regex = Producer::compile(pattern, max_compiled_bytes).map_err(|error| {
        let message = error.to_string();
        let last_line = message.lines().last().unwrap_or_default();
        format!("expected a regular expression: {}", last_line.trim_start_matches("error: "))
    })?;
    // A misspelt `pid` would silently skip the test for a live creator.
    match regex.capture_names().flatten().find(|name| !["pid", "hexpid", "group"].contains(name)) {
        Some(unknown) => Err(format!("expected groups named pid, hexpid or group, not \"{unknown}\"")),
        None => Ok(()),
    }
}

fn check_rule(rule: &Rule, catalogue: &Catalogue) -> Result<(), (&'static str, String)> {
    if rule.action == Action::Protect {
        if rule.min_age.is_some() {
            let advice = "to keep objects for a time, use action = \"collect\" with this min_age";
            return Err(("min_age", format!("a protect rule keeps objects for ever; {advice}")));
        }
        protect::check_patterns(rule)?;
    }
    for name in &rule.producer.0 {
        let producer = catalogue.named(name).map_err(|message| ("producer", message))?;
        if rule.action == Action::Collect && producer.collected == Collected::Never {
            return Err(("producer", format!("\"{name}\" is never collected: {}", producer.caution)));
        }
    }
    Ok(())
}
