//! Parses sizes and durations, and suggests corrections for misspelt words.

use std::time::Duration;

/// A size as Docker, Kubernetes or a person writes it. `64M`, `8g`, `8gb`, `64Mi` and `1.5 GiB`
/// count in 1024s, as Docker and `mount` do; only the SI spellings such as `64MB` count in 1000s.
pub fn parse_bytes(text: &str) -> Result<u64, String> {
    let text = text.trim();
    if text.contains(',') {
        return Err(format!("the comma in \"{text}\" could mark decimals or thousands; write it as 1.5GiB or 1500MiB"));
    }
    let invalid = || format!("expected a size such as 64MiB, 1.5G or 4096, not \"{text}\"");
    // With more than 20 digits, `parse_size` can overflow by rounding up past `u64::MAX`.
    if text.bytes().filter(u8::is_ascii_digit).count() > 20 {
        return Err(invalid());
    }
    let si = text.ends_with('B') && !text.ends_with("iB");
    let units = if si { parse_size::Config::new() } else { parse_size::Config::new().with_binary() };
    units.parse_size(text).map_err(|_| invalid())
}

/// A duration such as `30s`, `10m`, `1.5h` or `1h 30m`.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    let text = text.trim();
    match text.parse::<f64>() {
        Ok(0.0) => return Ok(Duration::ZERO),
        Ok(1e-9..1e12) => {
            return Err(format!("{text} has no unit; write \"{text}s\" for seconds or \"{text}m\" for minutes"));
        }
        _ => {}
    }
    if text.split(|c: char| !c.is_alphabetic()).any(|unit| unit == "M") {
        return Err(format!("the M in \"{text}\" could be minutes or months; write m for minutes or d for days"));
    }
    match humantime::parse_duration(&text.to_lowercase()) {
        // A duration over a century is a typing error, and could overflow when added to a clock.
        Ok(duration) if duration.as_secs() < 100 * 366 * 86_400 => Ok(duration),
        _ => Err(format!("expected a duration such as 30s, 10m or 1h 30m, not \"{text}\"")),
    }
}

/// The choice that `word` is most likely a misspelling of.
pub fn closest<'a>(word: &str, choices: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let word = word.to_lowercase();
    let scored = choices.into_iter().map(|choice| (strsim::jaro_winkler(&word, choice), choice));
    scored.filter(|&(score, _)| score > 0.8).max_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, choice)| choice)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_parsed_as_docker_and_kubernetes_write_them() {
        for text in ["64M", "64m", "64mb", "64Mi", "64MiB", " 64 mib ", "0.0625g", "67108864"] {
            assert_eq!(parse_bytes(text), Ok(64 << 20), "{text}");
        }
        assert_eq!(parse_bytes("1.5 GiB"), Ok(3 << 29));
        assert_eq!(parse_bytes("64MB"), Ok(64_000_000));
        assert!(parse_bytes("1,5G").unwrap_err().contains("comma"));
        for text in ["", "-1", "lots", "99999999EiB", "18446744073709551615.5"] {
            assert!(parse_bytes(text).is_err(), "{text}");
        }
    }

    #[test]
    fn durations_are_parsed_unless_ambiguous() {
        for text in ["90m", "1h 30m", "1h30m", "1.5h", "90 Minutes", "1H 30m", "5400s"] {
            assert_eq!(parse_duration(text), Ok(Duration::from_secs(5400)), "{text}");
        }
        assert_eq!(parse_duration("0"), Ok(Duration::ZERO));
        assert!(parse_duration("10").unwrap_err().contains("no unit"));
        assert!(parse_duration("10M").unwrap_err().contains("minutes or months"));
        assert!(parse_duration("-5s").is_err());
    }
}
