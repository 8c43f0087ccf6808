"""PyTorch jobs under the file_system strategy, by name."""

import os
import sys

import torch
import torch.multiprocessing

torch.multiprocessing.set_sharing_strategy("file_system")


def pause():
    print("paused", flush=True)
    sys.stdin.readline()


def hold():
    """Five files of its own, until it is killed or told to go on."""
    tensors = [torch.full((1024,), float(number)).share_memory_() for number in range(5)]
    pause()
    assert [tensor[0].item() for tensor in tensors] == list(range(5))


def receive_from_the_dead():
    """Pauses while a tensor is queued whose sender has exited."""
    _starts_the_manager = torch.ones(1).share_memory_()
    queue = torch.multiprocessing.SimpleQueue()
    if os.fork() == 0:
        queue.put(torch.arange(1024))
        os._exit(0)
    os.wait()
    pause()
    assert queue.get().sum() == 1023 * 512


globals()[sys.argv[1]]()
print("done", flush=True)
