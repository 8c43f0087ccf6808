//! The types of value in a config. Each accepts the usual spellings, and its error says what was expected.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use serde::de::{Deserializer, Error};
use serde::{Deserialize, Serialize, Serializer};
use serde_with::SerializeDisplay;
use strum::VariantArray;
use toml::Value;

use crate::model::{Uid, WorkloadId};
use crate::text;

/// Reads any value as text, so that a number means the same with and without quotes.
fn as_text<'de, D: Deserializer<'de>>(deserializer: D) -> Result<String, D::Error> {
    Ok(match Value::deserialize(deserializer)? {
        Value::String(text) => text,
        // TOML's own format would turn `1e3` into `1000.0`, which is not a count.
        Value::Float(number) => number.to_string(),
        other => other.to_string(),
    })
}

/// Reads a list of strings and numbers. A single value counts as a list of one.
fn as_texts<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<String>, D::Error> {
    let items = match Value::deserialize(deserializer)? {
        Value::Array(items) => items,
        single => vec![single],
    };
    let to_text = |item| match item {
        Value::String(text) => Ok(text),
        Value::Integer(number) => Ok(number.to_string()),
        Value::Float(number) => Ok(number.to_string()),
        other => Err(Error::custom(format!("expected a string or a list of strings, not {other}"))),
    };
    items.into_iter().map(to_text).collect()
}

/// Like `serde_with::DeserializeFromStr`, but also accepts a number, as in `min_age = 0`.
macro_rules! deserialize_from_text {
    ($($type:ty),+) => {$(
        impl<'de> Deserialize<'de> for $type {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                as_text(deserializer)?.parse().map_err(Error::custom)
            }
        }
    )+};
}

deserialize_from_text!(DurationValue, Size, Ratio, Permissions);

#[derive(Clone, Copy, Debug, PartialEq, Eq, SerializeDisplay)]
pub struct DurationValue(pub Duration);

impl FromStr for DurationValue {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        text::parse_duration(text).map(Self)
    }
}

impl fmt::Display for DurationValue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        humantime::format_duration(self.0).fmt(f)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, SerializeDisplay)]
pub struct Size(pub u64);

impl FromStr for Size {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        text::parse_bytes(text).map(Self)
    }
}

/// Prints the exact size, so that the text parses to the same value.
impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let power = if self.0 == 0 { 0 } else { (self.0.trailing_zeros() / 10).min(4) };
        write!(f, "{}{}", self.0 >> (10 * power), ["", "KiB", "MiB", "GiB", "TiB"][power as usize])
    }
}

/// A number from 0 to 1, written as `0.8` or `"80%"`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Ratio(pub f64);

impl FromStr for Ratio {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (number, scale) = text.trim().strip_suffix('%').map_or((text, 1.0), |number| (number, 100.0));
        match number.trim().parse::<f64>().map(|number| number / scale) {
            Ok(ratio @ 0.0..=1.0) => Ok(Self(ratio)),
            _ => Err(format!("expected a ratio from 0 to 1, or a percentage such as \"80%\", not {text}")),
        }
    }
}

/// A file's permission bits, written in octal.
#[derive(Clone, Copy, Debug, PartialEq, Eq, SerializeDisplay)]
pub struct Permissions(pub u16);

impl FromStr for Permissions {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match u16::from_str_radix(text.trim().trim_start_matches("0o"), 8) {
            Ok(mode @ 0o600..=0o777) => Ok(Self(mode)),
            _ => Err(format!("expected permissions in quotes, from \"0600\" to \"0777\", not {text}")),
        }
    }
}

impl fmt::Display for Permissions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:04o}", self.0)
    }
}

/// `HOST:PORT`, or `:PORT` for every address.
#[derive(Clone, Debug, PartialEq, Eq, SerializeDisplay)]
pub struct ListenAddress {
    pub host: String,
    pub port: u16,
}

impl Default for ListenAddress {
    fn default() -> Self {
        Self { host: "127.0.0.1".into(), port: 10746 }
    }
}

