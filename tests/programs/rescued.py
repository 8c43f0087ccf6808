"""A loop over batches of 4 MiB. It fails unless each batch has the right contents.

Usage: rescued.py STRATEGY START_METHOD [BATCHES_TO_KEEP]

A loop that keeps its batches pauses at its end.
"""

import sys
import time

import torch
from torch.utils.data import DataLoader, Dataset

KEPT = int(sys.argv[3]) if sys.argv[3:] else 0


class Numbers(Dataset):
    def __len__(self):
        return KEPT or 6

    def __getitem__(self, index):
        return torch.full((1 << 20,), float(index))


def use_strategy(_worker=None):
    torch.multiprocessing.set_sharing_strategy(sys.argv[1])


if __name__ == "__main__":
    use_strategy()
    loader = DataLoader(Numbers(), num_workers=1, multiprocessing_context=sys.argv[2], worker_init_fn=use_strategy)
    kept = []
    for index, batch in enumerate(loader):
        assert batch.is_shared() and batch.min() == batch.max() == index
        if KEPT:
            kept.append(batch)
            time.sleep(0.15)
    if KEPT:
        print("paused", flush=True)
        sys.stdin.readline()
