"""PyTorch jobs that use the file_system sharing strategy. Usage: tensors.py FUNCTION"""

import os
import select
import signal
import sys

import torch
import torch.multiprocessing

torch.multiprocessing.set_sharing_strategy("file_system")


def pause():
    print("paused", flush=True)
    sys.stdin.readline()


def hold():
    """Holds five tensors until the job is killed or resumed."""
    tensors = [torch.full((1024,), float(number)).share_memory_() for number in range(5)]
    pause()
    assert [tensor[0].item() for tensor in tensors] == list(range(5))


def receive_from_exited_sender():
    """Pauses with a tensor in the queue, after its sender has exited."""
    _starts_the_manager = torch.ones(1).share_memory_()
    queue = torch.multiprocessing.SimpleQueue()
    if os.fork() == 0:
        queue.put(torch.arange(1024))
        os._exit(0)
    os.wait()
    pause()
    assert queue.get().sum() == 1023 * 512


def keep_busy():
    """Makes tensors until the job is resumed, so that its manager is never idle."""
    tensor = torch.ones(1).share_memory_()
    print("paused", flush=True)
    while not select.select([sys.stdin], [], [], 0.05)[0]:
        tensor = (tensor + 1).share_memory_()


def stall_with_queued_batches():
    batches = iter(torch.utils.data.DataLoader(range(100), num_workers=2, multiprocessing_context="fork"))
    next(batches)
    pause()


def die_at_once():
    """Leaves a tensor behind before any scan can see the tensor held."""
    _tensor = torch.ones(1).share_memory_()
    with open(f"/proc/self/task/{os.getpid()}/children") as manager:
        os.kill(int(manager.read()), signal.SIGKILL)
    os._exit(0)


globals()[sys.argv[1]]()
print("done", flush=True)
