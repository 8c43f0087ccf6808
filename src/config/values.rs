//! The kinds of value in a config. Each accepts the ways people write it, and says what it expected.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use serde::de::{Deserializer, Error, SeqAccess, Visitor};
use serde::{Deserialize, Serialize, Serializer};

use crate::model::{Uid, WorkloadId};
use crate::text;

/// A string or a number, as text: quotes around a figure, or their lack, change nothing.
pub fn scalar<'de, D: Deserializer<'de>>(deserializer: D, expected: &'static str) -> Result<String, D::Error> {
    let mut values = deserializer.deserialize_any(Scalars { expected, list: false })?;
    Ok(values.pop().unwrap_or_default())
}

struct Scalars {
    expected: &'static str,
    list: bool,
}

impl<'de> Visitor<'de> for Scalars {
    type Value = Vec<String>;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.expected)
    }

    fn visit_str<E>(self, text: &str) -> Result<Self::Value, E> {
        Ok(vec![text.into()])
    }

    fn visit_i64<E>(self, number: i64) -> Result<Self::Value, E> {
        Ok(vec![number.to_string()])
    }

    fn visit_f64<E>(self, number: f64) -> Result<Self::Value, E> {
        Ok(vec![number.to_string()])
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Self::Value, A::Error> {
        #[derive(Deserialize)]
        struct Item(#[serde(deserialize_with = "item")] String);
        fn item<'de, D: Deserializer<'de>>(deserializer: D) -> Result<String, D::Error> {
            scalar(deserializer, "a string")
        }
        if !self.list {
            return Err(Error::invalid_type(serde::de::Unexpected::Seq, &self));
        }
        std::iter::from_fn(|| list.next_element().transpose()).map(|item| item.map(|Item(text)| text)).collect()
    }
}

/// Gives a type with `FromStr` and `Display` its place in a config.
macro_rules! as_text {
    ($type:ty, $expected:expr) => {
        impl<'de> serde::Deserialize<'de> for $type {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                $crate::config::values::scalar(deserializer, $expected)?.parse().map_err(serde::de::Error::custom)
            }
        }

        impl serde::Serialize for $type {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }
    };
}

/// An enum written as a word, in any letter case and with any separator.
macro_rules! keywords {
    ($type:ident { $($variant:ident = $word:literal),+ }) => {
        impl std::str::FromStr for $type {
            type Err = String;

            fn from_str(text: &str) -> Result<Self, String> {
                $crate::config::values::keyword(text, &[$(($word, Self::$variant)),+])
            }
        }

        impl $type {
            pub fn as_str(self) -> &'static str {
                match self { $(Self::$variant => $word),+ }
            }
        }

        impl std::fmt::Display for $type {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.write_str(self.as_str())
            }
        }

        $crate::config::values::as_text!($type, concat!("one of" $(, " \"", $word, "\"")+));
    };
}

pub(super) use {as_text, keywords};

pub fn keyword<T: Copy>(text: &str, choices: &[(&str, T)]) -> Result<T, String> {
    let letters = |word: &str| word.to_lowercase().replace(['-', '_', ' '], "");
    choices.iter().find(|(word, _)| letters(word) == letters(text)).map(|&(_, value)| value).ok_or_else(|| {
        let words: Vec<_> = choices.iter().map(|(word, _)| format!("\"{word}\"")).collect();
        format!("expected one of {}, not \"{text}\"", words.join(", "))
    })
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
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

as_text!(DurationValue, "a duration such as \"10m\"");

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Size(pub u64);

impl FromStr for Size {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        text::parse_bytes(text).map(Self)
    }
}

/// Exact, so that it reads back the same.
impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let power = if self.0 == 0 { 0 } else { (self.0.trailing_zeros() / 10).min(4) };
        write!(f, "{}{}", self.0 >> (10 * power), ["", "KiB", "MiB", "GiB", "TiB"][power as usize])
    }
}

as_text!(Size, "a size such as \"64MiB\"");

/// From 0 to 1, written so or as a percentage.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Ratio(pub f64);

impl<'de> Deserialize<'de> for Ratio {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        const EXPECTED: &str = "a ratio from 0 to 1, or a percentage such as \"80%\"";
        let text = scalar(deserializer, EXPECTED)?;
        let (number, whole) = text.trim().strip_suffix('%').map_or((&*text, 1.0), |number| (number, 100.0));
        let ratio =
            number.trim().parse::<f64>().ok().map(|number| number / whole).filter(|ratio| (0.0..=1.0).contains(ratio));
        ratio.map(Self).ok_or_else(|| Error::custom(format!("expected {EXPECTED}, not {text}")))
    }
}

/// `HOST:PORT`, or `:PORT` for every address.
#[derive(Clone, Debug, PartialEq, Eq)]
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
            let is_ipv6 = || host.strip_prefix('[')?.strip_suffix(']')?.parse::<std::net::Ipv6Addr>().ok();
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

