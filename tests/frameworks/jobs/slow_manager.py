"""Stops its only child, torch_shm_manager, which is then as silent as on a node that swaps."""

import os
import signal
from pathlib import Path

import torch

torch.multiprocessing.set_sharing_strategy("file_system")
tensors = [torch.ones(1).share_memory_()]
for stat in Path("/proc").glob("[0-9]*/stat"):
    _state, parent, *_ = stat.read_text().rpartition(")")[2].split()
    if int(parent) == os.getpid():
        os.kill(int(stat.parent.name), signal.SIGSTOP)
tensors.append(torch.ones(1).share_memory_())
