//! Fixes in the settings of a framework or a server, whose user has no loop to edit.

use super::{FixContext, GIB};
use crate::diagnosis::Fix;
use crate::diagnosis::sizing::DEFAULT_PREFETCH;

/// Ray refuses a smaller object store.
const MIN_RAY_STORE_BYTES: u64 = 75 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Framework {
    /// Hugging Face's.
    Trainer,
    Lightning,
}

impl FixContext<'_> {
    pub(super) fn framework(&self) -> Option<Framework> {
        // A Lightning job may use Hugging Face's models, but a Trainer job seldom mentions Lightning.
        let frameworks = [("lightning", Framework::Lightning), ("trainer", Framework::Trainer)];
        frameworks.into_iter().find(|(hint, _)| self.hinted(hint)).map(|(_, framework)| framework)
    }

    /// What the batch size and the number of workers are called.
    pub(super) fn setting_names(&self) -> (&'static str, &'static str) {
        match self.framework() {
            Some(Framework::Trainer) => ("per_device_train_batch_size", "dataloader_num_workers"),
            _ => ("batch_size", "num_workers"),
        }
    }

    /// `None` if the job's version may have no setting for that prefetch.
    pub(super) fn workers_setting(&self, workers: u64, prefetch: u64) -> Option<String> {
        let is_default = prefetch == DEFAULT_PREFETCH;
        match self.framework() {
            // dataloader_prefetch_factor is new in transformers 4.38.
            Some(Framework::Trainer) => {
                is_default.then(|| format!("TrainingArguments(..., dataloader_num_workers={workers})"))
            }
            // prefetch_factor is new in PyTorch 1.7.
            _ if self.hinted("old_pytorch") => is_default.then(|| format!("DataLoader(..., num_workers={workers})")),
            _ => Some(format!("DataLoader(..., num_workers={workers}, prefetch_factor={prefetch})")),
        }
    }

    pub(super) fn no_workers(&self) -> Fix {
        let setting = match self.framework() {
            Some(Framework::Trainer) => "TrainingArguments(..., dataloader_num_workers=0)",
            _ => "DataLoader(..., num_workers=0)",
        };
        let summary = "Load in the main process, which is slower; drop any prefetch or persistent workers setting";
        Fix::new("no_workers", summary).python(setting)
    }

    pub(super) fn smaller_batches(&self) -> Fix {
        let batch = self.setting_names().0;
        let summary = format!("Make batches smaller: lower {batch}, or keep images as uint8 until they are on the GPU");
        Fix::new("smaller_batches", summary)
    }

    pub(super) fn copy_in_framework(&self) -> Fix {
        if self.framework() == Some(Framework::Trainer) {
            let summary = "The Trainer, a callback or a metric keeps the workers' batches. Load them in the main process, and drop any dataloader_prefetch_factor and dataloader_persistent_workers";
            return Fix { summary: summary.into(), ..self.no_workers() };
        }
        let summary =
            "Add this method to your LightningModule, so that its steps and metrics keep copies of the batches";
        Fix::new("lightning_copy", summary).python(
            "\
def on_before_batch_transfer(self, batch, dataloader_idx):
    from lightning_utilities.core.apply_func import apply_to_collection
    return apply_to_collection(batch, torch.Tensor, torch.clone)",
        )
    }
}

/// `None` if Ray's smallest store does not fit into a /dev/shm of `size`, or the size is not known.
pub fn fit_ray_store(size: Option<u64>) -> Option<Fix> {
    // Leaves room for NCCL and other libraries.
    let store = Some(size? / 10 * 8).filter(|&store| store >= MIN_RAY_STORE_BYTES)?;
    let summary = "Size Ray's object store by /dev/shm, not by the RAM. With `ray start`, use --object-store-memory";
    Some(Fix::new("ray_store", summary).python(format!("ray.init(object_store_memory={} * 2**20)", store >> 20)))
}

/// The pool can take nearly twice the size that it is given, so this advises half of the `available` bytes.
pub fn smaller_offload(available: Option<u64>) -> Fix {
    let summary = "vLLM keeps its KV offload pool in shared memory. Give it a smaller --kv-offloading-size, in GiB";
    let fix = Fix::new("vllm_offload", summary);
    match available.map(|bytes| bytes / 2 / GIB).filter(|&size| size > 0) {
        Some(size) => fix.paste(crate::diagnosis::Language::Flags, format!("--kv-offloading-size {size}")),
        None => fix,
    }
}

pub fn clean_streaming() -> Fix {
    Fix::new("clean_streaming", "When none of your jobs on the node is running, remove what Streaming left")
        .shell("python -c 'import streaming.base.util as u; u.clean_stale_shared_memory()'")
}

pub fn simpletransformers_switch() -> Fix {
    Fix::new(
        "library_switch",
        "Turn off simpletransformers' process pool, which returns every sample as shared tensors",
    )
    .python("model.args.use_multiprocessing = False\nmodel.args.use_multiprocessing_for_evaluation = False")
}

pub fn datasets_switch() -> Fix {
    Fix::new("library_switch", "Turn off the process pool of Hugging Face datasets")
        .python("dataset = dataset.map(function, num_proc=None)")
}