as_text!(ListenAddress, "an address such as \"127.0.0.1:10746\"");

/// No name is longer, and matching slows with each star.
const MAX_GLOB_BYTES: usize = 512;
const MAX_STARS: usize = 8;

/// A shell pattern that must match the whole text.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Glob(glob::Pattern);

impl Glob {
    pub fn as_str(&self) -> &str {
        self.0.as_str()
    }

    /// A name such as LSF's `42[2]` also matches itself.
    pub fn matches(&self, text: &str) -> bool {
        self.0.as_str() == text || self.0.matches(text)
    }

    /// By its name, or by its pod, container or job alone.
    pub fn matches_workload(&self, id: &WorkloadId) -> bool {
        [&id.name, &id.pod, &id.container, &id.hpc_job].iter().any(|part| !part.is_empty() && self.matches(part))
    }

    pub fn matches_everything(&self) -> bool {
        self.0.as_str().chars().all(|c| c == '*')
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
        glob::Pattern::new(text).map(Self).map_err(|error| format!("\"{text}\" is no shell pattern: {}", error.msg))
    }
}

impl fmt::Display for Glob {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

as_text!(Glob, "a name or a pattern such as \"torch_*\"");

/// A user, by name or number.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct User {
    written: String,
    /// `None` for a name that this machine did not know when it was read.
    pub uid: Option<Uid>,
}

impl User {
    pub fn with_uid(uid: Uid) -> Self {
        Self { written: uid.to_string(), uid: Some(uid) }
    }

    /// `None` when neither side could be translated.
    pub fn is(&self, uid: Uid, name: Option<&str>) -> Option<bool> {
        self.uid.map(|own| own == uid).or_else(|| Some(name? == self.written))
    }
}

impl FromStr for User {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let by_name = || Some(nix::unistd::User::from_name(text).ok()??.uid.as_raw());
        match text.trim() {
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

as_text!(User, "a user's name or number");

/// A rule's condition: one value or a list, of which any may match. Left out, it allows everything.
#[derive(Clone, Debug, PartialEq, Eq)]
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

    /// For a test that may not know.
    pub fn may_allow(&self, matches: impl Fn(&T) -> Option<bool>) -> Option<bool> {
        let allowed = self.allows(|value| matches(value) == Some(true));
        (allowed || self.0.iter().all(|value| matches(value).is_some())).then_some(allowed)
    }
}

impl<'de, T: FromStr<Err: fmt::Display>> Deserialize<'de> for AnyOf<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let values = deserializer.deserialize_any(Scalars { expected: "a string or a list of strings", list: true })?;
        if values.is_empty() {
            return Err(Error::custom("an empty list could mean all or none; leave the key out to mean all"));
        }
        values.iter().map(|text| text.parse().map_err(Error::custom)).collect::<Result<_, _>>().map(Self)
    }
}

impl<T: Serialize> Serialize for AnyOf<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.0.serialize(serializer)
    }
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
    checked(deserializer, "at least 1s", |span: &DurationValue| span.0.as_secs() >= 1)
}

pub fn not_zero<'de, D: Deserializer<'de>>(deserializer: D) -> Result<DurationValue, D::Error> {
    checked(deserializer, "more than zero", |span: &DurationValue| !span.0.is_zero())
}

pub fn at_least_a_mebibyte<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Size, D::Error> {
    checked(deserializer, "at least 1MiB", |size: &Size| size.0 >= 1 << 20)
}

pub fn count<'de, D: Deserializer<'de>>(deserializer: D) -> Result<usize, D::Error> {
    const EXPECTED: &str = "a whole number from 0 to 4294967295";
    let text = scalar(deserializer, EXPECTED)?;
    text.trim()
        .parse::<u32>()
        .map(|count| count as usize)
        .map_err(|_| Error::custom(format!("expected {EXPECTED}, not {text}")))
}

pub fn cpu_percent<'de, D: Deserializer<'de>>(deserializer: D) -> Result<f64, D::Error> {
    const EXPECTED: &str = "a percentage of one core, from 0.1 to 100";
    let text = scalar(deserializer, EXPECTED)?;
    let percent = text.trim_end_matches('%').trim().parse().ok().filter(|percent| (0.1..=100.0).contains(percent));
    percent.ok_or_else(|| Error::custom(format!("expected {EXPECTED}, not {text}")))
}

pub fn absolute_paths<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<PathBuf>, D::Error> {
    let paths = deserializer.deserialize_any(Scalars { expected: "a list of absolute paths", list: true })?;
    match paths.iter().find(|path| !path.starts_with('/')) {
        Some(path) => Err(Error::custom(format!("expected an absolute path, not \"{path}\""))),
        None => Ok(paths.into_iter().map(PathBuf::from).collect()),
    }
}
