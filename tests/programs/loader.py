"""A training loop whose batches wait in the queue. It fails unless each batch has the right contents.

Usage: loader.py STRATEGY START_METHOD

It pauses once, with a model in shared memory, three batches kept and more queued.
"""

import sys
import time

import torch
import torch.multiprocessing
from torch.utils.data import DataLoader, Dataset

BATCH, FEATURES = 4, 16_384


class Numbers(Dataset):
    def __len__(self):
        return 24 * BATCH

    def __getitem__(self, index):
        return torch.full((FEATURES,), float(index))


def use_strategy(_worker=None):
    torch.multiprocessing.set_sharing_strategy(sys.argv[1])


def main():
    use_strategy()
    model = torch.nn.Linear(256, 256).share_memory()
    loader = DataLoader(
        Numbers(), BATCH, num_workers=2, multiprocessing_context=sys.argv[2], worker_init_fn=use_strategy
    )
    kept = []
    for number, batch in enumerate(loader):
        assert batch[:, -1].tolist() == list(range(number * BATCH, (number + 1) * BATCH))
        if number < 3:
            kept.append(batch)
        if number == 2:
            print("paused", flush=True)
            sys.stdin.readline()
        time.sleep(0.05)
    assert model.weight.is_shared()
    print("done", flush=True)


if __name__ == "__main__":
    main()
