"""Starts a PyTorch job every few seconds until its input ends, then prints how they went, as JSON.

Each job is a fork of this process, since importing PyTorch costs far more than the job itself. Each
has a user of its own, so that the agent never sees the same workload twice.
"""

import ctypes
import itertools
import json
import os
import resource
import select
import signal
import sys
import time
import traceback
from collections import Counter

import torch

INTERVAL_SECONDS = 4
# Longer than the soak's min_age and interval together, so that queued batches are old enough to go.
STALL_SECONDS = 8
CLONE_NEWNS, CLONE_NEWIPC, CLONE_NEWPID = 0x20000, 0x8000000, 0x20000000
libc = ctypes.CDLL(None, use_errno=True)


class Data(torch.utils.data.Dataset):
    def __len__(self):
        return 12

    def __getitem__(self, index):
        return torch.full((16 << 10,), index, dtype=torch.int32)


def train(strategy, during_stall=lambda: None):
    torch.multiprocessing.set_sharing_strategy(strategy)
    loader = torch.utils.data.DataLoader(Data(), num_workers=2, timeout=120, multiprocessing_context="fork")
    for epoch in range(2):
        for index, batch in enumerate(loader):
            assert batch.eq(index).all()
            if (epoch, index) == (1, 2):
                time.sleep(STALL_SECONDS)
                during_stall()
            time.sleep(0.2)


def hit_descriptor_limit():
    resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
    try:
        while True:
            os.dup(1)
    except OSError:
        time.sleep(3)


def enter_container(own_shm):
    """Goes on as the first process of a new PID namespace, whose end kills all others in it."""
    assert libc.unshare(CLONE_NEWNS | CLONE_NEWIPC | CLONE_NEWPID) == 0
    if first := os.fork():
        os._exit(os.waitstatus_to_exitcode(os.waitpid(first, 0)[1]) % 256)
    if own_shm:
        assert libc.mount(b"shm", b"/dev/shm", b"tmpfs", 0, b"size=16m") == 0


# Whether it is in a container and has its own /dev/shm there, and what it does.
KINDS = {
    "descriptors": (False, False, lambda: train("file_descriptor")),
    "files": (False, False, lambda: train("file_system")),
    "killed": (True, False, lambda: train("file_system", during_stall=lambda: os._exit(0))),
    "container": (True, True, lambda: train("file_system")),
    "host_ipc": (True, False, lambda: train("file_system")),
    "at_limit": (False, False, hit_descriptor_limit),
}


def start(kind, uid):
    if pid := os.fork():
        return pid
    try:
        in_container, own_shm, work = KINDS[kind]
        if in_container:
            enter_container(own_shm)
        os.setgid(uid)
        os.setuid(uid)
        # Changing users closes a process's /proc folder to its owner, which starting a program would undo.
        libc.prctl(4, 1, 0, 0, 0)
        signal.alarm(300)
        work()
    finally:
        if failure := sys.exception():
            traceback.print_exception(failure)
        os._exit(1 if failure else 0)


def reap(flags):
    while running and (ended := os.waitpid(-1, flags))[0]:
        (failed if ended[1] else finished)[running.pop(ended[0])] += 1


torch.set_num_threads(1)
print("ready", flush=True)
running, finished, failed = {}, Counter(), Counter()
for uid, kind in zip(itertools.count(10_000), itertools.cycle(KINDS)):
    running[start(kind, uid)] = kind
    if select.select([sys.stdin], [], [], INTERVAL_SECONDS)[0]:
        break
    reap(os.WNOHANG)
reap(0)
print(json.dumps({"finished": finished, "failed": failed}), flush=True)
