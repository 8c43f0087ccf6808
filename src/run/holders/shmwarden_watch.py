"""Counts this process's PyTorch segments, decides when to walk, and writes the result to PID.json.

Nothing is imported or opened after start-up, since the job may have reached its descriptor limit.
"""

from __future__ import annotations

import _thread
import atexit
import json
import multiprocessing.util
import os
import re
import signal
import sys
import threading
import time
import warnings
from contextlib import suppress
from types import TracebackType

from shmwarden_lines import LineFinder
from shmwarden_start import FOLDER
from shmwarden_walk import Segment, Walk, running_frames

# A healthy loop holds a batch or two, of several tensors each.
MIN_SEGMENTS = 16
# After a failure the time does not matter, and a few large batches fill Docker's 64 MiB.
MIN_SEGMENTS_AT_EXCEPTION = 4
# A job whose threads keep failing must not pay for a walk each time.
MAX_EXCEPTION_WALKS = 3
# A loader that keeps its batches takes about a second to use 1,024 descriptors.
MIN_POLL_SECONDS = 0.1
# Rest this many times as long as a count or a walk took, so that each uses at most 1% of a core.
REST_FACTOR = 100
# Several times the longest walk. It only passes if a finalizer of the job blocks the watcher's thread.
LOCK_TIMEOUT_SECONDS = 5
# A process that uses less processor time than this within the timeout is blocked.
MIN_PROGRESS_SECONDS = 0.02
MAX_HOLDERS = 5

SEGMENT_NAME = re.compile(rb"[/:]torch_\d+_\d+[^/]*$")
FORK_WARNING = ("ignore", re.compile(r"This process .* is multi-threaded"), DeprecationWarning, None, 0)


class OpenFile:
    """A descriptor that the job may close, as daemons do, and whose number it may then use for a file of its own."""

    def __init__(self, path: str, flags: int) -> None:
        self._descriptor = os.open(path, flags, 0o600)
        self._status = os.fstat(self._descriptor)

    def descriptor(self) -> int:
        if not os.path.samestat(os.fstat(self._descriptor), self._status):
            raise OSError("the job closed this file")
        return self._descriptor


