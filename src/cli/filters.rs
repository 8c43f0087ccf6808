//! Flags that filter rows. They have the same meaning as the conditions of a `gc` rule.

use super::failure::Failure;
use crate::analysis::Analysis;
use crate::config::{Glob, User};
use crate::model::{Device, Removal, Snapshot, Uid, WorkloadId};
use crate::producers::{Catalogue, ProducerId};

#[derive(clap::Args)]
pub struct OwnerFilter {
    /// Only this user, by name or uid
    #[arg(long, short, value_parser = known_user)]
    user: Vec<User>,
    /// Only this workload: its name, pod, container or job id, or a pattern such as 'vision/*'
    #[arg(long, short, value_name = "NAME")]
    workload: Vec<Glob>,
}

#[derive(clap::Args)]
pub struct SegmentFilter {
    #[command(flatten)]
    owner: OwnerFilter,
    /// Only this mount: its id as `status` shows it, or a pattern
    #[arg(long, short, value_name = "ID")]
    mount: Vec<Glob>,
    /// Only this producer, such as torch
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    producer: Vec<String>,
}

fn known_user(name: &str) -> Result<User, String> {
    let user: User = name.parse()?;
    user.uid.map(|_| user).ok_or_else(|| "no such user on this machine; a numeric uid also works".into())
}

/// An absent flag matches everything. A repeated flag matches any of its values.
pub fn allows<T>(given: &[T], matches: impl FnMut(&T) -> bool) -> bool {
    given.is_empty() || given.iter().any(matches)
}

impl OwnerFilter {
    pub fn allows(&self, uid: Option<Uid>, workload: Option<&WorkloadId>) -> bool {
        allows(&self.user, |user| user.uid == uid)
            && allows(&self.workload, |name| workload.is_some_and(|workload| name.matches_workload(workload)))
    }
}

impl SegmentFilter {
    /// Fails if `--producer` names an unknown producer.
    pub fn check(&self, catalogue: &Catalogue) -> Result<(), Failure> {
        self.producer.iter().try_for_each(|name| catalogue.named(name).map(drop)).map_err(Failure::usage)
    }

    pub fn allows(
        &self,
        device: Device,
        producer: ProducerId,
        uid: Option<Uid>,
        workload: Option<&WorkloadId>,
        analysis: &Analysis,
    ) -> bool {
        self.owner.allows(uid, workload)
            && allows(&self.mount, |id| analysis.snapshot.mount(device).is_some_and(|mount| id.matches(&mount.id)))
            && allows(&self.producer, |name| {
                name.eq_ignore_ascii_case(&analysis.inventory.catalogue.get(producer).name)
            })
    }

    /// The audit log has only the workload's name, so `--workload` matches only that.
    pub fn allows_removal(&self, removal: &Removal) -> bool {
        let matches = |pattern: &Glob, text: &Option<String>| text.as_ref().is_some_and(|text| pattern.matches(text));
        allows(&self.owner.user, |user| user.uid == Some(removal.uid))
            && allows(&self.owner.workload, |name| matches(name, &removal.workload))
            && allows(&self.mount, |id| matches(id, &removal.mount))
            && allows(&self.producer, |name| name.eq_ignore_ascii_case(&removal.producer))
    }

    /// Notes that explain why a filter may have matched nothing.
    pub fn hints(&self, snapshot: &Snapshot) -> Vec<String> {
        let unknown = self.mount.iter().filter(|id| !snapshot.mounts.iter().any(|mount| id.matches(&mount.id)));
        unknown.map(|id| format!("No mount matches \"{id}\"; `shmwarden status` lists their ids.")).collect()
    }
}
