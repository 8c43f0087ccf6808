"""Mounts a FUSE file system on the given folder. It stops answering when a line arrives on standard input.

Every name in it is a file of one page, except `dev`, which does not exist.
"""

import ctypes
import errno
import os
import select
import struct
import sys

LOOKUP, FORGET, GETATTR, OPEN, READ, INIT, INTERRUPT, BATCH_FORGET = 1, 2, 3, 14, 15, 26, 36, 42


def attributes(node):
    mode = 0o40755 if node == 1 else 0o100644
    return struct.pack("6Q10I", node, 4096, 8, 0, 0, 0, 0, 0, 0, mode, 1, 0, 0, 0, 4096, 0)


def answer(operation, node, argument):
    """Returns the reply's bytes, or an errno. The replies forbid caching, so every lookup reaches this function."""
    if operation == INIT:
        return struct.pack("4I2H2I2H8I", 7, 31, 0, 0, 16, 8, 4096, 1, 1, 0, *[0] * 8)
    if operation == LOOKUP:
        return errno.ENOENT if argument == b"dev\0" else struct.pack("4Q2I", 2, 0, 0, 0, 0, 0) + attributes(2)
    if operation == GETATTR:
        return struct.pack("Q2I", 0, 0, 0) + attributes(node)
    return {OPEN: bytes(16), READ: bytes(4096)}.get(operation, errno.ENOSYS)


device = os.open("/dev/fuse", os.O_RDWR)
options = f"fd={device},rootmode=40000,user_id=0,group_id=0,allow_other".encode()
assert ctypes.CDLL(None).mount(b"hung", os.fsencode(sys.argv[1]), b"fuse", 0, options) == 0
print("paused", flush=True)
while 0 not in select.select([0, device], [], [])[0]:
    request = os.read(device, 1 << 20)
    _, operation, unique, node = struct.unpack_from("2I2Q", request)
    if operation not in (FORGET, INTERRUPT, BATCH_FORGET):
        result = answer(operation, node, request[40:])
        error, body = (-result, b"") if isinstance(result, int) else (0, result)
        os.write(device, struct.pack("IiQ", 16 + len(body), error, unique) + body)
sys.stdin.readline()
print("paused", flush=True)
sys.stdin.readline()
