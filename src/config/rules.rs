//! The operator's rules and producers, and what is wrong or doubtful in them.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::values::{AnyOf, as_text, keywords};
use super::{Config, DurationValue, GcMode, Glob, Ratio, User, protect};
use crate::model::Uid;
use crate::producers::{Catalogue, Collected, Custodians, MAX_REGEX_BYTES, Producer};

const MAX_ENTRIES: usize = 1000;
/// Every object is matched against every pattern of the rules.
const MAX_GLOBS: usize = 1000;
/// Of all producers' patterns together: as written, and compiled.
const MAX_PATTERN_BYTES: usize = 64 << 10;
const MAX_COMPILED_BYTES: usize = 16 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    Collect,
    Protect,
}

keywords!(Action { Collect = "collect", Protect = "protect" });

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table, under [[gc.rules]]")]
pub struct Rule {
    pub action: Action,
    #[serde(default, skip_serializing_if = "AnyOf::is_empty")]
    pub producer: AnyOf<String>,
    #[serde(default, skip_serializing_if = "AnyOf::is_empty")]
    pub name: AnyOf<Glob>,
    #[serde(default, skip_serializing_if = "AnyOf::is_empty")]
    pub user: AnyOf<User>,
    #[serde(default, skip_serializing_if = "AnyOf::is_empty")]
    pub mount: AnyOf<Glob>,
    #[serde(default, skip_serializing_if = "AnyOf::is_empty")]
    pub workload: AnyOf<Glob>,
    pub pressure: Option<Ratio>,
    pub min_age: Option<DurationValue>,
}

impl Rule {
    /// Leaves only what concerns this user's objects. It keeps its place, since reasons go by that.
    pub fn narrow_to(&mut self, uid: Uid) {
        if !self.user.is_empty() && !self.user.0.iter().any(|user| user.uid.is_none_or(|own| own == uid)) {
            let (producer, name, mount, workload, pressure, min_age) = Default::default();
            *self = Self {
                action: self.action,
                user: AnyOf(vec![User::with_uid(Uid::MAX)]),
                producer,
                name,
                mount,
                workload,
                pressure,
                min_age,
            };
        } else {
            self.user.0.retain(|user| user.uid.is_none_or(|own| own == uid));
        }
    }

    fn matches_everything(&self) -> bool {
        let patterns = [&self.name, &self.mount, &self.workload];
        self.producer.is_empty()
            && self.user.is_empty()
            && self.pressure.is_none_or(|pressure| pressure.0 == 0.0)
            && patterns.iter().all(|patterns| patterns.allows(Glob::matches_everything))
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table, under [[producers]]")]
pub struct AddedProducer {
    pub name: String,
    pub pattern: String,
    #[serde(default)]
    pub folder: bool,
    pub mode: Option<Mode>,
    #[serde(default)]
    pub collect: bool,
    #[serde(default, skip_serializing_if = "AnyOf::is_empty")]
    pub custodian_command: AnyOf<String>,
    #[serde(default, skip_serializing_if = "AnyOf::is_empty")]
    pub custodian_argument: AnyOf<String>,
    pub creator_library: Option<String>,
}

impl AddedProducer {
    pub fn to_producer(&self) -> Producer {
        let mut producer = Producer::new(&self.name, &self.pattern);
        let (commands, arguments) = (self.custodian_command.0.clone(), self.custodian_argument.0.clone());
        if !(commands.is_empty() && arguments.is_empty()) {
            producer.custodians = Custodians::Programs { commands, arguments };
        }
        producer.folder = self.folder;
        producer.mode = self.mode.map_or(if self.folder { 0o755 } else { 0o600 }, |mode| mode.0);
        producer.collected = if self.collect { Collected::ByDefault } else { Collected::OnRequest };
        producer.caution = "its entry in the config does not say collect = true";
        producer.creator_libraries.extend(self.creator_library.clone());
        producer
    }

    /// The key that is wrong, and how.
    fn fault(&self, built_in: &Catalogue, max_compiled_bytes: usize) -> Option<(&'static str, String)> {
        let plain = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
        if self.name.is_empty() || self.name.len() > 40 || !self.name.chars().all(plain) {
            return Some(("name", "expected up to 40 letters, digits, dots and dashes".into()));
        }
        if built_in.iter().any(|producer| producer.name.eq_ignore_ascii_case(&self.name)) {
            return Some(("name", format!("\"{}\" is a built-in producer; choose another name", self.name)));
        }
        // Folding the case of one Unicode class takes 30 ms.
        let flags: String = self
            .pattern
            .split("(?")
            .skip(1)
            .flat_map(|group| group.chars().take_while(char::is_ascii_lowercase))
            .collect();
        if flags.contains('u') && flags.contains('i') {
            return Some(("pattern", "the flags u and i cannot be used together; leave out u".into()));
        }
        let regex = match Producer::compile(&self.pattern, max_compiled_bytes) {
            Ok(regex) => regex,
            Err(error) => {
                let last_line =
                    error.to_string().lines().last().unwrap_or_default().trim_start_matches("error: ").to_owned();
                return Some(("pattern", format!("expected a regular expression: {last_line}")));
            }
        };
        // A misspelt `pid` would silently drop the test for a live creator.
        let stray = regex.capture_names().flatten().find(|name| !["pid", "hexpid", "group"].contains(name))?;
        Some(("pattern", format!("expected groups named pid, hexpid or group, not \"{stray}\"")))
    }
}

/// Permission bits, written in octal.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mode(u16);

impl FromStr for Mode {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mode = u16::from_str_radix(text.trim().trim_start_matches("0o"), 8)
            .ok()
            .filter(|mode| (0o600..=0o777).contains(mode));
        mode.map(Self).ok_or_else(|| format!("expected permissions in quotes, from \"0600\" to \"0777\", not {text}"))
    }
}

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:04o}", self.0)
    }
}

