"""A real DataLoader loop. It keeps its batches until a resource runs out, or drops them in the mode "healthy".

Usage: training.py healthy|shm_bytes|open_fds|mappings SECONDS

It prints "ready", waits for a line of input, and paces itself so that it reaches the limit after
SECONDS. At the end it prints a JSON report, in which "lag" is its largest delay behind that pace.
"""

import json
import os
import resource
import sys
import time

import torch

mode, seconds = sys.argv[1], float(sys.argv[2])
# Tensors in a batch, and bytes in each.
tensors, size = {"healthy": (1, 4 << 20), "shm_bytes": (1, 128 << 10), "open_fds": (1, 64), "mappings": (64, 64)}[mode]
resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
torch.set_num_threads(1)
if mode == "mappings":
    # This strategy keeps no descriptors, which would run out first.
    torch.multiprocessing.set_sharing_strategy("file_system")


class Data(torch.utils.data.Dataset):
    def __len__(self):
        return 150 if mode == "healthy" else 10**6

    def __getitem__(self, _):
        return [torch.ones(size, dtype=torch.uint8) for _ in range(tensors)]


def batches_that_fit():
    if mode == "shm_bytes":
        mount = os.statvfs("/dev/shm")
        return mount.f_blocks * mount.f_frsize // size
    if mode == "open_fds":
        return 1024
    with open("/proc/sys/vm/max_map_count") as limit:
        return int(limit.read()) // tensors


loader = torch.utils.data.DataLoader(Data(), num_workers=2, timeout=20, multiprocessing_context="fork")
pace = 0.2 if mode == "healthy" else seconds / batches_that_fit()
print("ready", flush=True)
sys.stdin.readline()
began = last_batch = time.time()
kept, count, epochs, lag, error = [], 0, 0, 0, None
try:
    while time.time() < began + (seconds if mode == "healthy" else 2 * seconds):
        for batch in loader:
            last_batch, count = time.time(), count + 1
            if mode != "healthy":
                kept.append(batch)
            lag = max(lag, last_batch - began - count * pace)
            time.sleep(max(0, began + count * pace - time.time()))
        epochs += 1
except (RuntimeError, OSError, MemoryError) as failure:
    error = str(failure)
print(json.dumps({"began": began, "ended": last_batch, "lag": lag, "epochs": epochs, "error": error}), flush=True)
os._exit(0)
