//! Checks the memory, limits and settings that a job gets from the node.

use super::{CRITICAL_RATIO, HealthCheck, WARNING_RATIO, critical_if, usual_warning, warning};
use crate::diagnosis::evidence::{bytes_text, count_text};
use crate::diagnosis::{Finding, FixContext};
use crate::model::{Cause, Limit, Resource, Scope};
use crate::text;

/// Each tensor of a shared model needs a descriptor, so a few models can exceed the usual limit of 1,024.
const MIN_ADVISED_FDS: u64 = 4096;
/// The kernel's default. Only a job that keeps its tensors outgrows it.
const DEFAULT_MAX_MAP_COUNT: u64 = 65_530;

impl HealthCheck<'_> {
    pub(super) fn settings(&self) -> Vec<Finding> {
        let checks = [Self::system_fds, Self::low_fds, Self::low_mappings, Self::address_space, Self::remove_ipc];
        checks.into_iter().filter_map(|check| check(self)).collect()
    }

    /// Checks the memory of the node and of each workload.
    pub(super) fn memory(&self) -> Vec<Finding> {
        self.analysis.limits.iter().filter_map(|limit| self.nearly_out_of_memory(limit)).collect()
    }

    fn nearly_out_of_memory(&self, limit: &Limit) -> Option<Finding> {
        let (cause, who, workload) = match (limit.resource, &limit.scope) {
            (Resource::NodeMemory, _) => (Cause::NodeMemory, "the node".into(), None),
            (Resource::CgroupMemory, Scope::Workload(id)) => (Cause::MemoryLimit, id.to_string(), Some(&**id)),
            _ => return None,
        };
        if limit.usage.ratio() < CRITICAL_RATIO {
            return None;
        }
        let seen = self.evidence_for(self.host_of(workload));
        let shared = if workload.is_some() {
            seen.usage().cgroup_shared_bytes
        } else {
            self.analysis.snapshot.node.shared_bytes
        };
        let shared = shared.map(|shared| format!("{} of that is shared memory.", text::bytes(shared)));
        let evidence = shared.into_iter().chain(self.forecast(limit.resource, &limit.scope)).collect();
        let summary = format!("The memory of {who} is at {}, not counting caches.", bytes_text(limit.usage));
        Some(usual_warning(cause, summary, evidence, &seen))
    }

    fn system_fds(&self) -> Option<Finding> {
        let usage = self.here.usage().system_fds.filter(|usage| usage.ratio() >= WARNING_RATIO)?;
        let summary = format!("The node has {} files open (fs.file-max).", count_text(usage));
        let evidence = vec!["At the limit, only root's processes can open files.".into()];
        Some(critical_if(
            usage.ratio() >= CRITICAL_RATIO,
            usual_warning(Cause::SystemFdLimit, summary, evidence, self.here),
        ))
    }

    fn low_fds(&self) -> Option<Finding> {
        let limit = self.here.host.limits.fds.filter(|&limit| limit < MIN_ADVISED_FDS)?;
        let summary = format!("A process started here may have only {} open files (ulimit -n).", text::number(limit));
        let why =
            "PyTorch keeps a file open for each shared tensor, such as each tensor of a model after share_memory().";
        Some(warning(Cause::FdLimit, summary, vec![why.into()], FixContext::new(self.here).for_low_descriptor_limit()))
    }

    fn low_mappings(&self) -> Option<Finding> {
        let limit = self.here.host.limits.mappings.filter(|&limit| limit < DEFAULT_MAX_MAP_COUNT)?;
        let summary = format!("A process may have only {} memory mappings (vm.max_map_count).", text::number(limit));
        let why = format!(
            "Each shared tensor needs a mapping. The kernel's default is {}.",
            text::number(DEFAULT_MAX_MAP_COUNT)
        );
        Some(warning(
            Cause::MapCount,
            summary,
            vec![why],
            FixContext::new(self.here).more_mappings().into_iter().collect(),
        ))
    }

    fn address_space(&self) -> Option<Finding> {
        let limit = self.here.host.limits.address_space?;
        let summary = format!("A process started here has only {} of address space (ulimit -v).", text::bytes(limit));
        let why = "Shared tensors and CUDA use far more address space than memory.";
        self.here
            .usage()
            .node_memory
            .is_none_or(|memory| limit < memory.limit)
            .then(|| usual_warning(Cause::AddressSpace, summary, vec![why.into()], self.here))
    }

    fn remove_ipc(&self) -> Option<Finding> {
        let source = self.here.host.remove_ipc.as_ref()?;
        let summary = "logind deletes a user's files in /dev/shm at their last logout, even while their job runs.";
        let evidence = vec![format!("RemoveIPC is on ({source}), and a batch job often does not count as a login.")];
        Some(warning(Cause::RemovedExternally, summary, evidence, FixContext::new(self.here).disable_remove_ipc()))
    }
}
