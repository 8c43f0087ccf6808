//! Finds out whether any text matches both a shell pattern and a regular expression.
//!
//! It runs the shell pattern through the expression's automaton, and tracks every state that can be reached.

use std::cell::LazyCell;

use regex_automata::hybrid::LazyStateID;
use regex_automata::hybrid::dfa::{Cache, DFA};
use regex_automata::util::{start, syntax};
use regex_automata::{Anchored, MatchKind};

use super::Glob;
use crate::model::HashSet;

/// Compiling an expression is charged as this many steps of the caller's budget.
const STEPS_TO_COMPILE: usize = 20_000;
/// The memory for one expression. It is small, since a config may have a thousand expressions.
const MAX_AUTOMATON_BYTES: usize = 64 << 10;

/// A regular expression that must match a whole text.
pub struct RegexMatcher {
    regex: String,
    /// Compiled on first use. `Some(None)` if that failed.
    automaton: Option<Option<Box<(DFA, Cache)>>>,
}

impl RegexMatcher {
    pub fn new(regex: &str) -> Self {
        Self { regex: format!("(?:{regex})$"), automaton: None }
    }

    /// Whether some text matches both patterns. Also true if that is unknown, as when `steps_left` reaches 0.
    pub fn overlaps(&mut self, glob: &Glob, steps_left: &mut usize) -> bool {
        self.search(glob.as_str(), steps_left).unwrap_or(true)
    }

    fn search(&mut self, glob: &str, steps_left: &mut usize) -> Option<bool> {
        let mut spend = |steps| {
            *steps_left = steps_left.saturating_sub(steps);
            (*steps_left > 0).then_some(())
        };
        spend(if self.automaton.is_none() { STEPS_TO_COMPILE } else { 1 })?;
        let (dfa, cache) = &mut **self.automaton.get_or_insert_with(|| compile(&self.regex)).as_mut()?;
        // One byte from each class of bytes that the expression treats alike.
        let any_byte =
            LazyCell::new(|| Vec::from_iter(dfa.byte_classes().representatives(..).filter_map(|unit| unit.as_u8())));
        let mut states =
            HashSet::from_iter([dfa.start_state(cache, &start::Config::new().anchored(Anchored::Yes)).ok()?]);
        let mut step = |from: &HashSet<LazyStateID>, bytes: &[u8]| {
            spend(from.len() * bytes.len() + 1)?;
            let pairs = from.iter().flat_map(|&state| bytes.iter().map(move |&byte| (state, byte)));
            let next = pairs.map(|(state, byte)| dfa.next_state(cache, state, byte).ok());
            next.filter(|state| state.is_none_or(|state| !state.is_dead())).collect::<Option<HashSet<_>>>()
        };
        let mut rest = glob.as_bytes();
        while let (Some(&byte), false) = (rest.first(), states.is_empty()) {
            // A class's first character may be its closing bracket.
            let length = if byte == b'[' { 3 + memchr::memchr(b']', rest.get(2..)?)? } else { 1 };
            match byte {
                b'*' => {
                    let mut new = states.clone();
                    while !new.is_empty() {
                        new = &step(&new, &any_byte)? - &states;
                        states.extend(&new);
                    }
                }
                b'?' => states = step(&states, &any_byte)?,
                b'[' => {
                    let class: Glob = str::from_utf8(&rest[..length]).ok()?.parse().ok()?;
                    let is_in_class =
                        |byte: &u8| !byte.is_ascii() || class.matches(char::from(*byte).encode_utf8(&mut [0; 4]));
                    states = step(&states, &Vec::from_iter((0..=255).filter(is_in_class)))?;
                }
                _ => states = step(&states, &[byte])?,
            }
            rest = &rest[length..];
        }
        Some(states.into_iter().any(|state| dfa.next_eoi_state(cache, state).is_ok_and(|end| end.is_match())))
    }
}

fn compile(regex: &str) -> Option<Box<(DFA, Cache)>> {
    // Clearing the cache would invalidate the tracked states, so a full cache is an error.
    let config =
        DFA::config().match_kind(MatchKind::All).cache_capacity(MAX_AUTOMATON_BYTES).minimum_cache_clear_count(Some(0));
    let dfa =
        DFA::builder().configure(config).syntax(syntax::Config::new().unicode(false).utf8(false)).build(regex).ok()?;
    let cache = dfa.create_cache();
    Some((dfa, cache).into())
}