impl FromStr for ListenAddress {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let parse = || {
            let (host, port) = text.trim().rsplit_once(':')?;
            let is_name = host.chars().all(|c| c.is_ascii_alphanumeric() || ".-_".contains(c));
            // A link-local address ends in its interface, as in `[fe80::1%eth0]`.
            let is_ipv6 =
                || host.strip_prefix('[')?.strip_suffix(']')?.split('%').next()?.parse::<std::net::Ipv6Addr>().ok();
            (is_name || is_ipv6().is_some()).then_some(Self { host: host.into(), port: port.parse().ok()? })
        };
        parse().ok_or_else(|| {
            format!("expected an address such as \"127.0.0.1:10746\", \"[::1]:10746\" or \":10746\", not \"{text}\"")
        })
    }
}

impl fmt::Display for ListenAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.host, self.port)
    }
}

pub fn listen_addresses<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<ListenAddress>, D::Error> {
    let written = as_texts(deserializer)?;
    if written.is_empty() {
        return Err(Error::custom("expected at least one address"));
    }
    written.iter().map(|address| address.parse().map_err(Error::custom)).collect()
}

/// Writes a list of one as that value alone.
pub fn one_or_list<S: Serializer>(values: &[impl Serialize], serializer: S) -> Result<S::Ok, S::Error> {
    match values {
        [one] => one.serialize(serializer),
        list => list.serialize(serializer),
    }
}

/// A longer pattern exceeds any real name, and each star slows matching.
const MAX_GLOB_BYTES: usize = 512;
const MAX_STARS: usize = 8;

/// A shell pattern that must match the whole text.
#[derive(Clone, Debug, PartialEq, Eq, SerializeDisplay)]
pub struct Glob {
    written: String,
    pattern: glob::Pattern,
}

impl Glob {
    pub fn as_str(&self) -> &str {
        &self.written
    }

    /// A pattern also matches its own text, for names such as LSF's `42[2]`.
    pub fn matches(&self, text: &str) -> bool {
        self.written == text || self.pattern.matches(text)
    }

    /// Matches the workload's name, or its pod, container or job number alone.
    pub fn matches_workload(&self, id: &WorkloadId) -> bool {
        [&id.name, &id.pod, &id.container, &id.hpc_job].iter().any(|part| !part.is_empty() && self.matches(part))
    }

    pub fn matches_everything(&self) -> bool {
        self.written.chars().all(|c| c == '*')
    }
}

impl FromStr for Glob {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.is_empty() {
            return Err("expected a name or a pattern such as \"torch_*\", not an empty string".into());
        }
        if text.len() > MAX_GLOB_BYTES || text.matches('*').count() > MAX_STARS {
            return Err(format!("expected a pattern of at most {MAX_GLOB_BYTES} bytes and {MAX_STARS} stars"));
        }
        glob::Pattern::new(&with_standard_negation(text))
            .map(|pattern| Self { written: text.into(), pattern })
            .map_err(|error| format!("\"{text}\" is not a valid shell pattern: {}", error.msg))
    }
}

/// Turns `[^a]` into `[!a]`. Shells accept both, but the glob crate reads the first as "`^` or `a`".
fn with_standard_negation(pattern: &str) -> String {
    let (mut result, mut chars) = (String::new(), pattern.chars().peekable());
    while let Some(character) = chars.next() {
        result.push(character);
        if character == '[' {
            result.extend(chars.next_if(|next| ['^', '!'].contains(next)).map(|_| '!'));
            // A class's first character may be its closing bracket.
            result.extend(chars.next());
            result.extend(std::iter::from_fn(|| chars.next_if(|&next| next != ']')));
        }
    }
    result
}

impl fmt::Display for Glob {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.written)
    }
}

/// A user, by name or number.
#[derive(Clone, Debug, PartialEq, Eq, SerializeDisplay)]
pub struct User {
    written: String,
    /// `None` if the name did not exist on this machine when the config was read.
    pub uid: Option<Uid>,
}

impl User {
    pub fn with_uid(uid: Uid) -> Self {
        Self { written: uid.to_string(), uid: Some(uid) }
    }

    /// Compares by uid, or else by name. `None` if this user's uid is unknown and `name` is `None`.
    pub fn is(&self, uid: Uid, name: Option<&str>) -> Option<bool> {
        self.uid.map(|known| known == uid).or_else(|| Some(name? == self.written))
    }
}

impl FromStr for User {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        let by_name = || Some(nix::unistd::User::from_name(text).ok()??.uid.as_raw());
        match text {
            "" => Err("expected a user's name or number, not an empty string".into()),
            text => Ok(Self { written: text.into(), uid: text.parse().ok().or_else(by_name) }),
        }
    }
}

