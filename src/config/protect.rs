//! Finds protect rules that can never match. Whoever wrote one believes that their data is safe.

use regex_automata::hybrid::LazyStateID;
use regex_automata::hybrid::dfa::{Cache, DFA};
use regex_automata::util::{start, syntax};
use regex_automata::{Anchored, MatchKind};

use super::values::AnyOf;
use super::{Action, Config, Glob, Rule};
use crate::analysis::producers::{Catalogue, Collected};
use crate::model::HashSet;

/// Past this many steps in all, patterns are taken to match, so that a huge config loads quickly.
const MAX_STEPS: usize = 2_000_000;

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
        let (mut warnings, mut steps_left) = (Vec::new(), MAX_STEPS);
        for (index, rule) in rules.iter().enumerate().filter(|(_, rule)| rule.action == Action::Protect) {
            let mut warn = |why: String| warnings.push(format!("rule {} protects nothing{why}", index + 1));
            let takes_all = |earlier: &Rule| {
                earlier.action == Action::Collect && includes(earlier, rule, &catalogue, &mut steps_left)
            };
            if let Some(earlier) = rules[..index].iter().position(takes_all) {
                warn(format!(
                    ": rule {} comes first and collects the same objects. Put the protect rule above it",
                    earlier + 1
                ));
            }
            for name in rule.name.0.iter().filter(|name| !may_match_collected(name, rule, &catalogue, &mut steps_left))
            {
                warn(format!(
                    " by the name \"{name}\": nothing that is ever collected has such a name. It is a shell pattern for the whole name"
                ));
            }
            let is_watched = |id: &Glob| self.scan.extra_mounts.iter().any(|path| id.matches(&path.to_string_lossy()));
            let is_hosts = |id: &&Glob| id.as_str().starts_with('/') && !id.as_str().contains([':', '@']);
            for id in rule.mount.0.iter().filter(is_hosts).filter(|id| !id.matches("/dev/shm") && !is_watched(id)) {
                warn(format!(" in the mount \"{id}\": that is neither /dev/shm nor in scan.extra_mounts"));
            }
            for workload in
                rule.workload.0.iter().filter(|name| name.as_str().ends_with(".*") && !name.as_str().starts_with('*'))
            {
                let start = workload.as_str().trim_end_matches(".*");
                if !start.ends_with(|c: char| c.is_alphanumeric()) {
                    warn(format!(
                        " of the workload \"{workload}\", unless its name has that dot. Did you mean \"{start}*\"?"
                    ));
                }
            }
        }
        warnings
    }
}

/// Whether `earlier` matches every collected object that `later` does.
fn includes(earlier: &Rule, later: &Rule, catalogue: &Catalogue, steps_left: &mut usize) -> bool {
    fn covers<T>(wide: &AnyOf<T>, narrow: &AnyOf<T>, includes: impl Fn(&T, &T) -> bool) -> bool {
        wide.is_empty()
            || (!narrow.is_empty() && narrow.0.iter().all(|one| wide.0.iter().any(|wide| includes(wide, one))))
    }
    let globs = |wide: &AnyOf<Glob>, narrow| {
        wide.0.iter().any(Glob::matches_everything) || covers(wide, narrow, |wide, one| wide.matches(one.as_str()))
    };
    // The later rule's names may leave only producers that the earlier one names.
    let mut others = catalogue.iter().filter(|producer| {
        let is_named = |rule: &Rule| rule.producer.allows(|name| name.eq_ignore_ascii_case(&producer.name));
        producer.collected == Collected::ByDefault && is_named(later) && !is_named(earlier)
    });
    let is_opted_in = !earlier.producer.is_empty()
        || later
            .producer
            .0
            .iter()
            .all(|name| catalogue.named(name).is_ok_and(|one| one.collected == Collected::ByDefault));
    globs(&earlier.name, &later.name)
        && globs(&earlier.mount, &later.mount)
        && globs(&earlier.workload, &later.workload)
        && covers(&earlier.user, &later.user, |wide, one| wide == one || (wide.uid.is_some() && wide.uid == one.uid))
        && earlier.pressure.map_or(0.0, |from| from.0) <= later.pressure.map_or(0.0, |from| from.0)
        && is_opted_in
        && (later.producer.is_empty() || covers(&earlier.producer, &later.producer, |a, b| a.eq_ignore_ascii_case(b)))
        && !others.any(|producer| later.name.allows(|name| overlap(name, &producer.pattern, steps_left)))
}

fn may_match_collected(name: &Glob, rule: &Rule, catalogue: &Catalogue, steps_left: &mut usize) -> bool {
    let named = catalogue.iter().filter(|one| rule.producer.allows(|name| name.eq_ignore_ascii_case(&one.name)));
    let mut collected = named.filter(|producer| producer.collected != Collected::Never);
    // System V segments are named after their keys.
    collected
        .any(|one| overlap(name, if one.pattern.is_empty() { "SYSV[0-9a-f]{8}" } else { &one.pattern }, steps_left))
}

/// Whether some name matches both. Errs toward yes.
fn overlap(glob: &Glob, regex: &str, steps_left: &mut usize) -> bool {
    const STEPS_TO_COMPILE: usize = 2000;
    let mut search = || {
        *steps_left = steps_left.checked_sub(STEPS_TO_COMPILE)?;
        let mut builder = DFA::builder();
        builder.configure(DFA::config().match_kind(MatchKind::All).minimum_cache_clear_count(Some(0)));
        let dfa =
            builder.syntax(syntax::Config::new().unicode(false).utf8(false)).build(&format!("(?:{regex})$")).ok()?;
        let mut cache = dfa.create_cache();
        let mut states =
            HashSet::from_iter([dfa.start_state(&mut cache, &start::Config::new().anchored(Anchored::Yes)).ok()?]);
        let mut step = |from: &HashSet<LazyStateID>, bytes: std::ops::RangeInclusive<u8>, cache: &mut Cache| {
            *steps_left = steps_left.checked_sub(from.len() * bytes.len())?;
            let pairs = from.iter().flat_map(|&state| bytes.clone().map(move |byte| (state, byte)));
            let next = pairs.map(|(state, byte)| dfa.next_state(cache, state, byte).ok());
            next.filter(|state| state.is_none_or(|state| !state.is_dead())).collect::<Option<HashSet<_>>>()
        };
        let mut pattern = glob.as_str().bytes();
        while let Some(byte) = pattern.next() {
            match byte {
                b'*' => {
                    let mut new = states.clone();
                    while !new.is_empty() {
                        new = &step(&new, 0..=255, &mut cache)? - &states;
                        states.extend(&new);
                    }
                }
                // A class is taken for any one character.
                b'?' | b'[' => {
                    pattern.by_ref().take(if byte == b'[' { usize::MAX } else { 0 }).skip(1).find(|&byte| byte == b']');
                    states = step(&states, 0..=255, &mut cache)?;
                }
                _ => states = step(&states, byte..=byte, &mut cache)?,
            }
        }
        Some(states.into_iter().any(|state| dfa.next_eoi_state(&mut cache, state).is_ok_and(|end| end.is_match())))
    };
    search().unwrap_or(true)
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
