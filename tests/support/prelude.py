"""Helpers for the short scripts that tests run."""

import ctypes
import mmap
import os
import sys

PAGE = mmap.PAGESIZE
libc = ctypes.CDLL(None, use_errno=True)
libc.mmap.restype = libc.shmat.restype = ctypes.c_void_p
libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]


def pause():
    """Waits until the test calls Job::resume or Job::step."""
    print("paused", flush=True)
    if not sys.stdin.readline():
        os._exit(0)


def create(name, pages=1):
    """Makes a file in /dev/shm and returns its descriptor."""
    fd = os.open(os.path.join(b"/dev/shm", os.fsencode(name)), os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
    os.write(fd, b"x" * PAGE * pages)
    return fd


def create_leftover(name):
    """Like create, but with the content of a PyTorch or NCCL file."""
    fd, count = create(name, 0), (1).to_bytes(4, sys.byteorder)
    os.write(fd, count + bytes(PAGE - 12) + count)
    return fd


def map_fd(fd, pages=1):
    """Maps a file. Python's own mmap would keep a second descriptor."""
    address = libc.mmap(None, PAGE * pages, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED, fd, 0)
    if address == ctypes.c_void_p(-1).value:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return address


def rename_self(command):
    """Sets the name in /proc/PID/comm, with PR_SET_NAME."""
    libc.prctl(15, os.fsencode(command), 0, 0, 0)
