"""A job that fills /dev/shm until the kernel kills it. The argument is a list of these words, with commas between:

named, unlinked    the kind of file
kill               send SIGKILL to the job instead
no-watcher         first kill the watcher
late-no-watcher    kill the watcher once it has measured a part of the file
workers            beside a file of 64 MiB, let two children in turn run out of memory, and exit with status 1
"""

import os
import signal
import sys
import time
from pathlib import Path

WORDS = sys.argv[1].split(",")


def watcher_pid() -> int:
    cgroup = Path("/proc/self/cgroup").read_text().strip().removeprefix("0::")
    pids = Path(f"/sys/fs/cgroup{cgroup}/cgroup.procs").read_text().split()
    return next(int(pid) for pid in pids if Path(f"/proc/{pid}/comm").read_text() == "shmwarden-watch\n")


def wait_for_samples(pid: int, count: int) -> None:
    """The watcher sleeps between samples, and measures the cgroup at least once a second."""
    for _ in range(count):
        time.sleep(1)
        while "poll" not in Path(f"/proc/{pid}/wchan").read_text():
            time.sleep(0.01)


def kill_watcher() -> None:
    pid = watcher_pid()
    wait_for_samples(pid, 3)
    os.kill(pid, signal.SIGKILL)


def attract_oom_killer() -> None:
    """The OOM killer would pick a real job anyway, which is far larger than shmwarden."""
    Path("/proc/self/oom_score_adj").write_text("1000")


def fill(segment: int) -> None:
    attract_oom_killer()
    while True:
        os.write(segment, bytes(1 << 20))
        time.sleep(0.05)


if "no-watcher" in WORDS:
    kill_watcher()
if "kill" in WORDS:
    os.kill(os.getpid(), signal.SIGKILL)
if "named" in WORDS:
    segment = os.open("/dev/shm/filled", os.O_CREAT | os.O_RDWR)
else:
    segment = os.open("/dev/shm", os.O_TMPFILE | os.O_RDWR)
if "late-no-watcher" in WORDS:
    os.posix_fallocate(segment, 0, 64 << 20)
    kill_watcher()
if "workers" not in WORDS:
    fill(segment)
for _ in range(2):
    if os.fork() == 0:
        os.posix_fallocate(segment, 0, 64 << 20)
        attract_oom_killer()
        private = []
        while True:
            private.append(b"x" * (1 << 20))
    os.wait()
sys.exit(1)
