//! Stores a [`WallTime`] as RFC 3339 text, with `#[serde(with = "rfc3339")]`.

use std::time::SystemTime;

use serde::{Deserialize, Deserializer, Serializer, de::Error};

use super::WallTime;

pub fn serialize<S: Serializer>(time: &WallTime, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(&time.rfc3339())
}

pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<WallTime, D::Error> {
    let time = humantime::parse_rfc3339(&String::deserialize(deserializer)?).map_err(Error::custom)?;
    let since_epoch = time.duration_since(SystemTime::UNIX_EPOCH).map_err(Error::custom)?;
    Ok(WallTime::new(since_epoch.as_secs() as i64, since_epoch.subsec_nanos()))
}
