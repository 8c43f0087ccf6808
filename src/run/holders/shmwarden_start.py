"""Starts the watcher when the job imports PyTorch. Other Python programs get no thread, file or further import."""

from __future__ import annotations

import os
import sys
from importlib.machinery import ModuleSpec, PathFinder

FOLDER = os.path.dirname(os.path.abspath(__file__))
# Python 3.8 names the script relative to this.
START_FOLDER = os.path.realpath("/proc/self/cwd")


class Finder:
    """Sees each import, and finds the modules of this folder, which is no longer in sys.path."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        # `import torch` reaches this module late, when it has loaded the standard modules that the watcher needs.
        if name == "torch.multiprocessing.reductions" and "shmwarden_watch" not in sys.modules:
            try:
                __import__("shmwarden_watch").start()
            except Exception:  # noqa: BLE001 - the job must go on without the watcher.
                return None
        return PathFinder.find_spec(name, [FOLDER]) if name.startswith("shmwarden_") else None


def wait_for_torch() -> None:
    sys.meta_path.insert(0, Finder())
