//! Chooses the fixes for a limit on a count, such as descriptors. They depend on where the tensors come from.

use super::{FixContext, code, programs};
use crate::diagnosis::Fix;

/// A process that holds more received tensors than this is keeping them, even if their growth was not seen.
const MAX_TENSORS_IN_FLIGHT: u64 = 200;

impl FixContext<'_> {
    pub(super) fn for_descriptors(&self) -> Vec<Fix> {
        let mut fixes =
            self.for_count(self.more_descriptors().into_iter().chain(self.rescue_from_soft_limit()).collect());
        fixes.extend(self.is_pytorch().then(code::file_system_strategy));
        fixes
    }

    pub fn for_low_descriptor_limit(&self) -> Vec<Fix> {
        self.more_descriptors().into_iter().chain([code::file_system_strategy()]).collect()
    }

    /// A change to the code comes before `higher_limit` only if the evidence points to that change.
    pub(super) fn for_count(&self, higher_limit: Vec<Fix>) -> Vec<Fix> {
        let tensors = self.evidence.processes.tensor_counts().max_by_key(|tensors| tensors.all);
        let are_own = tensors.map(|tensors| tensors.received < tensors.all / 2);
        let may_be_own = |hint| self.hinted(hint) && are_own != Some(false);
        let (mut first, later) = if !self.is_pytorch() {
            (Vec::new(), vec![code::close_unused(self.still_runs())])
        } else if may_be_own("share_memory") {
            (vec![code::share_one_buffer()], Vec::new())
        } else if may_be_own("sends_dataset") {
            (vec![code::use_fork(), code::stack_tensors()], Vec::new())
        } else if may_be_own("share_tensors") {
            (Vec::new(), vec![code::stack_tensors()])
        } else if may_be_own("queue_put") && !self.has_pool() {
            (vec![code::send_numpy()], Vec::new())
        } else if are_own == Some(true) && !self.has_pool() {
            let sent = if self.hinted("data_loader") { code::numpy_collate() } else { code::send_numpy() };
            (Vec::new(), vec![sent, code::stack_tensors()])
        } else {
            (self.release_kept_tensors(), Vec::new())
        };
        let alternatives = first.split_off(first.len().min(1));
        [first, higher_limit, alternatives, later].concat()
    }

    pub(super) fn keeps_tensors(&self) -> bool {
        self.evidence.growth.tensors.is_some()
            || self.evidence.processes.tensor_counts().any(|tensors| tensors.received > MAX_TENSORS_IN_FLIGHT)
    }

    pub(super) fn release_kept_tensors(&self) -> Vec<Fix> {
        if self.hinted("cycles_loader") {
            vec![code::no_cycle(), code::copy_tensors()]
        } else if self.hinted("simpletransformers") {
            vec![programs::simpletransformers_switch(), code::copy_tensors()]
        } else if self.hinted("datasets") {
            vec![programs::datasets_switch(), code::copy_tensors()]
        } else if self.framework().is_some() {
            vec![self.copy_in_framework(), code::copy_tensors()]
        } else if self.has_pool() {
            // `Pool.map` receives every result before the caller can copy one.
            vec![code::return_numpy(), code::copy_tensors()]
        } else {
            vec![code::copy_tensors(), code::numpy_collate()]
        }
    }
}
