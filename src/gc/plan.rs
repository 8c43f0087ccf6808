//! Which orphans one pass removes, and in what order.

use super::Outcome;
use crate::analysis::verdicts::Candidate;
use crate::config::Gc;
use crate::model::HashMap;

/// Reorders the items so that each user in each mount has a turn before any has a second. One
/// user's flood then delays nobody else's orphans.
pub fn in_turns<'c, T: Copy>(mut items: Vec<T>, candidate: impl Fn(T) -> &'c Candidate) -> Vec<T> {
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

/// An outcome for each orphan, unless `wanted` leaves it out. The orphans come oldest first.
pub fn plan(orphans: &[Candidate], settings: &Gc, wanted: impl Fn(&Candidate) -> bool) -> Vec<Option<Outcome>> {
    // A group goes whole or not at all.
    let (mut units, mut by_group) = (Vec::<Vec<usize>>::new(), HashMap::default());
    for (index, orphan) in orphans.iter().enumerate() {
        match orphan.object.group_key().map_or(units.len(), |key| *by_group.entry(key).or_insert(units.len())) {
            unit if unit < units.len() => units[unit].push(index),
            _ => units.push(vec![index]),
        }
    }
    let wanted_units = units.iter().filter(|unit| unit.iter().all(|&index| wanted(&orphans[index])));
    let unless_zero = |limit: u64| if limit == 0 { u64::MAX } else { limit };
    let mut objects_left = unless_zero(settings.max_objects_per_pass as u64);
    let mut bytes_left = unless_zero(settings.max_bytes_per_pass.0);
    let mut outcomes = vec![None; orphans.len()];
    for (position, unit) in in_turns(wanted_units.collect(), |unit| &orphans[unit[0]]).into_iter().enumerate() {
        let bytes = unit.iter().map(|&index| orphans[index].object.facts.allocated_bytes).sum();
        let left = objects_left.checked_sub(unit.len() as u64).zip(bytes_left.checked_sub(bytes));
        // One that is larger than a limit goes alone, once it is the oldest.
        let left = left.or((position == 0).then_some((0, 0)));
        (objects_left, bytes_left) = left.unwrap_or((objects_left, bytes_left));
        let outcome = if left.is_some() { Outcome::WouldRemove } else { Outcome::Deferred };
        unit.iter().for_each(|&index| outcomes[index] = Some(outcome.clone()));
    }
    outcomes
}
