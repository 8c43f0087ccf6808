"""For each line of input, runs a DataLoader for that many seconds and prints its batches per second."""

import sys
import time

import torch  # type: ignore[import-not-found]


class Images:
    def __len__(self) -> int:
        return 10_000_000

    def __getitem__(self, index: int) -> "torch.Tensor":
        return torch.rand(3, 64, 64)


torch.set_num_threads(1)
batches = iter(torch.utils.data.DataLoader(Images(), batch_size=32, num_workers=2))
for _ in range(100):
    next(batches)
print("ready", flush=True)

for line in sys.stdin:
    start, count = time.monotonic(), 0
    while time.monotonic() < start + float(line):
        next(batches).sum()
        count += 1
    print(count / (time.monotonic() - start), flush=True)
