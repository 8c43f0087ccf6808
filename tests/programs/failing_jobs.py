"""PyTorch jobs that run out of something, written as people write them: failing_jobs.py NAME [ARGUMENT].

To try a fix that shmwarden printed, put the fix in fix.py in the working folder. The job runs that
file unchanged, and calls the file's functions where the fix's comments say to call them.
"""

import os
import runpy
import sys
import time

import torch
import torch.multiprocessing
import torch.utils.data

loader_options = {"num_workers": 4}
fix = {"torch": torch, "DataLoader": lambda _, **options: loader_options.update(options)}
if os.path.exists("fix.py"):
    fix = runpy.run_path("fix.py", fix)


def share_models():
    models = [torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(150))) for _ in range(4)]
    for model in models:
        fix.get("share_as_one", torch.nn.Module.share_memory)(model)
    assert all(tensor.is_shared() for model in models for tensor in model.parameters())


def featurise(index):
    return tuple(torch.full((128,), index) for _ in range(3))


def keep_pool_results():
    torch.multiprocessing.set_sharing_strategy("file_system")
    keep = fix.get("private", lambda sample: sample)
    with torch.multiprocessing.get_context("fork").Pool(2) as pool:
        samples = []
        for start in range(0, 23_000, 1000):
            samples += map(keep, pool.map(featurise, range(start, start + 1000), chunksize=100))
            if len(samples) == 19_000:
                print("paused", flush=True)
                sys.stdin.readline()
    assert samples[-1][2][0] == 22_999


class Images(torch.utils.data.Dataset):
    """A batch of 16 is 9 MiB."""

    def __len__(self):
        return 16 * 16

    def __getitem__(self, index):
        return torch.full((3, 224, 224), float(index))


def load_images():
    options = {"collate_fn": fix.get("collate_to_numpy"), "multiprocessing_context": "fork", **loader_options}
    last = None
    for step, batch in enumerate(torch.utils.data.DataLoader(Images(), batch_size=16, **options)):
        last = batch[-1][0][0][0]
        # The first step of training is slow, and the workers get ahead.
        time.sleep(3 if step == 0 else 0.02)
    assert last == 255


def share_tensors(count):
    tensors = [torch.ones(4).share_memory_() for _ in range(int(count))]
    assert tensors[-1].is_shared()


def leak_names(count):
    """Exits and kills the torch_shm_manager that would have cleaned up, as a cgroup kill does."""
    torch.multiprocessing.set_sharing_strategy("file_system")
    tensors = [torch.ones(4).share_memory_() for _ in range(int(count))]
    os.system("pkill -KILL -x torch_shm_manag")
    os._exit(len(tensors) == 0)


globals()[sys.argv[1]](*sys.argv[2:])
print("finished", flush=True)
