#!/usr/bin/python3
"""Imitates a PyTorch job, since the guest has no PyTorch. It keeps a torch_shm_manager busy, and maps one tensor."""

import ctypes
import mmap
import os
import socket
import tempfile
import time

libc = ctypes.CDLL(None)
folder = tempfile.mkdtemp()
server = socket.socket(socket.AF_UNIX)
server.bind(f"{folder}/manager.sock")
server.listen()
if os.fork() == 0:
    libc.prctl(15, b"torch_shm_manager", 0, 0, 0)
    client, _ = server.accept()
    while client.recv(1):
        pass
    os._exit(0)
server.close()
manager = socket.socket(socket.AF_UNIX)
manager.connect(f"{folder}/manager.sock")
time.sleep(1)

for path in [f"{folder}/libc10.so", f"/dev/shm/torch_{os.getpid()}_88_0"]:
    descriptor = os.open(path, os.O_CREAT | os.O_RDWR, 0o600)
    os.ftruncate(descriptor, mmap.PAGESIZE)
    # Python's own mmap would keep a descriptor.
    libc.mmap(None, ctypes.c_size_t(mmap.PAGESIZE), mmap.PROT_READ, mmap.MAP_SHARED, descriptor, ctypes.c_long(0))
    os.close(descriptor)
while manager.send(b"x"):
    time.sleep(0.2)
