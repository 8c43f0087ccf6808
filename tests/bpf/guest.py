#!/usr/bin/python3
"""In the guest: each limit is hit by a process that exits at once, and must become an incident."""

import ctypes
import json
import os
import re
import resource
import signal
import subprocess
import time
import urllib.request
from pathlib import Path

libc = ctypes.CDLL(None)
libc.mmap.restype = ctypes.c_long
KERNEL = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))


def sh(script):
    return subprocess.run(script, shell=True, check=True, stdout=subprocess.PIPE, text=True).stdout


def eventually(what, check):
    deadline = time.monotonic() + 180
    while not (result := check()):
        assert time.monotonic() < deadline, f"gave up waiting until {what}:\n{sh('shmwarden incidents --all')}"
        time.sleep(1)
    return result


def metrics():
    try:
        return urllib.request.urlopen("http://127.0.0.1:10746/metrics").read().decode()
    except OSError:
        return ""


def attached_hooks():
    """Counts the tracing links in the fdinfo of this guest's processes. systemd may have one of its own."""
    return int(sh("grep -ls 'link_type:.tracing' /proc/[0-9]*/fdinfo/* | grep -v ^/proc/1/ | wc -l"))


def program_runs(agent):
    """How often the agent's BPF programs have run, in all."""
    return sum(map(int, sh(f"grep -hs run_cnt /proc/{agent.pid}/fdinfo/* | cut -f2").split()))


def hit(unit, action, memory_limit=None):
    """Runs `action` in a process of its own unit, which is removed as soon as it has ended."""
    cgroup = Path(f"/sys/fs/cgroup/system.slice/{unit}.service")
    cgroup.mkdir()
    if memory_limit:
        (cgroup / "memory.max").write_text(memory_limit)
    pid = os.fork()
    if not pid:
        try:
            (cgroup / "cgroup.procs").write_text("0")
            action()
        finally:
            os._exit(0)
    status = os.waitpid(pid, 0)[1]
    cgroup.rmdir()
    return pid, status


def descriptors():
    resource.setrlimit(resource.RLIMIT_NOFILE, (20, 20))
    while True:
        os.dup(0)


def system_descriptors():
    """Lowering fs.file-max is safe here: root is exempt, and the guest's other users are idle."""
    limit = os.open("/proc/sys/fs/file-max", os.O_WRONLY)
    os.pwrite(limit, b"10", 0)
    os.seteuid(1000)
    libc.open(b"/dev/null", os.O_RDONLY)
    os.seteuid(0)
    os.pwrite(limit, b"100000", 0)


def mappings():
    protection = 0
    while libc.mmap(0, 4096, protection := 1 - protection, 0x22, -1, 0) != -1:
        pass


def splits():
    start = libc.mmap(0, 1 << 24, 0, 0x22, -1, 0)
    while libc.mprotect(ctypes.c_long(start := start + 8192), 4096, 1) == 0:
        pass


def address_space():
    resource.setrlimit(resource.RLIMIT_AS, (1 << 29, 1 << 29))
    libc.mmap(0, 1 << 30, 0, 0x22, -1, 0)


def no_limit():
    libc.mmap(0, ctypes.c_size_t(1 << 60), 0, 0x22, -1, 0)


def own_mounts():
    assert libc.unshare(0x20000) == 0 and libc.mount(None, b"/", None, 0x44000, None) == 0


def in_own_shm(action):
    """The mount lives no longer than the process, so no reading ever shows it."""

    def run():
        own_mounts()
        assert libc.mount(b"shm", b"/dev/shm", b"tmpfs", 0, b"size=64k,nr_inodes=5") == 0
        action(os.open("/dev/shm/file", os.O_RDWR | os.O_CREAT))

    return run


def fault(fd):
    os.ftruncate(fd, 1 << 20)
    ctypes.memset(libc.mmap(0, 1 << 20, 3, 1, fd, 0), 1, 1 << 20)


def fault_in_the_kernel(fd):
    """The process gets EFAULT, and no signal."""
    os.ftruncate(fd, 1 << 20)
    libc.read(os.open("/dev/zero", os.O_RDONLY), ctypes.c_long(libc.mmap(0, 1 << 20, 3, 1, fd, 0)), 1 << 20)


def behind_many_mounts(action):
    """The hook searches the kernel's list of superblocks for the one that is full."""

    def run():
        own_mounts()
        for _ in range(300):
            assert libc.mount(b"other", b"/run/scratch", b"tmpfs", 0, None) == 0
        in_own_shm(action)()

    return run


def fill_exactly(fd):
    assert os.write(fd, bytes(64 << 10)) == 64 << 10


def fall_back_to_small_pages():
    """The mount refuses a second huge page, but has room for the write."""
    own_mounts()
    assert libc.mount(b"shm", b"/dev/shm", b"tmpfs", 0, b"size=3m,huge=always") == 0
    Path("/dev/shm/file").write_bytes(bytes(2500 << 10))


def use_pages():
    """Writes 2,000 pages of a tmpfs that has room, and faults in as many."""
    fd = os.open("/dev/shm/roomy", os.O_RDWR | os.O_CREAT)
    os.write(fd, bytes(2000 * 4096))
    os.ftruncate(fd, 4000 * 4096)
    ctypes.memset(libc.mmap(0, 2000 * 4096, 3, 1, fd, 2000 * 4096), 1, 2000 * 4096)
    os.unlink("/dev/shm/roomy")


