"""Finds the lines that add to a path's containers. It reads bytecode, since no source file may be opened."""

from __future__ import annotations

import dis
import os
import time
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

from shmwarden_start import START_FOLDER
from shmwarden_walk import Path, Walk, builtin_attribute, class_members, is_library

MAX_LINES = 3
# Processor time for all holders together. It is enough for about 50,000 instructions.
MAX_SECONDS = 0.3
# The longest subscript or right-hand side of += that is followed.
MAX_INSTRUCTIONS = 60
ADDING_METHODS = {"append", "appendleft", "extend", "insert", "add", "update", "setdefault", "put", "put_nowait"}


def codes_in(value: Any, depth: int = 0) -> Iterator[CodeType]:
    """The code of a function, class or module's variables, with the functions nested in it or decorated by it."""
    kind = type(value)
    inner: list[Any] = []
    if kind is CodeType:
        yield value
        inner = list(value.co_consts)
    elif kind is FunctionType:
        inner = [value.__code__, value.__dict__.get("__wrapped__")]
    elif kind is staticmethod or kind is classmethod:
        inner = [value.__func__]
    elif depth == 0 and kind is dict:
        inner = list(value.values())
    elif depth == 0 and issubclass(kind, type):
        inner = [member for _, member in class_members(value)]
    elif depth == 1 and issubclass(kind, type):
        inner = list(builtin_attribute(type, "__dict__", value).values())
    # Deeper than any real nesting. It ends a cycle of __wrapped__.
    for each in inner if depth < 12 else []:
        yield from codes_in(each, depth + 1)


def adds_to(following: list[dis.Instruction], above: int) -> bool:
    """Whether the instructions add to the value that has `above` others on top of it on the stack."""
    for instruction in following:
        name = instruction.opname
        if above == 0 and name in ("LOAD_ATTR", "LOAD_METHOD"):
            return instruction.argval in ADDING_METHODS
        if above == 0 and name in ("COPY", "DUP_TOP"):  # As in value.count += 1.
            return False
        if name == "INPLACE_ADD" or (name == "BINARY_OP" and instruction.argrepr == "+="):
            return above > 0
        if name in ("STORE_SUBSCR", "STORE_SLICE"):
            return above == (1 if name == "STORE_SUBSCR" else 2)
        effect = dis.stack_effect(instruction.opcode, instruction.arg, jump=False)
        above += effect
        subscript = name == "BINARY_SUBSCR" or instruction.argrepr == "[]"
        if above < 0 or (above == 0 and name != "EXTENDED_ARG" and not subscript):
            return False
    return False


def uses(code: CodeType, step: str) -> Iterator[tuple[int, bool]]:
    """Each line that adds to (True) or assigns (False) the step, which is ".name" or "['key']"."""
    is_key = step.startswith("[")
    name = step[2:-2] if is_key else step[1:]
    names = code.co_consts if is_key else code.co_names + code.co_varnames + code.co_cellvars + code.co_freevars
    if not any(type(each) is str and each == name for each in names):
        return
    instructions = list(dis.get_instructions(code))
    starts = dict(dis.findlinestarts(code))
    line = code.co_firstlineno
    for index, instruction in enumerate(instructions):
        line = starts.get(instruction.offset) or line
        if ("CONST" in instruction.opname) != is_key:
            continue
        # Python 3.13 joins two instructions in one, such as STORE_FAST_LOAD_FAST.
        operands = instruction.argval if instruction.opname.count("FAST") == 2 else (instruction.argval,)
        verbs = [word for word in instruction.opname.split("_") if word in ("LOAD", "STORE")]
        for position, (verb, operand) in enumerate(zip(verbs, operands)):
            if type(operand) is str and operand == name:
                above = len(operands) - 1 - position + is_key
                if verb == "STORE" or adds_to(instructions[index + 1 : index + MAX_INSTRUCTIONS], above):
                    yield line, verb == "LOAD"


class LineFinder:
    def __init__(self, walk: Walk, scripts: list[CodeType]) -> None:
        self.deadline = time.thread_time() + MAX_SECONDS
        self.owners = walk.owners
        # Python deletes the script's __file__ before exit handlers run.
        self.script_files = [code.co_filename for code in scripts] + [
            walk.user_modules.get("__main__", {}).get("__file__")
        ]
        self.running = [(code.co_filename, line) for code, line, _ in walk.frames if not is_library(code.co_filename)]
        sources = [*(code for code, _, _ in walk.frames if not is_library(code.co_filename)), *scripts]
        self.user_code: dict[int, CodeType] = {}
        for source in [*sources, *walk.user_modules.values()]:
            if time.thread_time() < self.deadline - MAX_SECONDS / 2:
                self.user_code.update((id(code), code) for code in codes_in(source) if not is_library(code.co_filename))

    def search(self, path: Path, index: int) -> list[tuple[str, int, bool]]:
        """Uses of one step. The same name may mean something else outside its owner, so that is searched first."""
        owner = self.owners.get(path[:index])
        own = list(codes_in(owner))
        others = list(self.user_code.values())
        if type(owner) is dict:
            # A global: add the module's top level, and leave out functions that have a local of that name.
            files = self.script_files if index == 1 else [owner.get("__file__")]
            own = [code for code in others + own if code.co_filename in files]
            own = [code for code in own if path[index][1:] not in code.co_varnames]
        found: list[tuple[str, int, bool]] = []
        for codes in own, others:
            for code in codes:
                if time.thread_time() < self.deadline:
                    matches = uses(code, path[index])
                    found += [(code.co_filename, line, adds) for line, adds in matches if adds or codes is own]
            if any(adds for _, _, adds in found):
                break
        return found

    def lines(self, path: Path) -> list[dict[str, object]]:
        # What follows the last [*] is a part of each item, and does not grow. The nearest name before it is likeliest.
        end = max((index for index, step in enumerate(path) if step == "[*]"), default=len(path))
        steps = [index for index in range(end - 1, 0, -1) if path[index].startswith((".", "['"))]
        found: list[list[tuple[str, int, bool]]] = []
        for index in steps:
            # After a line that adds to log['labels'], those that add to log['loss'] are of no interest.
            settled = found and path[index + 1].startswith("['") and any(adds for _, _, adds in found[-1])
            found.append([] if settled else self.search(path, index))
        adding = [(file, line) for each in found for file, line, adds in each if adds]
        assigning = [(file, line) for each in found[:1] for file, line, _ in reversed(each) if not is_library(file)]
        # Start with a line that the user can change. If a library keeps the tensors, that is the call into it.
        first = [place for place in adding if not is_library(place[0])] or assigning or self.running[:1]
        places = [place for place in dict.fromkeys(first + adding) if not place[0].startswith("<")]
        return [{"file": os.path.join(START_FOLDER, file), "line": line} for file, line in places[:MAX_LINES]]
