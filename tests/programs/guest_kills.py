#!/usr/bin/python3
"""Runs in the guest, on cgroup v1 or v2. Causes quick OOM kills, each under a different arrangement of limits.

A second agent reads only /proc, to show what is recorded without the BPF probe.
"""

import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

sys.path.insert(0, "/guest/programs")
from monitoring_stack import AGENT, eventually, fetch

MIB = 1 << 20
V1 = os.path.isdir("/sys/fs/cgroup/memory")
ROOT = Path("/sys/fs/cgroup/memory" if V1 else "/sys/fs/cgroup")
PROCFS_AGENT = {"STATE_DIRECTORY": "/var/tmp/state", "RUNTIME_DIRECTORY": "/var/tmp/run"}

# For each line of input, allocates that many MiB.
ALLOCATE_ON_REQUEST = """
import os, sys, time
kept, fd = [], os.memfd_create("kept")
print(os.getpid(), flush=True)
for line in sys.stdin:
    for _ in range(int(line)):
        os.write(fd, bytes(1 << 20)) if sys.argv[1] == "shared" else kept.append(bytearray(b"x") * (1 << 20))
        time.sleep(0.3)
    print(flush=True)
"""
ALLOCATE_AT_ONCE = "import time; time.sleep(6); kept = [bytearray(b'x') * (1 << 20) for _ in range(500)]"


def start_agents():
    # A debug build under emulation is hundreds of times slower, so the default budget would allow no inventory.
    os.makedirs("/etc/shmwarden", exist_ok=True)
    Path("/etc/shmwarden/config.toml").write_text("[scan]\ncpu_percent = 15\n")
    subprocess.run(["systemd-run", "--quiet", "--unit=agent", "shmwarden", "serve"], check=True)
    procfs = ["shmwarden", "serve", "--probe=procfs", "--web.listen-address=127.0.0.1:10747"]
    subprocess.Popen(procfs, env={**os.environ, **PROCFS_AGENT}, stdout=subprocess.DEVNULL)
    for agent in (AGENT, "http://127.0.0.1:10747"):
        eventually("an agent is ready", lambda agent=agent: fetch(f"{agent}/-/ready"))


def recorded_incidents():
    """The incidents of each agent."""
    command = ["shmwarden", "incidents", "--json"]
    outputs = [subprocess.check_output(command, env={**os.environ, **extra}) for extra in ({}, PROCFS_AGENT)]
    return [json.loads(output)["incidents"] for output in outputs]


def wait_for_incident(workload):
    """Returns on a timeout too, since the report then shows what the agents recorded instead."""
    for _ in range(12):
        time.sleep(4)
        if all(any(incident["workload"] == workload for incident in found) for found in recorded_incidents()):
            return


def start_unit(name, limit, script):
    settings = [f"MemoryMax={limit}", "MemorySwapMax=0", f"StandardOutput=file:/run/{name}.out"]
    options = ["--quiet", "--collect", "--uid=researcher", f"--unit={name}", *(f"--property={s}" for s in settings)]
    subprocess.run(["systemd-run", *options, "python3", "-c", script], check=True)


class BatchJob:
    """An LSF job. Its task cgroup holds a process that allocates memory, and a shell that survives the OOM kill."""

    def __init__(self, number, kind, limit_on, swap=0):
        self.workload = f"lsf-{number}"
        job = ROOT / f"lsf/queue{number}/job.{number}.1.1"
        (job / "task").mkdir(parents=True)
        limited = {"queue": job.parent, "job": job, "task": job / "task"}[limit_on]
        if V1:
            (limited / "memory.limit_in_bytes").write_text(str(40 * MIB))
            (limited / "memory.memsw.limit_in_bytes").write_text(str(40 * MIB + swap))
            self.swappiness = [job / "memory.swappiness", job / "task/memory.swappiness"]
        else:
            for cgroup in (ROOT / "lsf", job.parent, job):
                (cgroup / "cgroup.subtree_control").write_text("+memory")
            (limited / "memory.max").write_text(str(40 * MIB))
            (limited / "memory.swap.max").write_text(str(swap))
            self.swappiness = [Path("/proc/sys/vm/swappiness")]
        script = f'echo $$ > {job}/task/cgroup.procs; choom -n 1000 -- python3 -c "$0" {kind}; echo; read end'
        self.shell = subprocess.Popen(
            ["sh", "-c", script, ALLOCATE_ON_REQUEST], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        self.pid = int(self.shell.stdout.readline())

    def allocate(self, mebibytes):
        self.shell.stdin.write(b"%d\n" % mebibytes)
        self.shell.stdin.flush()
        self.shell.stdout.readline()

    def run_out_of_memory(self):
        self.allocate(500)
        wait_for_incident(self.workload)
        self.shell.communicate()

    def usage_ratio(self):
        time.sleep(5)
        series = rf'^shmwarden_limit_usage_ratio{{(?=.*"cgroup_memory")(?=.*"{self.workload}").* (\S+)$'
        return float(re.search(series, fetch(f"{AGENT}/metrics"), re.MULTILINE)[1])


def cause_oom_kills():
    # This unit grows too fast for a forecast, and its cgroup is removed when it is killed.
    start_unit("greedy", 40 * MIB, ALLOCATE_AT_ONCE)
    wait_for_incident("greedy.service")
    nested = BatchJob(1, "private", limit_on="task")
    nested.run_out_of_memory()
    unlimited = BatchJob(2, "shared", limit_on="queue")
    unlimited.run_out_of_memory()

    add_swap = "fallocate -l 128M swap; chmod 600 swap; mkswap -q swap; swapon swap"
    subprocess.run(["sh", "-ec", add_swap], cwd="/var/tmp", check=True)
    swapping = BatchJob(3, "shared", limit_on="job", swap=60 * MIB)
    swapping.allocate(50)
    with_swap = swapping.usage_ratio()
    for setting in swapping.swappiness:
        setting.write_text("0")
    without_swappiness = swapping.usage_ratio()
    swapping.run_out_of_memory()
    return {
        "victims": {job.workload: job.pid for job in (nested, unlimited, swapping)},
        "with_swap": with_swap,
        "without_swappiness": without_swappiness,
    }


if __name__ == "__main__":
    start_agents()
    print(json.dumps({**cause_oom_kills(), "incidents": recorded_incidents()}))
