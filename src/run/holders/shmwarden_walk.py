"""Walks breadth-first from the job's variables to its shared tensors, and groups those by path.

It runs none of the job's code. So it reads objects through the descriptors of built-in types, and
never applies isinstance, getattr, len, hash or == to them.
"""

from __future__ import annotations

import gc
import os
import sys
import threading
import time
from bisect import bisect
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from inspect import CO_OPTIMIZED
from itertools import chain, compress, islice, repeat, starmap
from operator import is_
from types import (
    CodeType,
    FrameType,
    FunctionType,
    GetSetDescriptorType,
    MemberDescriptorType,
    ModuleType,
    TracebackType,
)
from typing import TYPE_CHECKING, Any

from shmwarden_start import FOLDER

if TYPE_CHECKING:
    # The start, end and inode of a mapping.
    Segment = tuple[int, int, bytes]
    # A label for the scope, then steps such as ".model", ".outputs", "[*]" and "['y']".
    Path = tuple[str, ...]
    Children = Iterable[tuple[str, Any]]
else:
    Segment = Path = tuple

# Processor time. It is enough for the 65,530 mappings that a process may have by default.
MAX_SECONDS = 1.0
# These bound the memory. A visited object costs 70 bytes, one in the queue 500, and a copied reference 8.
MAX_VISITED = 250_000
MAX_QUEUED = 40_000
MAX_COPIED = 2_000_000
# A container gives this many items and then waits for its next turn, so a large dataset delays nothing else.
ITEMS_PER_TURN = 16
# A larger dictionary is a collection rather than a record, and its keys are left out of the path.
MAX_NAMED_KEYS = 16
# Listing all objects stops the job for about 20 ms, and takes 16 MB, for each million.
MAX_BLOCKS_TO_LIST = 5_000_000

ATOMS = {id(kind) for kind in (type(None), bool, int, float, str, bytes, CodeType, type(len), FrameType)}
TRACE_EVENTS = {"call", "return", "c_call", "c_return", "c_exception"}
LIBRARY_FOLDERS = (os.path.dirname(os.__file__) + "/", FOLDER, "<frozen")


def is_library(file: object) -> bool:
    return type(file) is not str or file.startswith(LIBRARY_FOLDERS) or "-packages/" in file


def builtin_attribute(kind: Any, name: str, value: object) -> Any:
    return kind.__dict__[name].__get__(value)


def class_members(kind: type) -> list[tuple[str, Any]]:
    bases = builtin_attribute(type, "__mro__", kind)
    return [member for base in bases for member in builtin_attribute(type, "__dict__", base).copy().items()]


def running_frames(traceback: TracebackType | None) -> list[FrameType]:
    """The frames of the traceback, the main thread and the other threads. Each stack starts innermost."""
    frames: list[FrameType] = []
    while traceback:
        frames.insert(0, traceback.tb_frame)
        traceback = traceback.tb_next
    frame: FrameType | None
    for _, frame in sorted(sys._current_frames().items(), key=lambda item: item[0] != threading.main_thread().ident):
        while frame:
            if not frame.f_code.co_filename.startswith(FOLDER):
                frames.append(frame)
            frame = frame.f_back
    return frames


def is_trace_call(variables: dict[str, Any]) -> bool:
    """Whether these are the variables of a function given to sys.settrace or sys.setprofile. It may take *args."""
    values = chain.from_iterable(value[:4] if type(value) is tuple else [value] for value in variables.values())
    return any(type(value) is FrameType or (type(value) is str and value in TRACE_EVENTS) for value in values)


def read_locals(frame: FrameType, callee_locals: dict[str, Any]) -> dict[str, Any]:
    code = frame.f_code
    if not code.co_flags & CO_OPTIMIZED:
        return {}
    view = frame.f_locals
    variables = dict(view)
    # Before Python 3.13 the view is a copy that stays on the frame, where it would keep deleted variables alive.
    # Leave it if the job holds it, or if a debugger or profiler is about to copy it back into the frame.
    traced = frame.f_trace is not None or is_trace_call(callee_locals)
    if type(view) is dict and sys.getrefcount(view) <= 3 and not traced:
        for name in code.co_varnames + code.co_cellvars + code.co_freevars:
            view.pop(name, None)
    return variables


def all_lists() -> list[Any]:
    """Runs as one call into C: `tuple(generator)` in another thread fails if it resumes while its tuple is listed."""
    objects: list[Any] = []
    fill = map(objects.extend, starmap(gc.get_objects, [()]))
    lists = compress(objects, map(is_, map(type, objects), repeat(list)))
    found = list(chain(fill, lists, starmap(objects.clear, [()])))
    try:
        return found[1:-1]
    finally:
        found.clear()  # It contains itself.


def attributes(variables: dict[Any, Any]) -> Children:
    items = list(islice(chain(dict.items(variables)), 10_000))
    return [("." + name, value) for name, value in items if type(name) is str and not name.startswith("__")]


