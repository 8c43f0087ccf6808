"""Builds a node with every way to hold a segment, and fails unless both probes agree on it.

The argument is the shmwarden binary. It runs in a sandbox and in the guests, whose kernels differ.
"""

import ctypes
import json
import mmap
import os
import random
import resource
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

PAGE = mmap.PAGESIZE
CLONE_NEWNS, CLONE_NEWIPC, CLONE_NEWPID = 0x20000, 0x8000000, 0x20000000
libc = ctypes.CDLL(None, use_errno=True)
libc.mmap.restype = libc.shmat.restype = ctypes.c_void_p
libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
built, report_built = os.pipe()


def create(name, pages=1, size=None):
    fd = os.open(b"/dev/shm/" + os.fsencode(name), os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
    os.write(fd, b"x" * PAGE * pages)
    os.ftruncate(fd, size or PAGE * pages)
    return fd


def unlinked(name, **options):
    fd = create(name, **options)
    os.unlink(b"/dev/shm/" + os.fsencode(name))
    return fd


def map_only(fd, flags=mmap.MAP_SHARED):
    address = libc.mmap(None, PAGE, mmap.PROT_READ, flags, fd, 0)
    os.close(fd)
    return address


def attach_sysv():
    segment = libc.shmget(0, 2 * PAGE, 0o600)
    ctypes.memset(libc.shmat(segment, None, 0), 1, PAGE)
    return segment


def files():
    create("open", pages=2)
    map_only(create("mapped"))
    map_only(create("mapped privately"), mmap.MAP_PRIVATE)
    os.close(create("nobody's"))
    os.close(create("by path"))
    os.open("/dev/shm/by path", os.O_PATH)
    os.dup2(unlinked("sparse", size=1 << 40), 900)
    for name in (b"a\nb", b"a\\012b", b'\xff\x1b"', b"x (deleted)", b"SYSV00000000", b"n" * 250):
        unlinked(name + b"1")
        map_only(unlinked(name))
    os.makedirs("/dev/shm/outer/inner")
    map_only(unlinked("outer/inner/deep"))
    os.open("/dev/shm/outer", os.O_RDONLY)
    map_only(create("first name"))
    os.link("/dev/shm/first name", "/dev/shm/second name")
    os.unlink("/dev/shm/first name")
    os.write(os.open("/dev/shm", os.O_TMPFILE | os.O_RDWR), b"x")


def nameless():
    os.write(os.memfd_create("SYSV00000000"), b"x")
    only_mapped = os.memfd_create("arena")
    os.write(only_mapped, b"x")
    map_only(only_mapped)
    ctypes.memset(libc.mmap(None, 3 * PAGE, 3, mmap.MAP_SHARED | mmap.MAP_ANONYMOUS, -1, 0), 1, 2 * PAGE)
    attach_sysv()
    libc.shmctl(attach_sysv(), 0, None)


def thousands():
    """More records than one read of an iterator returns, in a tree of mappings that has grown and shrunk."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (2000, 3000))
    resource.setrlimit(resource.RLIMIT_AS, (1 << 40, 1 << 40))
    fds = [unlinked(f"batch_{number}", pages=0, size=PAGE) for number in range(40)]
    choose = random.Random(1)
    addresses = [libc.mmap(None, PAGE, 1, mmap.MAP_SHARED, choose.choice(fds), 0) for _ in range(4000)]
    for address in choose.sample(addresses, 1500):
        libc.munmap(address, PAGE)
    for _ in range(1500):
        os.dup(choose.choice(fds))
    # A child that shares most descriptors, but has others under some of the same numbers.
    if not os.fork():
        for number in (fds[7], 1000, 1500):
            os.dup2(unlinked(f"own_{number}"), number)
        os.close(1200)


def large_table():
    """Descriptors at both sides of each boundary at which the BPF program splits its count."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    fd = unlinked("in a large table")
    for number in (63, 64, 1023, 1024, 32767, 32768, 70000):
        os.dup2(fd, min(number, hard - 1))


def another_user():
    os.setuid(1234)
    libc.prctl(15, b"a) \xff\n(b", 0, 0, 0)
    map_only(create("theirs"))
    threading.Thread(target=signal.pause).start()


def container():
    assert libc.unshare(CLONE_NEWNS | CLONE_NEWIPC | CLONE_NEWPID) == 0
    if os.fork():
        signal.pause()
    # The first process of a namespace gets only the signals that it has a handler for.
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    subprocess.run("mount --make-rprivate / && mount -t tmpfs -o size=1m shm /dev/shm", shell=True, check=True)
    map_only(unlinked("inside"))
    attach_sysv()


def library():
    """A file without a holder is kept while the process in its name maps PyTorch's library."""
    path = os.path.join(tempfile.mkdtemp(dir=os.environ.get("SHMWARDEN_TEST_SCRATCH")), "libc10.so")
    shutil.copy("/bin/true", path)
    map_only(os.open(path, os.O_RDONLY), mmap.MAP_PRIVATE)
    os.close(create(f"torch_{os.getpid()}_1_1"))


def no_main_thread():
    map_only(unlinked("no main thread, mapped"))
    unlinked("no main thread, open")

    def report_once_alone():
        while ") Z" not in Path("/proc/self/stat").read_text():
            time.sleep(0.01)
        os.write(report_built, b".")
        signal.pause()

    threading.Thread(target=report_once_alone).start()
    libc.syscall({"x86_64": 60, "aarch64": 93}[os.uname().machine], 0)


def zombie():
    if not os.fork():
        os._exit(0)
    os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOWAIT)


