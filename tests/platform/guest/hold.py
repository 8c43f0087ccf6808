#!/usr/bin/python3
"""Holds one segment of every kind, each of a different size, until it is killed."""

import ctypes
import mmap
import os
import signal

MIB = 1 << 20
libc = ctypes.CDLL(None)
libc.mmap.restype = libc.shmat.restype = ctypes.c_void_p


def filled(descriptor: int, mib: int) -> int:
    os.posix_fallocate(descriptor, 0, mib * MIB)
    return descriptor


def torch_file(counter: int, mib: int, unlink: bool) -> int:
    path = f"/dev/shm/torch_{os.getpid()}_77_{counter}"
    descriptor = filled(os.open(path, os.O_CREAT | os.O_RDWR, 0o600), mib)
    if unlink:
        os.unlink(path)
    return descriptor


torch_file(0, 1, unlink=False)
torch_file(1, 2, unlink=True)

# Python's own mmap would keep a descriptor.
mapped_only = torch_file(2, 4, unlink=True)
libc.mmap(
    None,
    ctypes.c_size_t(4 * MIB),
    mmap.PROT_READ,
    mmap.MAP_SHARED,
    mapped_only,
    ctypes.c_long(0),
)
os.close(mapped_only)

filled(os.memfd_create("pool"), 3)
anonymous = mmap.mmap(-1, 5 * MIB)
anonymous.write(bytes(5 * MIB))
ctypes.memset(libc.shmat(libc.shmget(0, 6 * MIB, 0o600), None, 0), 1, 6 * MIB)

os.mkdir("/dev/shm/private", 0o700)
os.close(filled(os.open("/dev/shm/private/data", os.O_CREAT | os.O_RDWR, 0o600), 7))
signal.pause()
