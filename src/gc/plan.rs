//! Decides which orphans one pass removes, and in what order.

use super::outcome::Outcome;
use crate::analysis::verdicts::Candidate;
use crate::config::Gc;
use crate::model::HashMap;

/// Reorders the items so that each user in each mount has one turn before any has a second. One user's many orphans
/// then do not delay another user's.
pub fn round_robin<'c, T: Copy>(mut items: Vec<T>, candidate: impl Fn(T) -> &'c Candidate) -> Vec<T> {
    let mut turns: HashMap<_, u32> = HashMap::default();
    let mut with_turns: Vec<_> = items
        .drain(..)
        .map(|item| {
            let object = &candidate(item).object;
            (*turns.entry((object.facts.uid, object.id.device)).and_modify(|turn| *turn += 1).or_default(), item)
        })
        .collect();
    with_turns.sort_by_key(|&(turn, _)| turn);
    items.extend(with_turns.into_iter().map(|(_, item)| item));
    items
}

/// Returns an outcome for each orphan, or `None` if `wanted` excludes it. `orphans` must be sorted oldest first.
pub fn plan(orphans: &[Candidate], settings: &Gc, wanted: impl Fn(&Candidate) -> bool) -> Vec<Option<Outcome>> {
    // A unit is a single object or a whole group. It is removed completely or not at all.
    let (mut units, mut by_group) = (Vec::<Vec<usize>>::new(), HashMap::default());
    for (index, orphan) in orphans.iter().enumerate() {
        match orphan.object.group_key().map_or(units.len(), |key| *by_group.entry(key).or_insert(units.len())) {
            unit if unit < units.len() => units[unit].push(index),
            _ => units.push(vec![index]),
        }
    }
    let wanted_units = units.iter().filter(|unit| unit.iter().all(|&index| wanted(&orphans[index])));
    let unlimited_if_zero = |limit: u64| if limit == 0 { u64::MAX } else { limit };
    let mut objects_left = unlimited_if_zero(settings.max_objects_per_pass as u64);
    let mut bytes_left = unlimited_if_zero(settings.max_bytes_per_pass.0);
    let mut outcomes = vec![None; orphans.len()];
    for (position, unit) in round_robin(wanted_units.collect(), |unit| &orphans[unit[0]]).into_iter().enumerate() {
        let bytes = unit.iter().map(|&index| orphans[index].object.facts.allocated_bytes).sum();
        let left = objects_left.checked_sub(unit.len() as u64).zip(bytes_left.checked_sub(bytes));
        // A unit that exceeds a limit by itself is removed in a pass of its own, once it is the oldest.
        let left = left.or((position == 0).then_some((0, 0)));
        (objects_left, bytes_left) = left.unwrap_or((objects_left, bytes_left));
        let outcome = if left.is_some() { Outcome::WouldRemove } else { Outcome::Deferred };
        unit.iter().for_each(|&index| outcomes[index] = Some(outcome.clone()));
    }
    outcomes
}
