//! Formats sizes, counts, ratios and durations for people.

use std::time::Duration;

/// `512 B`, `4.0 KiB`, `147 MiB`.
pub fn bytes(bytes: u64) -> String {
    if bytes < 1024 {
        return format!("{bytes} B");
    }
    let mut value = bytes as f64 / 1024.0;
    let mut units = ["KiB", "MiB", "GiB", "TiB", "PiB", "EiB"].as_slice();
    while value >= 1023.5 {
        value /= 1024.0;
        units = &units[1..];
    }
    format!("{value:.*} {}", usize::from(value < 9.95), units[0])
}

/// `64,980`.
pub fn number(number: u64) -> String {
    match number {
        0..1000 => number.to_string(),
        _ => format!("{},{:03}", self::number(number / 1000), number % 1000),
    }
}

/// `1 process`, `2 processes`, `1,024 files`.
pub fn counted(count: u64, noun: &str) -> String {
    let ending = match count {
        1 => "",
        _ if noun.ends_with('s') => "es",
        _ => "s",
    };
    format!("{} {noun}{ending}", number(count))
}

/// Rounded down, so that `100%` means full.
pub fn percent(ratio: f64) -> String {
    format!("{}%", (ratio * 100.0 + 1e-9).floor())
}

/// The two largest units, rounded down: `45s`, `3m 20s`, `2d`.
pub fn duration(duration: Duration) -> String {
    let seconds = duration.as_secs();
    let (large, small) = match seconds {
        0..60 => return format!("{seconds}s"),
        60..3600 => ((seconds / 60, 'm'), (seconds % 60, 's')),
        3600..86_400 => ((seconds / 3600, 'h'), (seconds / 60 % 60, 'm')),
        _ => ((seconds / 86_400, 'd'), (seconds / 3600 % 24, 'h')),
    };
    match small.0 {
        0 => format!("{}{}", large.0, large.1),
        _ => format!("{}{} {}{}", large.0, large.1, small.0, small.1),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_are_formatted_correctly_at_unit_boundaries() {
        assert_eq!(
            [0, 1023, 1024, 10_239, 1_048_575, u64::MAX].map(bytes),
            ["0 B", "1023 B", "1.0 KiB", "10 KiB", "1.0 MiB", "16 EiB"]
        );
        assert_eq!([999, 1000, 1_048_576].map(number), ["999", "1,000", "1,048,576"]);
        assert_eq!([0.29, 0.999, 1.0].map(percent), ["29%", "99%", "100%"]);
        assert_eq!([59, 60, 3725, 90_000].map(|s| duration(Duration::from_secs(s))), ["59s", "1m", "1h 2m", "1d 1h"]);
        assert_eq!([1, 2].map(|n| counted(n, "process")), ["1 process", "2 processes"]);
    }
}
