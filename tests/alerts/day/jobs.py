"""The jobs of a day. `jobs.py NAME SEED FOLDER` runs one, and prints when it failed, or null if it did not.

A job has a shape, which gives the fraction of its limit that it uses at each time, and a way to use that much.
"""

import ctypes
import json
import math
import mmap
import os
import random
import resource
import signal
import sys
import time

# No job runs longer.
SECONDS = 340
FD_LIMIT = 1024


class Segments:
    """Segments of a 200th of the mount, open and mapped. By default they are PyTorch's tensors."""

    def __init__(self, folder, name="torch_{pid}_1_{number}", unlink=True):
        self.folder, self.name, self.unlink, self.held, self.number = folder, name, unlink, [], 0
        self.count, self.size = 200, mount_size(folder) // 200 // 4096 * 4096 + 4096

    def use(self, fraction):
        del self.held[round(fraction * self.count) :]
        while len(self.held) < round(fraction * self.count):
            self.number += 1
            path = f"{self.folder}/{self.name.format(pid=os.getpid(), number=self.number)}"
            with open(path, "xb+", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
                if self.unlink:
                    os.unlink(path)
                os.posix_fallocate(file.fileno(), 0, self.size)
                self.held.append(mmap.mmap(file.fileno(), self.size))


def small_tensors(folder):
    segments = Segments(folder)
    segments.count, segments.size = FD_LIMIT, 4096
    return segments


class Mappings:
    def __init__(self, folder):
        self.file = os.open(f"{folder}/torch_{os.getpid()}_1_0", os.O_CREAT | os.O_RDWR, 0o600)
        with open("/proc/sys/vm/max_map_count") as limit:
            self.count, self.limit, self.libc = 0, int(limit.read()), ctypes.CDLL(None)

    def use(self, fraction):
        while self.count < fraction * self.limit:
            self.count += 1
            if self.libc.mmap(None, 4096, mmap.PROT_READ, mmap.MAP_SHARED, self.file, 0) == -1:
                os._exit(report(time.time()))


class Pipes:
    def __init__(self, _folder):
        self.pipes = []

    def use(self, fraction):
        while 2 * len(self.pipes) + 8 < fraction * FD_LIMIT:
            self.pipes.append(os.pipe())


class Shards:
    """Files of a data set, written and closed one after another."""

    def __init__(self, folder, count):
        self.folder, self.count, self.written = folder, count, 0

    def use(self, fraction):
        while self.written < int(fraction * self.count):
            with open(f"{self.folder}/shard-{self.written}.tar", "wb") as shard:
                shard.write(bytes(mount_size(self.folder) // self.count + 4096))
            self.written += 1
        while self.written > fraction * self.count:
            self.written -= 1
            os.unlink(f"{self.folder}/shard-{self.written}.tar")


class OneFile:
    """An open file. With `size`, its size is set first and it is mapped."""

    def __init__(self, folder, size=0):
        self.file, self.mount_size = os.open(f"{folder}/store", os.O_CREAT | os.O_RDWR), mount_size(folder)
        os.ftruncate(self.file, int(size * self.mount_size))
        self.mapping = size and mmap.mmap(self.file, 0)

    def use(self, fraction):
        os.posix_fallocate(self.file, 0, max(1, int(fraction * self.mount_size)))


class CrashLoop:
    """Each child creates tensors with names, and is killed."""

    def __init__(self, folder):
        self.folder, self.used = folder, 0

    def use(self, fraction):
        if fraction > self.used:
            if os.fork() == 0:
                try:
                    Segments(self.folder, unlink=False).use(fraction - self.used)
                    os.kill(os.getpid(), signal.SIGKILL)
                finally:
                    os._exit(1)
            self.used = fraction
            if os.WIFEXITED(os.wait()[1]):
                raise OSError("the mount is full")


def mount_size(folder):
    totals = os.statvfs(folder)
    return totals.f_blocks * totals.f_bsize


def ramp(top, seconds):
    return lambda t: top * min(t / seconds, 1)


def steps(seconds, period):
    count = math.ceil(seconds / period)
    return lambda t: math.ceil(t / period) / (count + 0.5)


def teeth(low, high, period):
    return lambda t: low + (high - low) * (t / period % 1)


def parts_of(name, between, folder):
    """The job's ways to use its limit, each with its shape. `between` draws a number."""
    lasts, quick, shards = between(120, 300), between(120, 150), int(between(15, 50))
    period, top = between(6, 20), between(0.7, 0.92)
    match name:
        case "a store at 95%":
            return [(OneFile(folder, 0.95), lambda _: 0.95)]
        case "a pool of pipes at 95%":
            return [(Pipes(folder), lambda _: 0.95)]
        case "a file whose size is set first":
            return [(OneFile(folder, top), ramp(top, quick))]
        case "one file that is copied":
            return [(OneFile(folder), ramp(top, quick))]
        case "shards":
            return [(Shards(folder, shards), ramp(top, quick))]
        case "shards on a shared mount":
            return [(Shards(folder, shards), ramp(between(0.6, 0.75), quick))]
        case "arrays that stay mapped, on a shared mount":
            return [(Segments(folder, "part-{number}.npy", unlink=False), ramp(between(0.6, 0.75), quick))]
        case "shards that are then removed":
            return [(Shards(folder, shards), lambda t: ramp(top, quick)(t) * (t < quick + 30))]
        case "a sawtooth" | "a sawtooth on a shared mount":
            return [(Segments(folder), teeth(0.2, top, period))]
        case "bursts":
            every, length = between(40, 90), between(3, 15)
            return [(Segments(folder), lambda t: top if t % every > every - length else 0.25)]
        case "steady":
            return [(Segments(folder), lambda t: t / lasts)]
        case "steady, in two minutes":
            return [(Segments(folder), lambda t: t / 121)]
        case "in 40 s":
            return [(Segments(folder), lambda t: t / 40)]
        case "in steps":
            return [(Segments(folder), steps(max(lasts, 140), period))]
        case "speeding up":
            return [(Segments(folder), lambda t: (t / lasts) ** 2)]
        case "beneath a sawtooth":
            height = between(0.1, 0.4)
            return [(Segments(folder), lambda t: (1 - height) * t / lasts + teeth(0, height, period * 0.75)(t))]
        case "above a store":
            store = between(0.4, 0.8)
            return [(OneFile(folder, store), lambda _: store), (Segments(folder), lambda t: (1 - store) * t / lasts)]
        case "after staging":
            staging = ramp(between(0.6, 0.8), 100)
            staged = (Shards(folder, shards), lambda t: staging(t) * (t < 120))
            return [staged, (Segments(folder), lambda t: max(t - 135, 0) / quick)]
        case "a crash loop on a shared mount":
            return [(CrashLoop(folder), steps(max(lasts, 140), period))]
        case "of descriptors":
            return [(small_tensors(folder), lambda t: t / lasts)]
        case "of mappings":
            return [(Mappings(folder), lambda t: t / lasts)]
        case "shards that overfill a shared mount":
            return [(Shards(folder, shards), lambda t: t / lasts)]
        case "closed files of an unknown program":
            return [(Shards(folder, 200), lambda t: t / lasts)]
        case "a leak by an unknown program":
            return [(Segments(folder, "cache-{number}", unlink=False), lambda t: t / lasts)]


def report(failed_at):
    print(json.dumps(failed_at), flush=True)
    return 0


def main():
    name, seed, folder = sys.argv[1:]
    resource.setrlimit(resource.RLIMIT_NOFILE, (FD_LIMIT, FD_LIMIT))
    numbers = random.Random(f"{name} {seed}")
    parts = parts_of(name, numbers.uniform, folder)
    idle = numbers.uniform(5, 25)
    time.sleep(idle)
    began = time.monotonic()
    try:
        while (seconds := time.monotonic() - began) < SECONDS - idle:
            for way, shape in parts:
                way.use(shape(seconds))
            time.sleep(0.25)
    except OSError:
        report(time.time())
    else:
        report(None)


if __name__ == "__main__":
    main()