impl fmt::Display for User {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.written)
    }
}

/// A condition of a rule: a list of values, of which any may match. An omitted condition allows everything.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct AnyOf<T>(pub Vec<T>);

impl<T> Default for AnyOf<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T> AnyOf<T> {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn allows(&self, matches: impl FnMut(&T) -> bool) -> bool {
        self.is_empty() || self.0.iter().any(matches)
    }

    /// Like [`Self::allows`], for a test whose result may be unknown (`None`).
    pub fn may_allow(&self, matches: impl Fn(&T) -> Option<bool>) -> Option<bool> {
        let allowed = self.allows(|value| matches(value) == Some(true));
        (allowed || self.0.iter().all(|value| matches(value).is_some())).then_some(allowed)
    }
}

impl<'de, T: FromStr<Err: fmt::Display>> Deserialize<'de> for AnyOf<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let values = as_texts(deserializer)?;
        if values.is_empty() {
            return Err(Error::custom("an empty list could mean all or none; leave the key out to mean all"));
        }
        values.iter().map(|text| text.parse().map_err(Error::custom)).collect::<Result<_, _>>().map(Self)
    }
}

/// Reads an enum's variant by name, ignoring letter case and separators.
pub fn keyword<'de, T: VariantArray + fmt::Display + Copy, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<T, D::Error> {
    let text = as_text(deserializer)?;
    let letters = |word: &str| word.to_lowercase().replace(['-', '_', ' '], "");
    T::VARIANTS.iter().copied().find(|variant| letters(&variant.to_string()) == letters(&text)).ok_or_else(|| {
        let names: Vec<_> = T::VARIANTS.iter().map(|variant| format!("\"{variant}\"")).collect();
        Error::custom(format!("expected one of {}, not \"{text}\"", names.join(", ")))
    })
}

fn checked<'de, T: Deserialize<'de> + fmt::Display, D: Deserializer<'de>>(
    deserializer: D,
    expected: &str,
    valid: impl Fn(&T) -> bool,
) -> Result<T, D::Error> {
    let value = T::deserialize(deserializer)?;
    if valid(&value) { Ok(value) } else { Err(Error::custom(format!("expected {expected}, not {value}"))) }
}

pub fn at_least_a_second<'de, D: Deserializer<'de>>(deserializer: D) -> Result<DurationValue, D::Error> {
    checked(deserializer, "at least 1s", |duration: &DurationValue| duration.0.as_secs() >= 1)
}

pub fn not_zero<'de, D: Deserializer<'de>>(deserializer: D) -> Result<DurationValue, D::Error> {
    checked(deserializer, "more than zero", |duration: &DurationValue| !duration.0.is_zero())
}

pub fn at_least_a_mebibyte<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Size, D::Error> {
    checked(deserializer, "at least 1MiB", |size: &Size| size.0 >= 1 << 20)
}

pub fn count<'de, D: Deserializer<'de>>(deserializer: D) -> Result<usize, D::Error> {
    let text = as_text(deserializer)?;
    match text.trim().parse::<u32>() {
        Ok(count) => Ok(count as usize),
        Err(_) => Err(Error::custom(format!("expected a whole number from 0 to {}, not {text}", u32::MAX))),
    }
}

pub fn cpu_percent<'de, D: Deserializer<'de>>(deserializer: D) -> Result<f64, D::Error> {
    let text = as_text(deserializer)?;
    match text.trim_end_matches('%').trim().parse::<f64>() {
        Ok(percent @ 0.1..=100.0) => Ok(percent),
        _ => Err(Error::custom(format!("expected a percentage of one core, from 0.1 to 100, not {text}"))),
    }
}

pub fn absolute_path_or_empty<'de, D: Deserializer<'de>>(deserializer: D) -> Result<PathBuf, D::Error> {
    match as_text(deserializer)? {
        path if path.is_empty() || path.starts_with('/') => Ok(path.into()),
        path => Err(Error::custom(format!("expected an absolute path, not \"{path}\""))),
    }
}

pub fn absolute_paths<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<PathBuf>, D::Error> {
    let paths = as_texts(deserializer)?;
    match paths.iter().find(|path| !path.starts_with('/')) {
        Some(path) => Err(Error::custom(format!("expected an absolute path, not \"{path}\""))),
        None => Ok(paths.into_iter().map(PathBuf::from).collect()),
    }
}
