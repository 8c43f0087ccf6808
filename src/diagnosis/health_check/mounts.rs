//! Checks for mounts that are unusable, full, small, or larger than the memory behind them.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::{CRITICAL_RATIO, HealthCheck, WARNING_RATIO, critical_if, short_list, usual_warning, warning};
use crate::diagnosis::evidence::{bytes_text, count_text};
use crate::diagnosis::{Evidence, Finding, Fix, FixContext, fixes};
use crate::model::{Cause, Device, Mount, MountOrigin, Resource, Scope, Usage};
use crate::text;

/// Two workers with batches of 256 ImageNet images need about this.
const MIN_TRAINING_BYTES: u64 = 1 << 30;
const NEEDED_BY: &str = "DataLoader workers, NCCL and Python's multiprocessing all need /dev/shm.";

impl HealthCheck<'_> {
    pub(super) fn unusable_shm(&self) -> Option<Finding> {
        let (cause, summary, evidence) = match &self.here.host.shm_denied_by {
            _ if self.here.host.shm_is_missing => (Cause::ShmMissing, "There is no /dev/shm.", NEEDED_BY.into()),
            Some(why) => {
                (Cause::Permission, "This user cannot create files in /dev/shm.", format!("/dev/shm has {why}."))
            }
            None => return None,
        };
        Some(critical_if(true, usual_warning(cause, summary, vec![evidence], self.here)))
    }

    pub(super) fn mounts(&self) -> Vec<Finding> {
        let mut findings = Vec::new();
        for mount in &self.analysis.snapshot.mounts {
            let is_own = self.here.host.shm_device == Some(mount.device);
            let mut host = self.host_of(mount.workload.as_deref().filter(|_| !is_own));
            (host.usage.shm_bytes, host.usage.shm_inodes) = (mount.bytes, mount.inodes);
            let seen = self.evidence_for(host);
            let full = [Resource::ShmBytes, Resource::ShmInodes].map(|resource| self.full(mount, resource, &seen));
            let first_of_mount = findings.len();
            // Most pods have a small /dev/shm and never use it. So warn about the size only for our own mount, or for
            // one that PyTorch or NCCL uses.
            if full[0].is_none() && (is_own || self.has_segments_of(mount.device, &["torch", "nccl"])) {
                findings.extend(self.too_small(mount, &seen));
            }
            findings.extend(full.into_iter().flatten());
            findings.extend(larger_than_memory(mount, &seen).filter(|_| is_own || mount.workload.is_some()));
            findings[first_of_mount..].iter_mut().for_each(|finding| self.drop_useless_gc(finding, Some(mount.device)));
        }
        findings
    }

    pub(super) fn quota(&self) -> Option<Finding> {
        let quota = self.here.usage().shm_quota.filter(|quota| quota.ratio() >= WARNING_RATIO)?;
        let summary = format!(
            "This user has used {} of their quota on /dev/shm: {}.",
            text::percent(quota.ratio()),
            bytes_text(quota)
        );
        let why = "At the quota, this user's jobs fail as if /dev/shm were full.";
        let fixes = self.fixes_for_contents(Cause::ShmQuota, self.here.host.shm_device, self.here);
        Some(warning(Cause::ShmQuota, summary, vec![why.into()], fixes))
    }

    /// A loader's settings help only if the mount has tensors.
    fn fixes_for_contents(&self, cause: Cause, device: Option<Device>, seen: &Evidence) -> Vec<Fix> {
        let has_tensors = device.is_some_and(|device| self.has_segments_of(device, &["torch"]));
        FixContext::for_mount(seen, has_tensors).fixes(cause)
    }

    fn full(&self, mount: &Mount, resource: Resource, seen: &Evidence) -> Option<Finding> {
        let (cause, usage, unit) = match resource {
            Resource::ShmBytes => (Cause::ShmFull, mount.bytes?, "space"),
            _ => (Cause::ShmInodes, mount.inodes?, "inodes"),
        };
        // A runtime masks a path with a tmpfs that allows no files, so its inodes are always full. Report that only
        // for our own /dev/shm, and only if `unusable_shm` does not already report it as not writable.
        let blocks_next_job = self.here.host.shm_device == Some(mount.device) && self.here.host.shm_denied_by.is_none();
        if cause == Cause::ShmInodes && usage.allows_no_files() && !blocks_next_job {
            return None;
        }
        let forecast = self.forecast(resource, &Scope::Mount(mount.id.clone()));
        let growth = || self.mount_growth.describe(mount, &self.analysis.snapshot).filter(|_| resource.is_bytes());
        let forecast = forecast.or_else(growth);
        if usage.ratio() < WARNING_RATIO && forecast.is_none() {
            return None;
        }
        let amount = if cause == Cause::ShmFull { bytes_text(usage) } else { count_text(usage) };
        let summary = format!("{} has used {} of its {unit}: {amount}.", mount.id, text::percent(usage.ratio()));
        let evidence = [self.largest_users(mount, resource), self.hidden_bytes(mount, resource), forecast];
        let evidence = evidence.into_iter().flatten().collect();
        let finding = match mount.origin {
            MountOrigin::Configured | MountOrigin::Mps => {
                warning(cause, summary, evidence, vec![fixes::find_segments(), fixes::gc()])
            }
            _ => warning(cause, summary, evidence, self.fixes_for_contents(cause, Some(mount.device), seen)),
        };
        let is_the_hosts = mount.workload.is_none() && mount.origin == MountOrigin::DevShm;
        let is_used_by_next_job = is_the_hosts || self.here.host.shm_device == Some(mount.device);
        Some(critical_if(is_used_by_next_job && usage.ratio() >= CRITICAL_RATIO, finding))
    }

    fn largest_users(&self, mount: &Mount, resource: Resource) -> Option<String> {
        let snapshot = &self.analysis.snapshot;
        let mut shares = BTreeMap::<_, u64>::new();
        for segment in snapshot.inventory.segments.iter().filter(|segment| segment.id.device == mount.device) {
            let holder = snapshot.inventory.holders_of(segment).next().map(|holder| &holder.workload);
            let amount = if resource.is_bytes() { segment.known_bytes() } else { 1 };
            let unseen = holder.is_none()
                && (self.may_have_hidden_holders(segment) || self.is_shared_with_outside(segment.id.device));
            *shares.entry((holder, segment.uid().filter(|_| holder.is_none()), unseen)).or_default() += amount;
        }
        let mut shares = Vec::from_iter(shares.into_iter().filter(|&(_, amount)| amount > 0));
        shares.sort_by_key(|&(_, amount)| Reverse(amount));
        let parts = shares.iter().map(|&((holder, owner, unseen), amount)| {
            let amount = if resource.is_bytes() { text::bytes(amount) } else { text::counted(amount, "file") };
            let user = || snapshot.user(owner.unwrap_or_default());
            match holder {
                Some(workload) => format!("{amount} held by {workload}"),
                None if unseen => format!("{amount} of user {} whose processes are not visible", user()),
                None => format!("{amount} of user {} that nobody holds", user()),
            }
        });
        (!shares.is_empty()).then(|| format!("The mount has {}.", short_list(parts)))
    }

    /// A sentence about the bytes in files without a name, if they are over a tenth of the usage.
    fn hidden_bytes(&self, mount: &Mount, resource: Resource) -> Option<String> {
        let split = self.analysis.split(mount);
        let hidden = split.used - split.named;
        (resource.is_bytes() && hidden > split.used / 10).then(|| {
            format!(
                "{} is in files that ls cannot show, which are freed only when their holders close them.",
                text::bytes(hidden)
            )
        })
    }

    fn has_segments_of(&self, device: Device, producers: &[&str]) -> bool {
        let mut in_mount = self.analysis.segments().filter(|(segment, _)| segment.id.device == device);
        in_mount.any(|(_, judgement)| producers.contains(&self.analysis.producer(judgement).name.as_str()))
    }

    fn too_small(&self, mount: &Mount, seen: &Evidence) -> Option<Finding> {
        let size = mount.bytes?.limit;
        // On a small machine, the problem is the memory and not the size of the mount.
        let is_small =
            size < MIN_TRAINING_BYTES && seen.usage().memory_ceiling().is_none_or(|memory| size < memory / 4);
        is_small.then(|| {
            let summary = format!("{} has a size of only {}.", mount.id, text::bytes(size));
            let why = "A DataLoader keeps (workers x prefetch + 2) batches there, and 256 ImageNet images are 147 MiB.";
            // The fixes are about the size, so they ignore the current contents.
            let mut empty = seen.host.clone();
            empty.usage.shm_bytes = Some(Usage { used: 0, limit: size });
            usual_warning(Cause::ShmFull, summary, vec![why.into()], &self.evidence_for(empty))
        })
    }
}

fn larger_than_memory(mount: &Mount, seen: &Evidence) -> Option<Finding> {
    let (size, ceiling) = (mount.bytes?.limit, seen.usage().memory_ceiling()?);
    let (cause, memory) = match seen.usage().cgroup_memory.is_some_and(|memory| memory.limit == ceiling) {
        true => (Cause::MemoryLimit, "the memory limit"),
        false => (Cause::NodeMemory, "the node's memory"),
    };
    (size >= ceiling).then(|| {
        let (size, limit) = (text::bytes(size), text::bytes(ceiling));
        let summary = format!("{} can hold {size}, but {memory} is {limit}.", mount.id);
        let why = "A job's files there count as its memory, so the job is killed before the mount is full.";
        warning(cause, summary, vec![why.into()], FixContext::new(seen).fit_shm_to_memory(ceiling))
    })
}
