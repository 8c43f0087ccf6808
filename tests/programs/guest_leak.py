#!/usr/bin/python3
"""Runs in the guest. One job leaks shared memory until it is killed. Another job fills its cgroup with page cache.

`cause_oom_kills` from guest_kills.py runs at the same time, and causes several other OOM kills.
"""

import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

sys.path.insert(0, "/guest/programs")
from guest_kills import MIB, cause_oom_kills, recorded_incidents, start_agents, start_unit, wait_for_incident
from monitoring_stack import MonitoringStack

# How long the leaking job takes to reach LIMIT.
SECONDS = 240
LIMIT = 200 * MIB

# Writes without mapping, so the process itself stays small, and the kernel's report shows no shared memory.
LEAKER = f"""
import os, time
fd = os.open("/dev/shm/results", os.O_CREAT | os.O_WRONLY)
os.unlink("/dev/shm/results")
began, chunk, written = time.time(), bytes(1 << 18), 0
while True:
    written += os.write(fd, chunk)
    print(began, time.time(), os.getpid(), flush=True)
    time.sleep(max(0, began + written / {LIMIT} * {SECONDS} - time.time()))
"""
# Fills its memory limit with page cache as fast as a leak would, and stays at the limit.
READER = """
import time
with open("/var/tmp/dataset", "w+b", buffering=0) as dataset:
    dataset.truncate(1 << 30)
    while dataset.read(1 << 20):
        time.sleep(1)
"""

os.chdir("/var/tmp")
stack = MonitoringStack("/guest/config")
start_agents()
stack.wait_until_ready()

start_unit("leaker", LIMIT, LEAKER)
start_unit("reader", 100 * MIB, READER)
kills = ThreadPoolExecutor().submit(cause_oom_kills)
while os.path.exists("/sys/fs/cgroup/system.slice/leaker.service"):
    stack.record_forecasts()
    time.sleep(3)
began, ended, pid = Path("/run/leaker.out").read_text().splitlines()[-1].split()
cache_bytes = int(Path("/sys/fs/cgroup/system.slice/reader.service/memory.current").read_text())
wait_for_incident("leaker.service")

leaker = {"began": float(began), "ended": float(ended), "pid": int(pid), "workload": "leaker.service"}
stack.report(
    **kills.result(),
    jobs={"cgroup_memory": leaker},
    cache_ratio=cache_bytes / (100 * MIB),
    incidents=recorded_incidents(),
    screen=subprocess.check_output(["shmwarden", "incidents", "--details"], text=True),
    journal=subprocess.check_output(["journalctl", "--unit=agent", "--output=cat"], text=True),
)
