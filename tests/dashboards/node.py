"""Runs one node of a fleet: a real agent and the node's jobs.

Usage, in a sandbox of the node's own: node.py BINARY NAME PORT
"""

import ctypes
import itertools
import os
import pathlib
import resource
import subprocess
import sys
import time

MIB = 1 << 20
# How long the jobs run before the dashboards are drawn. The growing jobs would fail some minutes later.
SECONDS = 240
# The uid 54321 has no name, so its label is a number.
USERS = {"ada": 1001, "ben": 1002, "cho": 1003, "dev": 1004, "54321": 54321}
CLONE_NEWNS, PR_SET_NAME = 0x20000, 15

libc = ctypes.CDLL(None, use_errno=True)
serial = itertools.count()


def create(name, size):
    fd = os.open(f"/dev/shm/{name}", os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
    os.posix_fallocate(fd, 0, size)
    return fd


def torch_name():
    return f"torch_{os.getpid()}_3141592653_{next(serial)}"


def batch(size):
    """A deleted file that is still open, as PyTorch makes for each tensor."""
    name = torch_name()
    fd = create(name, size)
    os.unlink(f"/dev/shm/{name}")
    return fd


def steps(count):
    """Yields `count` times in SECONDS, and then goes on at that rate. A busy machine does not change the rate."""
    start = time.monotonic()
    for step in itertools.count():
        time.sleep(max(0, start + step * SECONDS / count - time.monotonic()))
        yield step


def load_batches():
    while True:
        batches = [batch(4 * MIB) for _ in range(6)]
        for fd in batches:
            time.sleep(0.5)
            os.close(fd)


def hold(mib):
    batch(int(mib * MIB))
    time.sleep(3600)


def stage(mib):
    fd = create("shards.tar", 1)
    for step in steps(SECONDS):
        os.posix_fallocate(fd, 0, (step + 1) * mib * MIB // SECONDS)


def keep_batches(count, size):
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
    for _ in steps(count):
        batch(size)


def crash(mib, after):
    """Leaves PyTorch's files behind. The agent has the time to see who created them."""
    time.sleep(after - 20)
    for _ in range(mib // 4):
        create(torch_name(), 4 * MIB)
    time.sleep(20)


def leave(name, mib):
    create(name, mib * MIB)


def fill():
    time.sleep(60)
    try:
        for number in itertools.count():
            create(f"shard-{number}.bin", MIB)
    except OSError:
        time.sleep(10)


def start(user, command, job, *arguments, own_shm=None):
    if os.fork():
        return
    if own_shm:
        assert libc.unshare(CLONE_NEWNS) == 0
        mount_shm(own_shm)
    os.setgid(USERS[user])
    os.setuid(USERS[user])
    libc.prctl(PR_SET_NAME, command.encode(), 0, 0, 0)
    job(*arguments)
    os._exit(0)


def mount_shm(size):
    subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={size}", "shm", "/dev/shm"], check=True)


def start_jobs(name):
    match name:
        case "gpu-01":
            start("ada", "train.py", load_batches)
            start("ben", "raylet", hold, 30.4, own_shm="32m")
            start("cho", "serve.py", hold, 20, own_shm="16g")
        case "gpu-02":
            start("dev", "train.py", load_batches, own_shm="128m")
            start("54321", "rsync", stage, 110)
        case "gpu-11":
            start("ada", "train.py", keep_batches, 200, 640 << 10)
            start("ben", "raylet", hold, 30.4, own_shm="32m")
            start("cho", "serve.py", hold, 20, own_shm="16g")
            start("54321", "eval.py", crash, 48, 70)
        case "gpu-12":
            start("cho", "finetune.py", keep_batches, 110, 4096, own_shm="64m")
            start("dev", "pretrain.py", crash, 80, 70)
            start("dev", "pretrain.py", crash, 60, 140)
            start("ada", "sweep.py", crash, 12, 100)
            start("ben", "python3", leave, "psm_0a1b2c3d", 40)
        case "gpu-13":
            start("ben", "unpack.py", fill)


def main(binary, name, port):
    subprocess.run(["mount", "-o", f"remount,size={'64m' if name == 'gpu-13' else '256m'}", "/dev/shm"], check=True)
    mode = "enforce" if name == "gpu-12" else "dry-run"
    config = pathlib.Path("/run/config.toml")
    config.write_text(f'[gc]\nmode = "{mode}"\nmin_age = "10s"\npressure_min_age = "10s"\ninterval = "5s"\n')
    options = [f"--config={config}", "--probe=procfs", f"--web.listen-address=127.0.0.1:{port}"]
    folders = {"STATE_DIRECTORY": "/run/state", "RUNTIME_DIRECTORY": "/run/shmwarden"}
    agent = subprocess.Popen([binary, "serve", *options], env=os.environ | folders)
    start_jobs(name)
    # Reap the jobs until the agent ends.
    while os.wait()[0] != agent.pid:
        pass


if __name__ == "__main__":
    main(*sys.argv[1:])
