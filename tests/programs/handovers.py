"""Jobs that still need an object while the object has no holder and its creator has exited.

Usage: handovers.py FUNCTION [ARGUMENT]

A job prints "paused" in that state and waits for a line of input. It prints "done" once it has opened the object.
"""

import ctypes
import mmap
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from multiprocessing import connection, reduction, resource_tracker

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
    """Has its own torch_shm_manager, but registers its reply with the trainer's manager."""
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
    """One of two copies that run in separate containers, and so have the same pids."""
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


def mount_own_shm(flags=0):
    assert libc.unshare(CLONE_NEWNS | flags) == 0
    assert libc.mount(b"own", b"/dev/shm", b"tmpfs", 0, None) == 0


def private_mount(flags=0):
    start_manager()
    mount_own_shm(flags)
    receive_from_a_child()


def private_mount_and_network():
    """The job's connection to its manager stays in the network namespace that the job has left."""
    private_mount(CLONE_NEWNET)


def private_mount_in_a_thread():
    def work():
        mount_own_shm()
        # shmwarden finds a mount through a process in its mount namespace.
        os.system("sleep 600 >/dev/null &")
        receive_from_a_child()

    start_manager()
    threading.Thread(target=work).start()


def hand_over_through_exec(before_exec=lambda: None):
    mount_own_shm()
    if (child := os.fork()) == 0:
        with open("message", "wb") as file:
            reduction.dump(torch.arange(1024), file)
        os._exit(0)
    os.waitpid(child, 0)
    before_exec()
    os.execv(sys.executable, [sys.executable, __file__, "receive_after_exec"])


def receive_after_exec():
    pause()
    import_torch()
    with open("message", "rb") as file:
        assert pickle.load(file).sum() == 1023 * 512
    done()


def restarts_itself():
    """After exec, the job waits as a Python process without PyTorch, still connected to its manager."""
    start_manager()
    hand_over_through_exec()


def runs_a_task():
    """The task waits with no connection to a manager."""
    start_manager()
    if os.fork() == 0:
        hand_over_through_exec(before_exec=lambda: os.closerange(3, 1000))
    sys.exit(os.wait()[1] != 0)


def stalled_creator():
    """The sender waits between telling its manager of a tensor and making the file."""
    start_manager()
    receive_from_a_child(before=pause)


def bystander(name):
    """Another job, which reads a queued file as any program might."""
    start_manager()
    with open(f"/dev/shm/{name}", "r+b") as file, mmap.mmap(file.fileno(), 0):
        pause()


def torch_bystander():
    """Like bystander, but reads the file through PyTorch, which closes the descriptor."""
    start_manager()
    pause()
    with open("name") as name:
        tensor = torch.from_file(f"/dev/shm/{name.read()}", shared=True, size=16, dtype=torch.uint8)
    pause()
    del tensor


def release(lock):
    lock.release()
    done()


def hand_a_lock_to_a_slow_worker(before=lambda: None, after=lambda: None, method="spawn"):
    spawn = multiprocessing.get_context(method)
    spawn.set_forkserver_preload([])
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
    # A process counts as newer than an object only if it started over two seconds later.
    hand_a_lock_to_a_slow_worker(before=lambda: (time.sleep(2.1), kill_tracker()))


def dead_tracker():
    hand_a_lock_to_a_slow_worker(after=kill_tracker)


def dead_tracker_of_fork_server():
    def after():
        kill_tracker()
        # A fork server's workers have no standard input.
        subprocess.Popen(["sh", "-c", "read line; touch resumed"])

    hand_a_lock_to_a_slow_worker(after=after, method="forkserver")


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
    while sys.argv[1] == "dead_tracker_of_fork_server" and not os.path.exists("resumed"):
        time.sleep(0.1)
