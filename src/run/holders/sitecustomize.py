"""The entry point of `shmwarden run --find-holders`, which puts this folder first in PYTHONPATH.

Every Python that the job starts runs this file, so it keeps to syntax that Python 2 accepts.
"""

import os
import sys

MIN_PYTHON = (3, 8)

try:
    if sys.version_info >= MIN_PYTHON:
        import shmwarden_start

        shmwarden_start.wait_for_torch()
finally:
    folder = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != folder]
    # Give the name to the sitecustomize that this one hides. If there is none, `site` ignores the ImportError.
    # Python 2 clears a module's variables once nothing refers to the module.
    this_module = sys.modules.pop("sitecustomize")
    __import__("sitecustomize")
