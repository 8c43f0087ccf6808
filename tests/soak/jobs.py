"""Starts a PyTorch job every few seconds until its input ends, then prints the results as JSON.

Each job is a fork of this process, since importing PyTorch costs far more than the job itself. Each
has a user of its own, so that the agent never sees the same workload twice. The exceptions are the jobs from
`tests/programs/handovers.py`, which start as root in a new interpreter.
"""

import ctypes
import itertools
import json
import os
import resource
import select
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from collections import Counter

import torch

INTERVAL_SECONDS = 4
# Longer than two inventories plus the soak's min_age and interval, so that queued batches are old enough to be removed.
STALL_SECONDS = 16
CLONE_NEWNS, CLONE_NEWIPC, CLONE_NEWPID = 0x20000, 0x8000000, 0x20000000
HANDOVERS = os.path.join(os.path.dirname(os.path.abspath(__file__)), "../programs/handovers.py")
CONTAINER = ["unshare", "--mount", "--pid", "--ipc", "--fork", "--mount-proc"]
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


def handover(*arguments, wrapper=(), **options):
    """Starts a job of handovers.py, and returns at its first pause."""
    job = subprocess.Popen(
        [*wrapper, sys.executable, HANDOVERS, *arguments], stdin=subprocess.PIPE, stdout=subprocess.PIPE, **options
    )
    assert job.stdout.readline() == b"paused\n"
    return job


def step(job, expected=b"paused\n", after=0):
    time.sleep(after)
    job.stdin.write(b"\n")
    job.stdin.flush()
    assert job.stdout.readline() == expected


def assert_job_finishes(job):
    step(job, b"done\n", after=STALL_SECONDS)
    assert job.wait() == 0


def reply():
    with tempfile.TemporaryDirectory() as folder:
        helper = handover("helper", "killed", cwd=folder)
        trainer = handover("trainer", wrapper=CONTAINER, cwd=folder)
        step(helper)
        step(helper, b"", after=STALL_SECONDS)
        assert_job_finishes(trainer)


def twins():
    first, second = (handover("twin", sender, wrapper=CONTAINER) for sender in ["lingers", "exits"])
    step(first)
    step(second, after=STALL_SECONDS)
    step(first)
    assert_job_finishes(first)
    assert_job_finishes(second)


def slow_worker(name):
    launcher = handover(name)
    step(launcher, after=STALL_SECONDS)
    assert_job_finishes(launcher)


def enter_container(own_shm):
    """Continues as pid 1 of a new PID namespace. Its exit kills all other processes there."""
    assert libc.unshare(CLONE_NEWNS | CLONE_NEWIPC | CLONE_NEWPID) == 0
    if first := os.fork():
        os._exit(os.waitstatus_to_exitcode(os.waitpid(first, 0)[1]) % 256)
    if own_shm:
        assert libc.mount(b"shm", b"/dev/shm", b"tmpfs", 0, b"size=16m") == 0


# For each kind of job: whether it runs in a container, whether it has its own /dev/shm there, and its work.
KINDS = {
    "descriptors": (False, False, lambda: train("file_descriptor")),
    "files": (False, False, lambda: train("file_system")),
    "killed": (True, False, lambda: train("file_system", during_stall=lambda: os._exit(0))),
    "container": (True, True, lambda: train("file_system")),
    "host_ipc": (True, False, lambda: train("file_system")),
    "at_limit": (False, False, hit_descriptor_limit),
}
# These start as root.
HANDOVER_KINDS = {
    "reply": reply,
    "twins": twins,
    "user_namespace": lambda: assert_job_finishes(handover("user_namespace")),
    "changed_user": lambda: assert_job_finishes(handover("changed_user")),
    "private_mount": lambda: assert_job_finishes(handover("private_mount")),
    "new_tracker": lambda: slow_worker("new_tracker"),
    "dead_tracker": lambda: slow_worker("dead_tracker"),
}


def kinds():
    """Yields one handover job after each round of the other kinds, since a handover job has to import PyTorch."""
    for handover_kind in itertools.cycle(HANDOVER_KINDS):
        yield from [*KINDS, handover_kind]


def start(kind, uid):
    if pid := os.fork():
        return pid
    try:
        signal.alarm(300)
        if kind in HANDOVER_KINDS:
            return HANDOVER_KINDS[kind]()
        in_container, own_shm, work = KINDS[kind]
        if in_container:
            enter_container(own_shm)
        os.setgid(uid)
        os.setuid(uid)
        # A change of uid clears the dumpable flag, which hides /proc/PID from its owner. An exec would set it again.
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
for uid, kind in zip(itertools.count(10_000), kinds()):
    running[start(kind, uid)] = kind
    if select.select([sys.stdin], [], [], INTERVAL_SECONDS)[0]:
        break
    reap(os.WNOHANG)
reap(0)
print(json.dumps({"finished": finished, "failed": failed}), flush=True)
