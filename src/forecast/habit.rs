//! A sawtooth with teeth of minutes looks like a leak until the first tooth falls. This remembers
//! that tooth, so that the next ones are not forecast unless they climb higher.

/// Long enough for a job that validates a few times a day.
const REMEMBERED_SECONDS: f64 = 6.0 * 3600.0;
/// An epoch boundary is shorter.
const FALL_SECONDS: f64 = 10.0;

#[derive(Clone, Copy)]
struct Climb {
    rate: f64,
    base: f64,
    /// How far the floor got.
    floor: f64,
    /// How far the peaks got.
    top: f64,
    /// When it was last seen at more than half its height.
    up_at: f64,
}

impl Climb {
    fn has_about(&self, rate: f64) -> bool {
        (0.33..3.0).contains(&(rate / self.rate))
    }
}

#[derive(Default)]
pub struct SawtoothFilter {
    current: Option<Climb>,
    given_back: Option<Climb>,
}

impl SawtoothFilter {
    /// The floor is rising at `rate`, from `base` to `floor` so far, with peaks up to `top`.
    pub fn climbing(&mut self, now: f64, rate: f64, base: f64, floor: f64, top: f64) {
        let floor = floor.min(top);
        match &mut self.current {
            Some(climb) if climb.has_about(rate) => climb.floor = climb.floor.max(floor),
            // A slow leak beneath the teeth must not take the place of the tooth.
            Some(climb) if rate < climb.rate => {}
            _ => self.current = Some(Climb { rate, base, floor, top, up_at: now }),
        }
    }

    pub fn observe(&mut self, now: f64, value: f64, limit: f64) {
        self.given_back.take_if(|known| now - known.up_at > REMEMBERED_SECONDS);
        let Some(climb) = &mut self.current else { return };
        climb.top = climb.top.max(value);
        if value > f64::midpoint(climb.base, climb.floor) {
            climb.up_at = now;
        } else if now - climb.up_at >= FALL_SECONDS.min(0.2 * (climb.floor - climb.base) / climb.rate) {
            // What was given back only on hitting the limit is no harmless habit.
            let harmless = limit - climb.top > 0.05 * (climb.top - climb.base);
            let higher = self.given_back.filter(|known| known.has_about(climb.rate) && known.top > climb.top);
            self.given_back = harmless.then(|| Climb { up_at: now, ..higher.unwrap_or(*climb) });
            self.current = None;
        }
    }

    /// Whether growth at `rate` that has reached `value` was seen before, and given back. A slow
    /// leak `beneath` it has lifted the teeth since.
    pub fn explains(&self, now: f64, rate: f64, value: f64, beneath: f64) -> bool {
        self.given_back.filter(|known| known.has_about(rate)).is_some_and(|known| {
            let lifted = if known.has_about(beneath) { 0.0 } else { beneath * (now - known.up_at) };
            value <= known.top + lifted + 0.25 * (known.top - known.base)
        })
    }
}