class Walk:
    def __init__(self, segments: list[Segment], traceback: TracebackType | None) -> None:
        self.deadline = time.thread_time() + MAX_SECONDS
        self.segments = sorted(segments)
        self.starts = [segment[0] for segment in self.segments]
        self.traced: set[Segment] = set()
        self.found: dict[Path, set[Segment]] = {}
        # The paths that lead to a segment. They go to the front of the queue.
        self.productive: set[Path] = set()
        # The class, function or module whose code is likeliest to use the next step of a path.
        self.owners: dict[Path, Any] = {}
        self.queue: deque[tuple[Path, Iterator[tuple[str, Any]]]] = deque()
        self.descriptors: dict[int, list[tuple[str, Any]]] = {}
        self.copied = 0
        self.truncated = False
        self.torch = sys.modules["torch"]
        self.array_type = getattr(sys.modules.get("numpy"), "ndarray", ())

        self.frames: list[tuple[CodeType, int, dict[str, Any]]] = []
        variables: dict[str, Any] = {}
        time.sleep(0)  # This starts a fresh 5 ms with the GIL, so that the stacks stand still while they are read.
        for frame in running_frames(traceback):
            variables = read_locals(frame, variables)
            self.frames.append((frame.f_code, frame.f_lineno, variables))
        self.user_modules: dict[str, dict[str, Any]] = {}
        self.library_modules: dict[str, dict[str, Any]] = {}
        for name, module in sys.modules.copy().items():
            if issubclass(type(module), ModuleType) and not name.startswith(("shmwarden_", "__mp_main__")):
                variables = builtin_attribute(ModuleType, "__dict__", module)
                library = name != "__main__" and is_library(variables.get("__file__"))
                (self.library_modules if library else self.user_modules)[name] = variables
        self.visited = set(map(id, chain(self.user_modules.values(), self.library_modules.values())))

    def run(self) -> bool:
        """Returns False if the walk reached a bound."""
        # PyTorch 2 can switch off __torch_function__ for one thread. Without that, subclasses are passed over.
        self.subclasses_are_safe = hasattr(self.torch._C, "DisableTorchFunctionSubclass")
        with ExitStack() as cleanup:
            # The queue refers back to the walk. That cycle would keep the job's variables alive.
            cleanup.callback(self.queue.clear)
            if self.subclasses_are_safe:
                cleanup.enter_context(self.torch._C.DisableTorchFunction())
            # The roots that give the best names come first. The next join in after so many objects without a find.
            self.add_modules(self.user_modules)
            self.add_frames(library=False)
            done = self.search(20_000)
            if not done:
                self.add_frames(library=True)
                done = self.search(20_000)
            if not done:
                self.add_modules(self.library_modules)
                done = self.search(100_000)
            if not done:
                self.add_unnamed_lists()
                self.search(sys.maxsize)
        return not self.truncated

    def add_modules(self, modules: dict[str, dict[str, Any]]) -> None:
        for name, variables in modules.items():
            path = ("module",) if name == "__main__" else ("module", name)
            self.owners[path] = variables
            self.visit_all(path, attributes(variables))

    def add_frames(self, library: bool) -> None:
        for code, _, variables in reversed(self.frames):
            if is_library(code.co_filename) == library:
                path = (f"frame {id(code)}",)
                self.owners[path] = code
                if library and "self" in variables:
                    variables[builtin_attribute(type, "__name__", type(variables["self"]))] = variables["self"]
                    del variables["self"]
                self.visit_all(path, attributes(variables))

    def add_unnamed_lists(self) -> None:
        """The result of `list(loader)` or of a comprehension has no name until it is finished."""
        if sys.getallocatedblocks() > MAX_BLOCKS_TO_LIST:
            self.truncated = True
        elif not self.truncated:
            # Shorter lists cannot hold much of what is left. get_referents skips the items that C has yet to set.
            shortest = max(4, (len(self.segments) - len(self.traced)) // MAX_NAMED_KEYS)
            lists = [
                each for each in all_lists() if shortest <= len(each) < MAX_VISITED and id(each) not in self.visited
            ]
            for each in lists[:MAX_QUEUED]:
                self.visited.add(id(each))
                self.enqueue(("unnamed", "<unnamed list>"), zip(repeat("[*]"), self.copy(gc.get_referents(each))))

    def search(self, max_misses: int) -> bool:
        """Returns True if the walk is over."""
        misses = 0
        while self.queue and misses < max_misses:
            if time.thread_time() > self.deadline or len(self.visited) > MAX_VISITED:
                self.truncated = True
                return True
            # The last few segments are mostly batches that the job has dropped meanwhile, and would cost a full walk.
            if misses > max_misses // 4 and self.nearly_done():
                return True
            path, children = self.queue.popleft()
            turn = list(islice(children, ITEMS_PER_TURN))
            if len(turn) == ITEMS_PER_TURN:
                self.enqueue(path, children)
            before = len(self.traced)
            self.visit_all(path, turn)
            misses = 0 if len(self.traced) > before else misses + len(turn)
        return self.nearly_done()

    def nearly_done(self) -> bool:
        return len(self.traced) >= 0.9 * len(self.segments)

    def enqueue(self, path: Path, children: Children) -> None:
        if path in self.productive:
            self.queue.appendleft((path, iter(children)))
        elif len(self.queue) < MAX_QUEUED:
            self.queue.append((path, iter(children)))
        else:
            self.truncated = True

    def copy(self, items: Iterable[Any]) -> list[Any]:
        """`chain` delays the iterator until C has control, so no other thread can change the container under it."""
        copied = list(islice(chain(items), min(MAX_VISITED, MAX_COPIED - self.copied)))
        self.copied += len(copied)
        return copied

    def visit_all(self, path: Path, children: Children) -> None:
        for step, value in children:
            if id(type(value)) not in ATOMS:
                with suppress(Exception):
                    self.visit((*path, step) if step else path, value)

    def visit(self, path: Path, value: Any) -> None:
        kind = type(value)
        if issubclass(kind, self.torch.Tensor):
            self.visit_tensor(path, value)
        elif issubclass(kind, self.array_type):
            self.visit_all(path, [("", builtin_attribute(self.array_type, "base", value))])
        elif id(value) in self.visited or issubclass(kind, ModuleType):
            return
        elif issubclass(kind, type):
            variables = builtin_attribute(type, "__dict__", value)
            if variables.get("__module__") in self.user_modules:
                self.visited.add(id(value))
                self.enqueue(path, attributes(variables.copy()))
        elif kind is not FunctionType or not is_library(value.__code__.co_filename):
            self.visited.add(id(value))
            self.enqueue(path, self.children(path, value))

    def children(self, path: Path, value: Any) -> Iterator[tuple[str, Any]]:
        kind = type(value)
        if id(kind) not in self.descriptors:
            self.descriptors[id(kind)] = [
                (name, member)
                for name, member in class_members(kind)
                if (type(member) is MemberDescriptorType and not name.startswith("__"))
                or (
                    name == "__dict__"
                    and (type(member) is GetSetDescriptorType or type(member) is MemberDescriptorType)
                )
            ]
        for name, descriptor in self.descriptors[id(kind)]:
            self.owners.setdefault(path, kind)
            named: Children = []
            with suppress(Exception):  # A slot may be empty.
                member = descriptor.__get__(value)
                named = attributes(member) if name == "__dict__" else [("." + name, member)]
                if name == "__dict__":
                    self.visited.add(id(member))
            yield from named
            if name == "__dict__":
                break
        if issubclass(kind, dict):
            if dict.__len__(value) > MAX_NAMED_KEYS:
                yield from zip(repeat("[*]"), self.copy(dict.values(value)))
            else:
                for key, item in self.copy(dict.items(value)):
                    yield f"[{key[:40]!r}]" if type(key) is str else "[*]", item
            return
        for base in list, tuple, deque, set, frozenset:
            if issubclass(kind, base):
                items = base.__iter__(value)
                yield from zip(repeat("[*]"), items if base in (list, tuple) else self.copy(items))
                return
        # What C code holds, as in itertools.cycle, lru_cache, closures and generators, and the attributes of the class.
        yield from zip(repeat(""), self.copy(gc.get_referents(value)))

    def visit_tensor(self, path: Path, tensor: Any) -> None:
        base = self.torch.Tensor
        if type(tensor) is not base and type(tensor) is not self.torch.nn.Parameter:
            dispatchers = [name for name, _ in class_members(type(tensor)) if name == "__torch_dispatch__"]
            # A subclass with a dispatcher of its own may have no memory, and warns when asked for its address.
            if not self.subclasses_are_safe or len(dispatchers) > 1:
                return
        if base.device.__get__(tensor).type != "cpu":
            return
        address = base.data_ptr(tensor)
        segment = self.segments[bisect(self.starts, address) - 1]
        if segment[0] <= address < segment[1]:
            if path not in self.found:
                self.productive.update(path[:end] for end in range(2, len(path) + 1))
            self.found.setdefault(path, set()).add(segment)
            self.traced.add(segment)

    def holders(self, limit: int) -> list[tuple[Path, set[Segment]]]:
        """The largest holders. A segment counts once, for the path that reaches the most."""
        left = set(self.traced)
        holders: list[tuple[Path, set[Segment]]] = []
        for path, reached in sorted(self.found.items(), key=lambda item: -len(item[1])):
            held = reached & left
            # A twentieth of the largest is little more than the loop's current batch.
            if len(held) > (len(holders[0][1]) // 20 if holders else 0):
                holders.append((path, held))
                left -= held
        return sorted(holders, key=lambda item: -len(item[1]))[:limit]
