//! Checks for segments that no process holds and no rule collects, and writes the rules that would collect them.

use std::collections::{BTreeMap, BTreeSet};

use super::{HealthCheck, warning};
use crate::analysis::Uncollected;
use crate::diagnosis::{Certainty, Finding, Fix, Language};
use crate::model::{Cause, Device, Uid};
use crate::producers::{Catalogue, Collected};
use crate::text;

/// Files that no rule can collect are often kept on purpose. One user's are reported from this share of their mount.
const MIN_SHARE_OF_MOUNT: f64 = 0.05;
/// Keeps the finding on one screen. `status --all` has every group.
const MAX_GROUPS: usize = 8;

impl HealthCheck<'_> {
    pub(super) fn uncollected(&self) -> Option<Finding> {
        let groups = self.reported_groups(None);
        let largest = groups.first()?;
        let bytes = text::bytes(groups.iter().map(|group| group.unneeded.bytes).sum());
        let summary = format!("No process holds {bytes} of shared memory, and no rule collects it.");
        let mut evidence = Vec::from_iter(groups.iter().take(MAX_GROUPS).map(|group| self.describe(group)));
        if groups.len() > MAX_GROUPS {
            evidence.push("`shmwarden status --all` lists the smaller groups.".into());
        }
        let mut fixes = Vec::from_iter(self.collect_rules(None));
        let ask = "List the segments, and ask their owners to remove those that they no longer need";
        fixes.push(Fix::new("ask_owners", ask).shell("shmwarden ls --verdict unmanaged"));
        let certainty =
            if self.is_shared_with_outside(largest.device) { Certainty::Possible } else { Certainty::Confirmed };
        Some(Finding { certainty, ..warning(Cause::Uncollected, summary, evidence, fixes) })
    }

    /// One rule for each producer that a rule can collect, limited to the users who left its objects. A user's own
    /// files never get a rule, since their names say nothing about whether they are still needed.
    pub(super) fn collect_rules(&self, device: Option<Device>) -> Option<Fix> {
        let mut users: BTreeMap<&str, BTreeSet<Uid>> = BTreeMap::new();
        for group in
            self.reported_groups(device).into_iter().filter(|group| self.lacks_only_a_rule(group)).take(MAX_GROUPS)
        {
            users.entry(&self.analysis.inventory.catalogue.get(group.producer).name).or_default().insert(group.uid);
        }
        let rules = Vec::from_iter(users.iter().map(|(producer, uids)| {
            format!("[[gc.rules]]\naction = \"collect\"\nproducer = \"{producer}\"\nuser = {:?}", Vec::from_iter(uids))
        }));
        let summary = format!(
            "If the owners do not use these objects again, add this to the end of shmwarden's config. The objects \
             then become orphans once they have been unused for {}",
            text::duration(self.analysis.inventory.policy.settings.min_age.0)
        );
        (!rules.is_empty())
            .then(|| Fix::new("collect_rule", summary).paste(Language::Config, rules.join("\n\n")).by_admin())
    }

    /// The largest first.
    fn reported_groups(&self, device: Option<Device>) -> Vec<&Uncollected> {
        let is_large = |group: &Uncollected| {
            let size = self.analysis.snapshot.mount(group.device).and_then(|mount| mount.bytes);
            size.is_some_and(|size| group.unneeded.bytes as f64 >= size.limit as f64 * MIN_SHARE_OF_MOUNT)
        };
        let groups = self.analysis.uncollected().filter(|group| device.is_none_or(|device| device == group.device));
        let mut groups = Vec::from_iter(groups.filter(|group| self.lacks_only_a_rule(group) || is_large(group)));
        groups.sort_by_key(|group| std::cmp::Reverse(group.unneeded.bytes));
        groups
    }

    fn lacks_only_a_rule(&self, group: &Uncollected) -> bool {
        group.lacks_rule.count > 0
            && self.analysis.inventory.catalogue.get(group.producer).collected == Collected::OnRequest
    }

    fn describe(&self, group: &Uncollected) -> String {
        let (snapshot, producer) = (&self.analysis.snapshot, self.analysis.inventory.catalogue.get(group.producer));
        let noun = match group.producer {
            Catalogue::OTHER => "file".into(),
            Catalogue::SYSV => "System V segment".into(),
            _ => format!("{} file", producer.name),
        };
        let why = match producer.collected {
            Collected::Never => format!("Never collected: {}", producer.caution),
            _ if self.lacks_only_a_rule(group) => format!("Not collected by default: {}", producer.caution),
            _ => "No rule can collect that; `shmwarden ls` says why".into(),
        };
        format!(
            "User {} has {} ({}){}. {why}.",
            snapshot.user(group.uid),
            text::counted(group.unneeded.count, &noun),
            text::bytes(group.unneeded.bytes),
            snapshot.mount(group.device).map(|mount| format!(" in {}", mount.id)).unwrap_or_default(),
        )
    }
}
