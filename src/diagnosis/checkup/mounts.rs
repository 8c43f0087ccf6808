//! Mounts that are unusable, full, small, or larger than the memory behind them.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::{CRITICAL_RATIO, Checkup, WARNING_RATIO, critical_if, some_of, usual_warning, warning};
use crate::diagnosis::measured::{bytes_of, number_of};
use crate::diagnosis::{Case, Finding, Measured, fixes};
use crate::model::{Cause, Mount, MountOrigin, Resource, Scope, Usage};
use crate::text;

/// Two workers with batches of 256 ImageNet images need about this.
const SMALL_BYTES: u64 = 1 << 30;

impl Checkup<'_> {
    pub(super) fn unusable_shm(&self) -> Option<Finding> {
        let (cause, summary, evidence) = match &self.here.shm_closed_by {
            _ if self.here.shm_is_missing => (Cause::ShmMissing, "There is no /dev/shm.", NEEDED_BY.into()),
            Some(why) => (Cause::Permission, "This user cannot create files in /dev/shm.", format!("It has {why}.")),
            None => return None,
        };
        Some(critical_if(true, usual_warning(cause, summary, vec![evidence], self.here)))
    }

    pub(super) fn mounts(&self) -> Vec<Finding> {
        let mut findings = Vec::new();
        for mount in &self.analysis.snapshot.mounts {
            let is_own = self.here.shm_device == Some(mount.device);
            let seen = self.as_seen_by(mount.workload.as_deref().filter(|_| !is_own));
            let seen = Measured { shm_bytes: mount.bytes, shm_inodes: mount.inodes, ..seen };
            let full = [Resource::ShmBytes, Resource::ShmInodes].map(|resource| self.full(mount, resource, &seen));
            // Every pod has a small /dev/shm, and most never use it.
            if full[0].is_none() && (is_own || self.is_used_for_training(mount)) {
                findings.extend(small(mount, &seen));
            }
            findings.extend(full.into_iter().flatten());
            findings.extend(larger_than_memory(mount, &seen).filter(|_| is_own || mount.workload.is_some()));
        }
        findings
    }

    fn full(&self, mount: &Mount, resource: Resource, seen: &Measured) -> Option<Finding> {
        let (cause, usage, unit) = match resource {
            Resource::ShmBytes => (Cause::ShmFull, mount.bytes?, "space"),
            _ => (Cause::ShmInodes, mount.inodes?, "inodes"),
        };
        // A masked /dev/shm harms only a job that starts in it, and `unusable_shm` reports a read-only one.
        let blocks_next_job = self.here.shm_device == Some(mount.device) && self.here.shm_closed_by.is_none();
        if cause == Cause::ShmInodes && usage.allows_no_files() && !blocks_next_job {
            return None;
        }
        let forecast = self.forecast(resource, &Scope::Mount(mount.id.clone()));
        if usage.ratio() < WARNING_RATIO && forecast.is_none() {
            return None;
        }
        let amount = if cause == Cause::ShmFull { bytes_of(usage) } else { number_of(usage) };
        let summary = format!("{} has used {} of its {unit}: {amount}.", mount.id, text::percent(usage.ratio()));
        let evidence = [self.fillers(mount, resource), self.hidden_bytes(mount, resource), forecast];
        let evidence = evidence.into_iter().flatten().collect();
        let mut finding = match mount.origin {
            MountOrigin::Configured => warning(cause, summary, evidence, vec![fixes::find_segments(), fixes::gc()]),
            _ => usual_warning(cause, summary, evidence, seen),
        };
        let segments = &self.analysis.snapshot.inventory.segments;
        let unheld = segments.iter().filter(|segment| segment.id.device == mount.device && segment.holders.is_empty());
        if unheld.map(|segment| self.is_closed(segment)).min() == Some(true) {
            // This user's gc could prove none of them.
            finding.fixes.retain(|fix| fix.id != "gc");
        }
        let is_the_hosts = mount.workload.is_none() && mount.origin == MountOrigin::DevShm;
        let next_job_gets_it = is_the_hosts || self.here.shm_device == Some(mount.device);
        Some(critical_if(next_job_gets_it && usage.ratio() >= CRITICAL_RATIO, finding))
    }

    fn fillers(&self, mount: &Mount, resource: Resource) -> Option<String> {
        let snapshot = &self.analysis.snapshot;
        let mut shares = BTreeMap::<_, u64>::new();
        for segment in snapshot.inventory.segments.iter().filter(|segment| segment.id.device == mount.device) {
            let holder = snapshot.inventory.holders_of(segment).next().map(|holder| &holder.workload);
            let amount = if resource.is_bytes() { segment.known_bytes() } else { 1 };
            let unseen = holder.is_none() && (self.is_closed(segment) || self.is_shared_with_outside(segment));
            *shares.entry((holder, segment.uid().filter(|_| holder.is_none()), unseen)).or_default() += amount;
        }
        let mut shares = Vec::from_iter(shares.into_iter().filter(|&(_, amount)| amount > 0));
        shares.sort_by_key(|&(_, amount)| Reverse(amount));
        let told = shares.iter().map(|&((holder, owner, unseen), amount)| {
            let amount = if resource.is_bytes() { text::bytes(amount) } else { text::counted(amount, "file") };
            let user = || snapshot.user(owner.unwrap_or_default());
            match holder {
                Some(workload) => format!("{amount} held by {workload}"),
                None if unseen => format!("{amount} of user {} whose holders, if any, are out of sight", user()),
                None => format!("{amount} of user {} that nobody holds", user()),
            }
        });
        (!shares.is_empty()).then(|| format!("It has {}.", some_of(told)))
    }

    fn hidden_bytes(&self, mount: &Mount, resource: Resource) -> Option<String> {
        let split = self.analysis.split(mount);
        let hidden = split.used - split.named;
        (resource.is_bytes() && hidden > split.used / 10).then(|| {
            format!("{} is in files that ls cannot show, which go only when their holders do.", text::bytes(hidden))
        })
    }

    fn is_used_for_training(&self, mount: &Mount) -> bool {
        let mut in_mount = self.analysis.segments().filter(|(segment, _)| segment.id.device == mount.device);
        in_mount.any(|(_, judgement)| ["torch", "nccl"].contains(&self.analysis.producer(judgement).name.as_str()))
    }
}

