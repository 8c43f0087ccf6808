//! Fixes in the job's own code, which need no privileges.

use crate::diagnosis::Fix;
use crate::diagnosis::sizing::Loaders;
use crate::text;

pub fn copy_tensors() -> Fix {
    let summary = "Copy the tensors from workers before you keep them; .numpy() and views are not copies";
    Fix::new("copy_tensors", summary).python(
        "from copy import deepcopy as private  # for one tensor, tensor.clone() does the same\n\
         # In the loop: results.append(private(batch))",
    )
}

pub fn return_numpy() -> Fix {
    Fix::new(
        "return_numpy",
        "Or have the workers return NumPy arrays, which go through a pipe and need no shared memory",
    )
    .python("return tensor.numpy()  # and torch.from_numpy(array) in the receiver")
}

pub fn library_switch() -> Fix {
    let summary = "If a library keeps the tensors, turn off its process pool, such as use_multiprocessing=False in simpletransformers";
    Fix::new("library_switch", summary)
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

pub fn share_one_buffer() -> Fix {
    Fix::new("share_one_buffer", "Share each model as one segment; share_memory() creates a segment for every tensor")
        .python(
            "\
def share_as_one(model):  # in place of model.share_memory()
    tensors = [*model.parameters(), *model.buffers()]
    for dtype in {t.dtype for t in tensors}:
        group = [t for t in tensors if t.dtype == dtype]
        flat = torch.cat([t.detach().reshape(-1) for t in group]).share_memory_()
        for t, part in zip(group, flat.split([t.numel() for t in group])):
            t.data = part.view(t.shape)
    return model",
        )
}

pub fn keep_mapped_files() -> Fix {
    let summary = "Do not truncate or rewrite a file that the job has mapped, such as a dataset or a library; write a new one and rename it";
    Fix::new("keep_mapped_files", summary)
}

pub fn close_unused(still_runs: bool) -> Fix {
    if !still_runs {
        return Fix::new(
            "close_unused",
            "Close or reuse the files, sockets and mappings that the program keeps opening",
        );
    }
    Fix::new(
        "close_unused",
        "Close or reuse the files that the program keeps opening; this shows what each process holds",
    )
    .shell("shmwarden ps")
}

pub fn file_system_strategy() -> Fix {
    let summary = "If you cannot raise the limit, share tensors by name, which keeps no file open. This works up to about 65,000 tensors, and a killed job leaves its files behind";
    Fix::new("file_system_strategy", summary)
        .python("import torch.multiprocessing\ntorch.multiprocessing.set_sharing_strategy(\"file_system\")")
}

pub fn file_descriptor_strategy() -> Fix {
    Fix::new("file_descriptor_strategy", "Or use PyTorch's default strategy, whose segments have no name to remove")
        .python("import torch.multiprocessing\ntorch.multiprocessing.set_sharing_strategy(\"file_descriptor\")")
}

/// `None` if not even one worker fits in the `free` bytes.
pub fn fewer_workers(batch_bytes: Option<u64>, free: Option<u64>, workers_now: Option<u64>) -> Option<Fix> {
    const OPENING: &str = "If you cannot change /dev/shm,";
    let Some((batch_bytes, free)) = batch_bytes.zip(free) else {
        let summary = format!("{OPENING} use fewer workers; given your batch size, this command prints how many fit");
        return Some(Fix::new("size", summary).shell("shmwarden size --batch-bytes 147MiB"));
    };
    // The job failed with `workers_now`, so advise fewer even if the estimate says that they fit.
    let max_workers = workers_now.map_or(u64::MAX, |now| (now / 2).max(1));
    let (workers, prefetch) = [2, 1]
        .map(|prefetch| {
            (Loaders { prefetch, ..Loaders::one(batch_bytes) }.workers_within(free).min(max_workers), prefetch)
        })
        .into_iter()
        .find(|&(workers, _)| workers > 0)?;
    let summary =
        format!("{OPENING} use the workers that fit in {}, at {} a batch", text::bytes(free), text::bytes(batch_bytes));
    Some(
        Fix::new("fewer_workers", summary)
            .python(format!("DataLoader(..., num_workers={workers}, prefetch_factor={prefetch})")),
    )
}

pub fn smaller_batches() -> Fix {
    Fix::new(
        "smaller_batches",
        "Make batches smaller: lower batch_size, or keep images as uint8 until they are on the GPU",
    )
}

pub fn numpy_collate() -> Fix {
    Fix::new("numpy_collate", "Or send batches as NumPy arrays, which go through a pipe and need no /dev/shm").python(
        "\
def collate_to_numpy(samples):  # DataLoader(..., collate_fn=collate_to_numpy)
    import numpy
    if isinstance(samples[0], dict):
        return {key: collate_to_numpy([s[key] for s in samples]) for key in samples[0]}
    if isinstance(samples[0], (tuple, list)):
        return [collate_to_numpy(column) for column in zip(*samples)]
    return numpy.stack([numpy.asarray(s) for s in samples])  # then torch.as_tensor(...)",
    )
}

pub fn no_workers() -> Fix {
    Fix::new("no_workers", "As a last resort, load in the main process, which is slower")
        .python("DataLoader(..., num_workers=0)")
}

pub fn use_threads() -> Fix {
    Fix::new("use_threads", "Use threads instead of processes; threads need no /dev/shm")
        .python("from concurrent.futures import ThreadPoolExecutor")
}

pub fn less_memory() -> Fix {
    let summary = "Use fewer workers or smaller batches, and keep a dataset's index in NumPy arrays: each worker ends up with its own copy of Python lists and dicts";
    Fix::new("less_memory", summary)
}

pub fn upgrade_from_1_10() -> Fix {
    Fix::new("upgrade_torch", "Use PyTorch 1.11 or later, whose names have a random part")
        .shell("pip install 'torch>=1.11'")
}

pub fn skip_stale_names() -> Fix {
    Fix::new("skip_stale_names", "If you can neither upgrade nor remove the files, move PyTorch's counter past them")
        .python(
            "\
def skip_stale_names(worker_id=None):  # also DataLoader(..., worker_init_fn=skip_stale_names)
    import contextlib, glob, os, torch
    taken = [int(n.split(\"_\")[2]) for n in glob.glob(f\"/dev/shm/torch_{os.getpid()}_*\")]
    for _ in range(max((n for n in taken if n < 10**6), default=-1) + 1):
        with contextlib.suppress(RuntimeError):
            torch.empty(1).share_memory_()
skip_stale_names()",
        )
}

pub fn unique_name() -> Fix {
    Fix::new("unique_name", "Give each run a name of its own, and unlink the object when the run ends")
}

pub fn for_empty_tensor() -> Vec<Fix> {
    vec![
        Fix::new("no_empty_tensors", "Give the empty tensor a size, such as nn.Embedding(1, 300) for nn.Embedding(0, 300), or share only the other tensors")
            .python("for tensor in model.state_dict().values():\n    if tensor.numel() > 0:\n        tensor.share_memory_()"),
        Fix::new("upgrade_torch", "Or use a current PyTorch, which can share empty tensors").shell("pip install --upgrade torch"),
    ]
}