as_text!(Mode, "permissions such as \"0600\"");

impl Config {
    /// What no single value shows to be wrong: a key such as `gc.rules[0].producer`, and how.
    pub(super) fn fault(&self) -> Option<(String, String)> {
        for (key, count) in [("producers", self.producers.len()), ("gc.rules", self.gc.rules.len())] {
            if count > MAX_ENTRIES {
                return Some((key.into(), format!("expected at most {MAX_ENTRIES} entries")));
            }
        }
        if self.producers.iter().map(|producer| producer.pattern.len()).sum::<usize>() > MAX_PATTERN_BYTES {
            return Some(("producers".into(), "expected at most 64 KiB of patterns in all".into()));
        }
        if self
            .gc
            .rules
            .iter()
            .map(|rule| rule.name.0.len() + rule.mount.0.len() + rule.workload.0.len())
            .sum::<usize>()
            > MAX_GLOBS
        {
            return Some((
                "gc.rules".into(),
                format!("expected at most {MAX_GLOBS} names, mounts and workloads in all"),
            ));
        }
        let built_in = Catalogue::new([]);
        for (index, producer) in self.producers.iter().enumerate() {
            if let Some((key, message)) =
                producer.fault(&built_in, MAX_REGEX_BYTES.min(MAX_COMPILED_BYTES / self.producers.len()))
            {
                return Some((format!("producers[{index}].{key}"), message));
            }
        }
        let catalogue = self.catalogue();
        self.gc.rules.iter().enumerate().find_map(|(index, rule)| {
            let (key, message) = rule_fault(rule, &catalogue)?;
            Some((format!("gc.rules[{index}].{key}"), message))
        })
    }

    /// What is valid but probably not meant.
    pub fn warnings(&self) -> Vec<String> {
        let mut warnings = Vec::new();
        for (rule, number) in self.gc.rules.iter().zip(1..) {
            if rule.matches_everything() {
                let effect = match rule.action {
                    Action::Collect => "it overrides every later rule, those that protect too",
                    Action::Protect => "nothing is collected unless an earlier rule does it",
                };
                warnings.push(format!("rule {number} matches everything, so {effect}"));
            }
            for user in rule.user.0.iter().filter(|user| user.uid.is_none()) {
                warnings.push(format!("rule {number} names the user \"{user}\", whom this machine does not know"));
            }
        }
        warnings.extend(self.protect_warnings());
        for added in &self.producers {
            let producer = added.to_producer();
            if ["torch_model.pt", "imagenet", "x"].iter().any(|name| producer.makes(name.as_bytes())) {
                warnings.push(format!(
                    "the pattern of producer \"{}\" matches everything or nearly, so it claims users' data",
                    added.name
                ));
            }
        }
        if self.gc.assume_full_view && self.gc.mode == GcMode::Enforce {
            warnings.push(
                "assume_full_view is on: a job that shmwarden cannot see may lose objects that it does not hold".into(),
            );
        }
        warnings
    }
}

fn rule_fault(rule: &Rule, catalogue: &Catalogue) -> Option<(&'static str, String)> {
    if rule.action == Action::Protect && rule.min_age.is_some() {
        return Some((
            "min_age",
            "a protect rule keeps for ever; to keep for a time, use action = \"collect\" with this min_age".into(),
        ));
    }
    if let Some(fault) = (rule.action == Action::Protect).then(|| protect::fault(rule)).flatten() {
        return Some(fault);
    }
    let message = rule.producer.0.iter().find_map(|name| match catalogue.named(name) {
        Err(message) => Some(message),
        Ok(producer) if rule.action == Action::Collect && producer.collected == Collected::Never => {
            Some(format!("\"{name}\" is never collected: {}", producer.caution))
        }
        Ok(_) => None,
    });
    Some(("producer", message?))
}
