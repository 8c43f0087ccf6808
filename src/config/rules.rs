//! One `[[gc.rules]]` table. `analysis::policy` applies the rules.

use serde::{Deserialize, Serialize};
use serde_with::SerializeDisplay;
use strum::{Display, VariantArray};

use super::values::{self, AnyOf, DurationValue, Glob, Ratio, User};
use crate::model::Uid;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, VariantArray, SerializeDisplay)]
#[strum(serialize_all = "kebab-case")]
pub enum Action {
    Collect,
    Protect,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table, under [[gc.rules]]")]
pub struct Rule {
    #[serde(deserialize_with = "values::keyword")]
    pub action: Action,
    #[serde(default, skip_serializing_if = "AnyOf::is_empty")]
    pub producer: AnyOf<String>,
    #[serde(default, skip_serializing_if = "AnyOf::is_empty")]
    pub name: AnyOf<Glob>,
    #[serde(default, skip_serializing_if = "AnyOf::is_empty")]
    pub user: AnyOf<User>,
    #[serde(default, skip_serializing_if = "AnyOf::is_empty")]
    pub mount: AnyOf<Glob>,
    #[serde(default, skip_serializing_if = "AnyOf::is_empty")]
    pub workload: AnyOf<Glob>,
    pub pressure: Option<Ratio>,
    pub min_age: Option<DurationValue>,
}

impl Rule {
    /// Hides what the rule says about other users. A rule that cannot apply to `uid` becomes one that matches
    /// nobody. It is not dropped, because messages refer to rules by position.
    pub fn redact_for(&mut self, uid: Uid) {
        let applies_to_all_users = self.user.is_empty();
        self.user.0.retain(|user| user.uid.is_none_or(|listed| listed == uid));
        if self.user.is_empty() && !applies_to_all_users {
            let (producer, name, mount, workload, pressure, min_age) = Default::default();
            let user = AnyOf(vec![User::with_uid(Uid::MAX)]);
            *self = Self { action: self.action, user, producer, name, mount, workload, pressure, min_age };
        }
    }

    pub(super) fn matches_everything(&self) -> bool {
        let patterns = [&self.name, &self.mount, &self.workload];
        self.producer.is_empty()
            && self.user.is_empty()
            && self.pressure.is_none_or(|pressure| pressure.0 == 0.0)
            && patterns.iter().all(|patterns| patterns.allows(Glob::matches_everything))
    }
}
