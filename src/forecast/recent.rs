//! Keeps the last five minutes of a limit's usage, for the peak ratio and for an incident's history.

use std::collections::VecDeque;
use std::time::Duration;

use super::limit_status::History;
use crate::model::Usage;

/// Five minutes in 60 slots, so that a history fits on one line of a terminal.
const SLOT_SECONDS: u32 = 5;
const SLOTS: u32 = 60;
/// Two minutes: longer than any usual scrape interval, so that every scraper sees every spike.
const PEAK_SLOTS: u32 = 24;

#[derive(Clone, Copy)]
struct Slot {
    number: u32,
    ratio: f32,
    used: u64,
}

/// A slot that equals the previous slot is not stored, so constant usage needs only two entries.
#[derive(Default)]
pub struct Recent(VecDeque<Slot>);

impl Recent {
    pub fn add(&mut self, now: Duration, usage: Usage) {
        let slot = Slot { number: slot_at(now), ratio: usage.ratio() as f32, used: usage.used };
        let slots = &mut self.0;
        if let Some(last) = slots.back_mut().filter(|last| last.number >= slot.number) {
            (last.ratio, last.used) = (last.ratio.max(slot.ratio), last.used.max(slot.used));
            return;
        }
        if let Some([before, last]) = slots.len().checked_sub(2).map(|index| [slots[index], slots[index + 1]])
            && (before.used, before.ratio) == (last.used, last.ratio)
        {
            slots.pop_back();
        }
        while slots.get(1).is_some_and(|second| second.number + SLOTS <= slot.number + 1) {
            slots.pop_front();
        }
        slots.push_back(slot);
    }

    pub fn peak_ratio(&self, now: Duration) -> f64 {
        let first = slot_at(now).saturating_sub(PEAK_SLOTS);
        let mut peak = 0.0_f32;
        for slot in self.0.iter().rev() {
            peak = peak.max(slot.ratio);
            if slot.number <= first {
                break;
            }
        }
        peak.into()
    }

    /// The history ends at the last reading.
    pub fn history(&self) -> History {
        let mut used = Vec::new();
        let mut next = self.0.back().map_or(0, |last| last.number + 1);
        for slot in self.0.iter().rev() {
            let repeats = ((next - slot.number) as usize).min(SLOTS as usize - used.len());
            used.extend(std::iter::repeat_n(slot.used, repeats));
            next = slot.number;
        }
        used.reverse();
        History { interval_seconds: SLOT_SECONDS, used }
    }
}

fn slot_at(uptime: Duration) -> u32 {
    (uptime.as_secs() / u64::from(SLOT_SECONDS)) as u32
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn history_and_peak_match_a_plain_list() {
        let mut random = fastrand::Rng::with_seed(1);
        let (mut recent, mut all, mut used) = (Recent::default(), Vec::new(), 0);
        for second in 0..3000 {
            if random.u32(..40) == 0 {
                used = random.u64(..=128);
            }
            all.push(used);
            let now = Duration::from_secs(second);
            recent.add(now, Usage { used, limit: 128 });
            let slots: Vec<u64> = all.chunks(5).map(|slot| *slot.iter().max().unwrap()).collect();
            assert_eq!(recent.history().used, slots[slots.len().saturating_sub(60)..]);
            let peak = slots.iter().rev().take(25).max().unwrap();
            assert_eq!(recent.peak_ratio(now), *peak as f64 / 128.0);
            assert!(recent.0.len() <= 61);
        }
    }
}
