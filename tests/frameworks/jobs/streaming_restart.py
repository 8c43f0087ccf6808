"""Reads a local dataset. With the argument `killed`, it ends as a job does at its time limit."""

import os
import signal
import sys

from streaming import MDSWriter, StreamingDataset

if not os.path.exists("shards"):
    with MDSWriter(out="shards", columns={"number": "int"}) as writer:
        for number in range(100):
            writer.write({"number": number})

dataset = StreamingDataset(remote="shards", local="cache", batch_size=1)
assert sum(1 for _ in dataset) == 100
if "killed" in sys.argv:
    os.killpg(0, signal.SIGKILL)  # Also the resource tracker, which would clean up.
