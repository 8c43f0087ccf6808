"""Helpers for tests that act as a job's launcher. The job can call them too."""

import ctypes
import fcntl
import os
import pty
import socket
import struct
import subprocess
import sys
import termios
import time
from signal import *

LINE = b"x" * 99 + b"\n"


def start(code, wrapper=(), **options):
    """Starts Python code as a process group of its own, under `run` if $RUN is set."""
    for name in os.listdir():
        os.unlink(name)
    command = [*wrapper, *os.environ["RUN"].split(), sys.executable, "-uc", os.environ["PRELUDE"] + code]
    return subprocess.Popen(command, **{"preexec_fn": os.setpgrp, **options})


def control_terminal():
    """As `preexec_fn`, starts a session that has standard error as its controlling terminal."""
    os.setsid()
    fcntl.ioctl(2, termios.TIOCSCTTY, 0)


def enable_report():
    """Makes `run` write its report where the test reads it."""
    os.environ["RUN"] = os.environ["RUN"].replace("run --", "run --report ../report.json --")


def until(check):
    deadline = time.monotonic() + 60
    while not (result := check()):
        assert time.monotonic() < deadline, f"gave up at line {check.__code__.co_firstlineno}"
        time.sleep(0.01)
    return result


def publish(name, value=""):
    """Writes a value to a file, for another process to read with `wait_for`."""
    with open(f"{name}.new", "w") as file:
        file.write(str(value))
    os.rename(f"{name}.new", name)


def wait_for(name):
    """Waits for a published value, and returns it."""
    until(lambda: os.path.exists(name))
    with open(name) as file:
        return file.read()


def state(pid):
    """The state letter in /proc/PID/stat. A process that is gone also gives "Z"."""
    try:
        with open(f"/proc/{pid}/stat") as file:
            return file.read().rsplit(") ")[-1][0]
    except OSError:
        return "Z"


def descendants(pid):
    children = subprocess.run(["pgrep", "-P", str(pid)], check=False, stdout=subprocess.PIPE).stdout.split()
    return [found for child in map(int, children) for found in [child, *descendants(child)]]


def flood():
    """Prints forever, and keeps the count of finished writes in a file."""
    counter = os.open("count", os.O_CREAT | os.O_WRONLY)
    publish("pid", os.getpid())
    for count in range(1, sys.maxsize):
        os.write(1, LINE)
        os.pwrite(counter, b"%12d" % count, 0)


def lines_written():
    return int(wait_for("count") or 0)


def wait_until_blocked():
    """Waits until a job that runs `flood` is blocked in a write."""
    pid = wait_for("pid")

    def is_blocked():
        before = lines_written()
        time.sleep(0.3)
        return 0 < before == lines_written() and state(pid) == "S"

    until(is_blocked)


def channel(kind):
    """The reading and the writing end of a pipe, a socket or a terminal."""
    if kind == "socket":
        return [end.detach() for end in socket.socketpair()]
    if kind == "read-write pipe":
        reader, writer = os.pipe()
        both = os.open(f"/proc/self/fd/{writer}", os.O_RDWR)
        os.close(writer)
        return reader, both
    return pty.openpty() if kind == "terminal" else os.pipe()


def unread(fd):
    return struct.unpack("i", fcntl.ioctl(fd, termios.FIONREAD, bytes(4)))[0]


def read_to_end(fd):
    chunks = []
    try:
        while chunk := os.read(fd, 1 << 16):
            chunks.append(chunk)
    except OSError:
        pass  # A terminal ends with EIO.
    os.close(fd)
    return b"".join(chunks)


def set_parent_death_signal(number):
    ctypes.CDLL(None).prctl(1, number)
