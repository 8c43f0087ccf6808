//! The history of one usage: for each past time, the lowest usage since then.
//!
//! That minimum is what has stayed allocated. Whatever was freed again, such as a batch, a burst or a data set that
//! was removed, leaves no trace in it. Times are seconds of uptime.

/// A minimum is dropped if its neighbours are closer together than this fraction of its age. A day of steady growth
/// then needs about 60 minima.
const RESOLUTION: f64 = 0.25;
/// The longest time over which growth is measured, with a margin.
const MAX_AGE_SECONDS: f64 = 2.0 * 86_400.0;

/// A reading that was lower than every later reading.
#[derive(Clone, Copy, Debug)]
pub struct Minimum {
    pub at: f64,
    pub value: f64,
    /// The sum of all changes so far, up and down.
    pub movement: f64,
    /// The integral of the usage so far.
    area: f64,
    /// The highest reading since the previous minimum.
    pub peak: f32,
    /// The longest time since the previous minimum in which the minimum did not rise.
    pub pause: f32,
}

impl Minimum {
    /// The mean of all readings from this minimum to a later one.
    pub fn mean_to(&self, later: &Self) -> f64 {
        (later.area - self.area) / (later.at - self.at)
    }

    pub fn rate_to(&self, later: &Self) -> f64 {
        (later.value - self.value) / (later.at - self.at)
    }
}

/// Oldest and lowest first. The last one is the latest reading. A constant usage needs one entry.
pub struct Minima(Vec<Minimum>);

impl Minima {
    pub fn new(at: f64, value: f64) -> Self {
        Self(vec![Minimum { at, value, movement: 0.0, area: 0.0, peak: value as f32, pause: 0.0 }])
    }

    pub fn add(&mut self, at: f64, value: f64) {
        let last = self.latest();
        if at <= last.at && value >= last.value {
            return;
        }
        let (at, movement) = (at.max(last.at), last.movement + (value - last.value).abs());
        let area = last.area + f64::midpoint(last.value, value) * (at - last.at);
        let lower = self.0.partition_point(|minimum| minimum.value < value);
        let peak = self.0.drain(lower..).map(|minimum| minimum.peak).fold(value as f32, f32::max);
        let pause = self.0.last().map_or(0.0, |previous| (at - previous.at) as f32);
        self.0.push(Minimum { at, value, movement, area, peak, pause });
        for index in (1..self.0.len() - 1).rev() {
            let next_at = self.0[index + 1].at;
            let is_before_a_step = self.0[index].pause > 2.0 * self.0[index + 1].pause;
            if next_at - self.0[index - 1].at < RESOLUTION * (at - next_at) && !is_before_a_step {
                let dropped = self.0.remove(index);
                let next = &mut self.0[index];
                (next.peak, next.pause) = (next.peak.max(dropped.peak), next.pause.max(dropped.pause));
            }
        }
        if self.0.get(1).is_some_and(|second| at - second.at > MAX_AGE_SECONDS) {
            self.0.remove(0);
        }
    }

    pub fn latest(&self) -> Minimum {
        self.0[self.0.len() - 1]
    }

    /// The minima from `time` on. Never empty.
    pub fn since(&self, time: f64) -> &[Minimum] {
        &self.0[self.0.partition_point(|minimum| minimum.at < time).min(self.0.len() - 1)..]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_minimum_is_lower_than_every_later_reading_and_there_are_few() {
        let (mut random, mut minima) = (fastrand::Rng::with_seed(1), Minima::new(0.0, 0.0));
        let readings = Vec::from_iter((0..86_400).map(|second| f64::from(second) + f64::from(random.u8(..9))));
        readings.iter().zip(1..).for_each(|(&value, second)| minima.add(f64::from(second), value));
        let all = minima.since(0.0);
        assert!((30..80).contains(&all.len()), "{}", all.len());
        for pair in all[1..].windows(2) {
            assert!(readings[pair[0].at as usize..].iter().all(|&later| later > pair[0].value));
            let peak = readings[pair[0].at as usize..pair[1].at as usize].iter().copied().fold(0.0, f64::max);
            assert_eq!(f64::from(pair[1].peak), peak);
        }
    }
}
