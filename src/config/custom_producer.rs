//! A producer that the operator defines in a `[[producers]]` table.

use serde::{Deserialize, Serialize};

use super::values::{AnyOf, Permissions};
use crate::producers::{Collected, Custodians, Producer};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table, under [[producers]]")]
pub struct CustomProducer {
    pub name: String,
    pub pattern: String,
    #[serde(default)]
    pub folder: bool,
    pub mode: Option<Permissions>,
    #[serde(default)]
    pub collect: bool,
    #[serde(default, skip_serializing_if = "AnyOf::is_empty")]
    pub custodian_command: AnyOf<String>,
    #[serde(default, skip_serializing_if = "AnyOf::is_empty")]
    pub custodian_argument: AnyOf<String>,
    pub creator_library: Option<String>,
}

impl CustomProducer {
    pub fn to_producer(&self) -> Producer {
        let mut producer = Producer::new(&self.name, &self.pattern);
        let (commands, arguments) = (self.custodian_command.0.clone(), self.custodian_argument.0.clone());
        if !(commands.is_empty() && arguments.is_empty()) {
            producer.custodians = Custodians::Programs { commands, arguments };
        }
        producer.folder = self.folder;
        producer.mode = self.mode.map_or(if self.folder { 0o755 } else { 0o600 }, |mode| mode.0);
        producer.collected = if self.collect { Collected::ByDefault } else { Collected::OnRequest };
        producer.caution = "its entry in the config does not say collect = true";
        producer.creator_libraries.extend(self.creator_library.clone());
        producer
    }
}