def past_the_end(fd):
    ctypes.memset(libc.mmap(0, 4096, 3, 1, fd, 0), 1, 1)


def storm():
    """More hits than the kernel keeps for a stopped agent. Each mount causes a separate hit."""
    own_mounts()
    for _ in range(700):
        assert libc.mount(b"storm", b"/run/scratch", b"tmpfs", 0, b"nr_inodes=1") == 0
        libc.creat(b"/run/scratch/file", 0o600)


sh("mkdir -p /run/scratch; mount -t tmpfs -o size=4k scratch /run/scratch")
print(sh("python3 /guest/varied_node.py shmwarden"), end="")

nested = subprocess.Popen("exec unshare -pfm --mount-proc --kill-child shmwarden serve", shell=True)
eventually("the nested agent runs", lambda: 'probe="bpf"' in metrics())
assert attached_hooks() == 0, "an agent outside the initial PID namespace attached hooks"
nested.kill()
eventually("the nested agent ends", lambda: not metrics())

sh("sysctl fs.file-max=9223372036854775807")
agent = subprocess.Popen(["shmwarden", "serve"])
hooks = eventually("the agent runs", lambda: re.findall(r'probe_hook_attached{hook="(\w+)"} (\d)', metrics()))
assert [state for _, state in hooks] == ["1"] * 9, hooks
reason = "available" if KERNEL >= (6, 1) else "partial"
assert f'probe_info{{probe="bpf",reason="{reason}"}} 1' in metrics(), sh("shmwarden status")
assert ("segments are read through /proc" in " ".join(sh("shmwarden status").split())) == (reason == "partial")

# Two hooks share a program, and the one for fs.file-max waits until that limit can be reached.
if KERNEL >= (5, 13):
    eventually("the hook for fs.file-max is detached", lambda: attached_hooks() == 7)
sh("sysctl fs.file-max=100000")
eventually("the hook for fs.file-max is attached", lambda: attached_hooks() == 8)

# A stopped agent runs no iterator, so only the hooks are counted.
agent.send_signal(signal.SIGSTOP)
sh("sysctl kernel.bpf_stats_enabled=1")
before = program_runs(agent)
hit("roomy", use_pages)
assert 0 < (runs := program_runs(agent) - before) < 1000, f"hooks ran {runs} times for 4,000 pages"
agent.send_signal(signal.SIGCONT)

sh("sysctl vm.max_map_count=600; echo +memory >/sys/fs/cgroup/system.slice/cgroup.subtree_control")
harmless = [hit("probing", no_limit)[0], hit("scratch", lambda: Path("/run/scratch/x").write_bytes(bytes(9000)))[0]]
harmless += [hit("overrun", in_own_shm(past_the_end))[0], hit("fitting", in_own_shm(fill_exactly))[0]]
harmless.append(hit("huge", fall_back_to_small_pages)[0])
cases = {
    "descriptors": ("fd_limit", descriptors),
    "system": ("system_fd_limit", system_descriptors),
    "mappings": ("map_count", mappings),
    "splits": ("map_count", splits),
    "space": ("address_space", address_space),
    "write": ("shm_full", in_own_shm(lambda fd: os.write(fd, bytes(1 << 20)))),
    "fallocate": ("shm_full", in_own_shm(lambda fd: os.posix_fallocate(fd, 0, 1 << 20))),
    "fault": ("shm_full", in_own_shm(fault)),
    "read": ("shm_full", in_own_shm(fault_in_the_kernel)),
    "late": ("shm_full", behind_many_mounts(lambda fd: os.write(fd, bytes(1 << 20)))),
    "inodes": ("shm_inodes", in_own_shm(lambda _: [os.open(f"/dev/shm/{n}", os.O_CREAT) for n in range(9)])),
    "oom": ("memory_limit", lambda: b"x" * (64 << 20), "8M"),
}
expected = set()
for unit, (cause, *how) in cases.items():
    pid, status = hit(unit, *how)
    assert status & 127 == {"fault": signal.SIGBUS, "oom": signal.SIGKILL}.get(unit, 0), (unit, status)
    expected.add((pid, cause, f"{unit}.service"))
for number in range(100):
    expected.add((hit(f"crash{number}", descriptors)[0], "fd_limit", f"crash{number}.service"))


def incidents():
    listed = json.loads(sh("shmwarden incidents --json"))["incidents"]
    return {(each["pid"], each["cause"], each["workload"]) for each in listed if each["source"] == "hook"}


eventually(f"these are recorded: {sorted(expected)[:10]}", lambda: expected <= incidents())
assert not [incident for incident in incidents() if incident[0] in harmless]
print(f"{len(expected)} limit hits recorded on Linux {os.uname().release}")

agent.send_signal(signal.SIGSTOP)
hit("storm", storm)
agent.send_signal(signal.SIGCONT)
eventually("the loss is reported", lambda: re.search(r'blind_spots{reason="dropped_hits"} [1-9]', metrics()))

agent.terminate()
assert agent.wait() == 0 and attached_hooks() == 0