const NEEDED_BY: &str = "DataLoader workers, NCCL and Python's multiprocessing all need it.";

fn small(mount: &Mount, seen: &Measured) -> Option<Finding> {
    let size = mount.bytes?.limit;
    // On a small machine it is the memory that is short.
    let is_small = size < SMALL_BYTES && seen.memory_ceiling().is_none_or(|memory| size < memory / 4);
    is_small.then(|| {
        let summary = format!("{} has a size of only {}.", mount.id, text::bytes(size));
        let why = "A DataLoader keeps (workers x prefetch + 2) batches there, and 256 ImageNet images are 147 MiB.";
        let empty = Measured { shm_bytes: Some(Usage { used: 0, limit: size }), ..seen.clone() };
        usual_warning(Cause::ShmFull, summary, vec![why.into()], &empty)
    })
}

fn larger_than_memory(mount: &Mount, seen: &Measured) -> Option<Finding> {
    let (size, ceiling) = (mount.bytes?.limit, seen.memory_ceiling()?);
    let (cause, memory) = match seen.memory.is_some_and(|memory| memory.limit == ceiling) {
        true => (Cause::MemoryLimit, "the memory limit"),
        false => (Cause::NodeMemory, "the node's memory"),
    };
    (size >= ceiling).then(|| {
        let (size, limit) = (text::bytes(size), text::bytes(ceiling));
        let summary = format!("{} can hold {size}, but {memory} is {limit}.", mount.id);
        let why = "What a job keeps there counts as its memory, so it is killed before it ever sees \"no space\".";
        warning(cause, summary, vec![why.into()], Case::new(seen).fit_shm_to_memory(ceiling))
    })
}
