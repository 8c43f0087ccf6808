//! Deserializes the web config's YAML mappings.

use std::collections::BTreeMap;
use std::fmt;
use std::marker::PhantomData;

use serde::de::value::MapAccessDeserializer;
use serde::de::{Deserialize, DeserializeSeed, Deserializer, IntoDeserializer, MapAccess, Visitor};

/// A struct, whose keys may be in any letter case.
#[derive(Default)]
pub struct Section<T>(pub T);

/// A map whose keys the operator chooses, such as user names. Their letter case is kept. A missing value is empty.
#[derive(Default)]
pub struct Names(pub BTreeMap<String, String>);

impl<'de, T: Deserialize<'de>> Deserialize<'de> for Section<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(MappingVisitor { lower_case: true, result: PhantomData }).map(Self)
    }
}

impl<'de> Deserialize<'de> for Names {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let entries: BTreeMap<String, Option<String>> =
            deserializer.deserialize_map(MappingVisitor { lower_case: false, result: PhantomData })?;
        Ok(Self(entries.into_iter().map(|(name, value)| (name, value.unwrap_or_default())).collect()))
    }
}

struct MappingVisitor<T> {
    lower_case: bool,
    result: PhantomData<T>,
}

impl<'de, T: Deserialize<'de>> Visitor<'de> for MappingVisitor<T> {
    type Value = T;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a mapping")
    }

    fn visit_map<A: MapAccess<'de>>(self, written: A) -> Result<T, A::Error> {
        T::deserialize(MapAccessDeserializer::new(Entries { written, lower_case: self.lower_case }))
    }
}

struct Entries<A> {
    written: A,
    lower_case: bool,
}

impl<'de, A: MapAccess<'de>> MapAccess<'de> for Entries<A> {
    type Error = A::Error;

    fn next_key_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>, A::Error> {
        self.written.next_key_seed(Key { seed, lower_case: self.lower_case })
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value, A::Error> {
        self.written.next_value_seed(seed)
    }
}

struct Key<S> {
    seed: S,
    lower_case: bool,
}

impl<'de, S: DeserializeSeed<'de>> DeserializeSeed<'de> for Key<S> {
    type Value = S::Value;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<S::Value, D::Error> {
        let key = String::deserialize(deserializer)?;
        self.seed.deserialize(if self.lower_case { key.to_ascii_lowercase() } else { key }.into_deserializer())
    }
}
