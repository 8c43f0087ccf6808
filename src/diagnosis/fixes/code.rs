//! Fixes in the job's own code, which need no privileges.

use crate::diagnosis::Fix;

/// `deepcopy` copies the whole batch behind a view, so it is used only for other objects, such as a dataclass.
pub fn copy_tensors() -> Fix {
    let summary = "Keep a clone() of each tensor from a worker; .numpy() and views are not copies";
    Fix::new("copy_tensors", summary).python(
        "\
def private(x):  # in the loop: results.append(private(batch))
    import copy
    if hasattr(x, \"items\"): return {k: private(v) for k, v in x.items()}
    if not isinstance(x, (list, tuple)): return x.clone() if hasattr(x, \"clone\") else copy.deepcopy(x)
    return getattr(x, \"_make\", type(x))(map(private, x))",
    )
}

pub fn no_cycle() -> Fix {
    Fix::new("no_cycle", "Replace itertools.cycle, which keeps every batch")
        .python("def cycle(loader):\n    while True:\n        yield from loader")
}

pub fn return_numpy() -> Fix {
    Fix::new("return_numpy", "Have the pool's workers return NumPy arrays, which go through a pipe")
        .python("return tensor.numpy()  # and torch.from_numpy(array) in the receiver")
}

pub fn send_numpy() -> Fix {
    let summary =
        "Send NumPy arrays: sending a tensor moves it to shared memory in the sender too, for as long as it lives";
    Fix::new("send_numpy", summary).python("queue.put(tensor.numpy())  # and torch.from_numpy(array) in the receiver")
}

/// The default collate function would turn the dataset's arrays back into shared tensors.
pub fn numpy_collate() -> Fix {
    Fix::new("numpy_collate", "Send batches as NumPy arrays, which go through a pipe and need no /dev/shm").python(
        "\
def collate_to_numpy(samples):  # DataLoader(..., collate_fn=collate_to_numpy)
    first = samples[0]
    if hasattr(first, \"keys\"): return {k: collate_to_numpy([s[k] for s in samples]) for k in first}
    if isinstance(first, (tuple, list)): return [collate_to_numpy(c) for c in zip(*samples)]
    if isinstance(first, str): return samples
    batch = torch.stack([torch.as_tensor(s) for s in samples])
    return (batch.view(torch.int16) if batch.dtype == torch.bfloat16 else batch).numpy()
# In the loop: torch.as_tensor(array), and .view(torch.bfloat16) for that type",
    )
}

pub fn stack_tensors() -> Fix {
    Fix::new("stack_tensors", "Keep many small tensors as one, which is shared as one segment")
        .python("samples = torch.stack(samples)  # samples[index] works as before")
}

pub fn use_fork() -> Fix {
    Fix::new("use_fork", "Start the workers with fork, which sends no tensors to them")
        .python("DataLoader(..., multiprocessing_context=\"fork\")")
}

pub fn numpy_index() -> Fix {
    let summary =
        "Keep the dataset's index in NumPy arrays. A worker that reads a Python list or dict ends up with its own copy";
    Fix::new("numpy_index", summary)
        .python("self.rows = numpy.array(self.rows)  # one array for each field, never dtype=object")
}

pub fn no_worker_cache() -> Fix {
    Fix::new(
        "no_worker_cache",
        "Drop or bound what the dataset stores in __getitem__, such as a cache: each worker fills its own",
    )
}

pub fn less_memory() -> Fix {
    Fix::new("less_memory", "Load less at once: use fewer processes, smaller batches, or a smaller model or cache")
}

pub fn fewer_threads() -> Fix {
    Fix::new("fewer_threads", "Start fewer threads in each worker")
        .shell("export OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 MKL_NUM_THREADS=1")
}

pub fn use_threads() -> Fix {
    Fix::new("use_threads", "Use threads and their locks in place of multiprocessing; they need no /dev/shm").python(
        "from threading import Lock\nfrom queue import Queue\nfrom concurrent.futures import ThreadPoolExecutor",
    )
}

pub fn short_temp_folder() -> Fix {
    Fix::new("temp_folder", "Use a temporary folder that has a short path and is on a local disk")
        .shell("export TMPDIR=/tmp")
}

pub fn send_data() -> Fix {
    Fix::new(
        "send_data",
        "If you cannot change the containers, turn off shared memory and send the data over the socket",
    )
}

/// `track=False` is new in Python 3.13.
pub fn stop_tracking(python_minor: Option<u64>) -> Fix {
    let snippet = match python_minor {
        Some(13..) => "shm = SharedMemory(name, track=False)",
        _ => {
            "from multiprocessing import resource_tracker\nshm = SharedMemory(name)\nresource_tracker.unregister(shm._name, \"shared_memory\")"
        }
    };
    let summary = "In each process that only attaches, stop Python from removing the object when that process ends";
    Fix::new("stop_tracking", summary).python(snippet)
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
            "If the count grows without end, close or reuse the files, sockets and mappings that the program keeps opening",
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
        Fix::new(
            "no_empty_tensors",
            "Give the empty tensor a size, such as nn.Embedding(1, 300) for nn.Embedding(0, 300), or share only the other tensors",
        ),
        Fix::new("upgrade_torch", "Or use a current PyTorch, which can share empty tensors")
            .shell("pip install --upgrade torch"),
    ]
}