def build():
    roles = [files, nameless, thousands, large_table, another_user, container, library, no_main_thread, zombie]
    for role in roles:
        if not os.fork():
            try:
                role()
            except BaseException:
                os.write(report_built, b"!")
                raise
            os.close(1)
            os.write(report_built, b".")
            signal.pause()
    # `thousands` reports twice.
    assert all(os.read(built, 1) == b"." for _ in range(len(roles) + 1))


def view(probe):
    """The commands' output for the processes built here, without the fields that change with time."""

    def listed(command, key):
        result = json.loads(subprocess.check_output([sys.argv[1], command, "--json", "--probe", probe]))
        return result[key]

    def steady(entry):
        return {key: value for key, value in entry.items() if key not in ("age_seconds", "reason")}

    def is_ours(process):
        try:
            return process["pid"] != os.getpid() and os.getpgid(process["pid"]) == os.getpid()
        except ProcessLookupError:
            return False

    entries = listed("ls", "segments") + list(filter(is_ours, listed("ps", "processes")))
    return [steady(entry) for entry in entries]


if os.getpgrp() != os.getpid():
    os.setpgid(0, 0)
build()
from_proc, from_bpf = view("procfs"), view("bpf")
signal.signal(signal.SIGTERM, signal.SIG_IGN)
os.killpg(0, signal.SIGTERM)

differences = [("only /proc", entry) for entry in from_proc if entry not in from_bpf]
differences += [("only BPF", entry) for entry in from_bpf if entry not in from_proc]
assert not differences and len(from_proc) == len(from_bpf), "\n".join(map(str, differences))

named = {entry.get("name"): entry for entry in from_bpf}
assert {entry.get("kind") for entry in from_bpf} >= {"named", "unlinked", "memfd", "sysv", "anonymous"}
assert (named["sparse"]["size_bytes"], named["sparse"]["allocated_bytes"]) == (1 << 40, PAGE)
for name in (
    "outer/inner/deep",
    "a\nb",
    "second name",
    "by path",
    "inside",
    "no main thread, mapped",
    "no main thread, open",
):
    assert len(named[name]["holders"]) == 1, named[name]
assert [len(named[name]["holders"]) for name in ("batch_7", "own_1000")] == [2, 1]
assert sum(entry.get("shm_mappings", 0) >= 2500 and entry["open_fds"] > 1540 for entry in from_bpf) == 2
print(f"both probes agree on {len(from_bpf)} segments and processes")