class Watcher:
    def __init__(self) -> None:
        self.files: list[OpenFile] = []
        # The code of a script is gone by the time that exit handlers run.
        self.scripts = [frame.f_code for frame in running_frames(None) if frame.f_globals.get("__name__") == "__main__"]
        self.start_in_this_process()

    def start_in_this_process(self) -> None:
        self.lock = _thread.allocate_lock()
        self.exiting = False
        self.walked_count = self.exception_walks = self.written_bytes = 0
        self.best = (0, 0)
        self.next_walk = 0.0
        while self.files:
            with suppress(OSError):
                os.close(self.files.pop().descriptor())
        with suppress(Exception):
            self.files.append(OpenFile("/proc/self/maps", os.O_RDONLY))
            self.files.append(OpenFile(f"{FOLDER}/{os.getpid()}.json", os.O_WRONLY | os.O_CREAT | os.O_TRUNC))
            # The parent reports these. A walk in each worker would also copy the pages that it touches.
            self.inherited = len(self.segments())
            # The thread inherits the mask, and so takes none of the job's signals. `threading` does not list it.
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
            try:
                _thread.start_new_thread(self.poll, ())
            finally:
                signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def segments(self) -> list[Segment]:
        # One read gives at most a page, and then waits 5 ms for the GIL. One readv fills many half pages.
        buffer = memoryview(bytearray(128 * 2048))
        parts = [buffer[start : start + 2048] for start in range(0, len(buffer), 2048)]
        text = bytearray()
        while size := os.preadv(self.files[0].descriptor(), parts, len(text)):
            text += buffer[:size]
        rows = (line.split() for line in bytes(text).splitlines() if b"rw-s" in line and SEGMENT_NAME.search(line))
        return [(int(start, 16), int(end, 16), row[4]) for row in rows for start, end in [row[0].split(b"-")]]

    def poll(self) -> None:
        cost = 0.0
        while True:
            time.sleep(max(MIN_POLL_SECONDS, REST_FACTOR * cost))
            with suppress(BaseException), self.lock:
                started = time.thread_time()
                segments = self.segments()
                cost = time.thread_time() - started
                count = len(segments)
                due = count >= 2 * self.walked_count or (count > self.best[0] and time.monotonic() > self.next_walk)
                if due and count >= self.inherited + MIN_SEGMENTS:
                    self.report(segments, None)

    def wait_for_lock(self) -> bool:
        """A walk is bounded in processor time, and takes far longer on a busy node. So wait while the process runs."""
        started = latest = time.process_time()
        while not self.lock.acquire(timeout=LOCK_TIMEOUT_SECONDS):
            previous, latest = latest, time.process_time()
            if latest - previous < MIN_PROGRESS_SECONDS or latest - started > LOCK_TIMEOUT_SECONDS:
                return False
        return True

    def at_exception(self, traceback: TracebackType | None) -> None:
        allowed = not self.exiting and self.exception_walks < MAX_EXCEPTION_WALKS
        if allowed and self.wait_for_lock():
            try:
                self.exception_walks += self.report_now(traceback)
            finally:
                self.lock.release()

    def at_exit(self) -> None:
        # The lock stays taken: a thread that is inside PyTorch when the interpreter shuts down aborts the process.
        if not self.exiting and self.wait_for_lock():
            self.exiting = True
            self.report_now(sys.exc_info()[2] or getattr(sys, "last_traceback", None))

    def report_now(self, traceback: TracebackType | None) -> bool:
        with suppress(Exception):
            segments = self.segments()
            minimum = MIN_SEGMENTS_AT_EXCEPTION if traceback else MIN_SEGMENTS
            if len(segments) >= max(self.best[0], self.inherited + minimum):
                self.report(segments, traceback)
                return True
        return False

    def report(self, segments: list[Segment], traceback: TracebackType | None) -> None:
        self.walked_count = len(segments)
        started = time.thread_time()
        try:
            walk = Walk(segments, traceback or getattr(sys, "last_traceback", None))
            complete = walk.run()
            # The job may have dropped a batch since the count.
            untraced = len(set(segments).intersection(self.segments()) - walk.traced)
            finder = LineFinder(walk, self.scripts)
            holders = [
                {
                    "path": "".join(path[1:]).lstrip("."),
                    "tensors": len(held),
                    "bytes": sum(end - start for start, end, _ in held),
                    "lines": finder.lines(path),
                }
                for path, held in walk.holders(MAX_HOLDERS)
            ]
        finally:
            self.next_walk = time.monotonic() + REST_FACTOR * (time.thread_time() - started)
        tensors = len(walk.traced) + untraced
        if tensors >= MIN_SEGMENTS_AT_EXCEPTION and (tensors, -untraced) >= self.best:
            self.best = (tensors, -untraced)
            result = {"pid": os.getpid(), "tensors": tensors, "untraced": untraced, "complete": complete}
            # One write that covers the previous result, so that the file never holds parts of two.
            text = json.dumps({**result, "holders": holders}).ljust(self.written_bytes)
            self.written_bytes = os.pwrite(self.files[1].descriptor(), text.encode(), 0)


def hide_fork_warning() -> None:
    """Python 3.12 warns at a fork with threads. Hide that if the watcher's is the only one: its child starts afresh.

    `filterwarnings` would make Python show again the warnings that it shows only once.
    """
    with suppress(Exception):
        others = [entry for entry in warnings.filters if entry is not FORK_WARNING]
        warnings.filters[:] = [FORK_WARNING, *others] if threading.active_count() == 1 else others  # type: ignore[index]


def start() -> None:
    # Only the GIL makes it safe to read the variables of another thread.
    if not getattr(sys, "_is_gil_enabled", lambda: True)():
        return
    watcher = Watcher()
    previous_hook = threading.excepthook

    def thread_failed(arguments: threading.ExceptHookArgs) -> None:
        watcher.at_exception(arguments.exc_traceback)
        previous_hook(arguments)

    threading.excepthook = thread_failed
    # This also covers an exception in the main thread, whose frames stay in sys.last_traceback.
    atexit.register(watcher.at_exit)
    # The forked children of multiprocessing run its finalizers, but not their parent's exit handlers.
    multiprocessing.util.register_after_fork(
        watcher, lambda _: multiprocessing.util.Finalize(None, watcher.at_exit, exitpriority=100)
    )
    os.register_at_fork(after_in_child=watcher.start_in_this_process)
    if sys.version_info >= (3, 12):
        os.register_at_fork(before=hide_fork_warning)
