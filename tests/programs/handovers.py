"""Jobs that pause while an object that they still need has no holder and no creator, by name.

Each prints "paused" there, and "done" once it has got the object.
"""

import ctypes
import mmap
import multiprocessing
import os
import signal
import sys
import time
from multiprocessing import connection, resource_tracker

CLONE_NEWNS, CLONE_NEWUSER, CLONE_NEWNET = 0x20000, 0x10000000, 0x40000000
libc = ctypes.CDLL(None, use_errno=True)


def pause():
    print("paused", flush=True)
    sys.stdin.readline()


def done():
    print("done", flush=True)


def import_torch():
    global torch
    import torch.multiprocessing

    torch.multiprocessing.set_sharing_strategy("file_system")


def start_manager():
    global first_tensor
    import_torch()
    first_tensor = torch.ones(1).share_memory_()


def receive_from_a_child(before=lambda: None, after=lambda: None):
    reader, writer = multiprocessing.Pipe()
    if (child := os.fork()) == 0:
        before()
        writer.send(torch.arange(1024))
        after()
        os._exit(0)
    os.waitpid(child, 0)
    pause()
    assert reader.recv().sum() == 1023 * 512
    done()


def trainer():
    start_manager()
    with connection.Client("helper.sock") as helper:
        helper.send(torch.arange(1024))
        pause()
        assert helper.recv().sum() == 1023 * 1024
    done()


def helper(ending):
    """Has a manager of its own, but files its answer with the trainer's."""
    start_manager()
    with connection.Listener("helper.sock") as listener:
        pause()
        with listener.accept() as trainer:
            pause()
            trainer.send(trainer.recv() * 2)
            if ending == "killed":
                os.system(f"pkill -KILL -P {os.getpid()} torch_shm_manag")
                os._exit(0)


def twin(sender):
    start_manager()
    pause()
    receive_from_a_child(after=pause if sender == "lingers" else lambda: None)


def user_namespace():
    import_torch()
    if child := os.fork():
        os.waitpid(child, os.WUNTRACED)
        for ids in ["uid_map", "gid_map"]:
            with open(f"/proc/{child}/{ids}", "w") as file:
                file.write("0 100000 65536")
        os.kill(child, signal.SIGCONT)
        sys.exit(os.wait()[1] != 0)
    assert libc.unshare(CLONE_NEWUSER) == 0
    os.kill(os.getpid(), signal.SIGSTOP)
    os.setgid(0)
    os.setuid(0)
    start_manager()
    receive_from_a_child(before=lambda: os.setuid(1000))


def changed_user():
    import_torch()
    os.setresuid(1001, 1001, 0)
    start_manager()
    os.seteuid(0)
    os.setuid(1002)
    receive_from_a_child()


def private_mount(*flags):
    start_manager()
    assert libc.unshare(CLONE_NEWNS | (CLONE_NEWNET if "network" in flags else 0)) == 0
    assert libc.mount(b"own", b"/dev/shm", b"tmpfs", 0, None) == 0
    receive_from_a_child()


def private_mount_and_network():
    """Its connection to its manager stays in the network namespace that it has left."""
    private_mount("network")


def stalled_creator():
    """The sender waits between telling its manager of a tensor and making the file."""
    start_manager()
    receive_from_a_child(before=pause)


def bystander(name):
    """Another job, which reads a queued file as any program might."""
    start_manager()
    with open(f"/dev/shm/{name}", "r+b") as file, mmap.mmap(file.fileno(), 0):
        pause()


def release(lock):
    lock.release()
    done()


def hand_a_lock_to_a_slow_worker(before=lambda: None, after=lambda: None):
    spawn = multiprocessing.get_context("spawn")
    lock = spawn.Lock()
    lock.acquire()
    pause()
    before()
    spawn.Process(target=release, args=[lock]).start()
    after()
    os._exit(0)


def kill_tracker():
    os.kill(resource_tracker._resource_tracker._pid, signal.SIGKILL)
    os.waitid(os.P_PID, resource_tracker._resource_tracker._pid, os.WEXITED | os.WNOWAIT)


def same_tracker():
    hand_a_lock_to_a_slow_worker()


def new_tracker():
    # A process counts as newer than an object from two seconds on.
    hand_a_lock_to_a_slow_worker(before=lambda: (time.sleep(2.1), kill_tracker()))


def dead_tracker():
    hand_a_lock_to_a_slow_worker(after=kill_tracker)


def stopped_tracker():
    """The tracker does not run when the lock is made, and no scan sees the lock held."""
    resource_tracker.ensure_running()
    os.kill(resource_tracker._resource_tracker._pid, signal.SIGSTOP)
    pause()
    spawn = multiprocessing.get_context("spawn")
    spawn.Process(target=release, args=[lock := spawn.Semaphore(0)]).start()
    os._exit(lock.get_value())


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
else:
    # A spawned worker imports this file before it opens its lock.
    pause()
