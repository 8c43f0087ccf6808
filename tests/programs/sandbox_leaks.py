"""Runs three leaking PyTorch jobs and a healthy job at the same time, each in its own container.

Usage, in a sandbox with a running agent: sandbox_leaks.py CONFIG_FOLDER PYTHON_WITH_TORCH
"""

import json
import os
import subprocess
import sys
import time

from monitoring_stack import MonitoringStack

SECONDS = 240
MOUNTS = {"healthy": "64m", "shm_bytes": "64m", "open_fds": "64m", "mappings": "16g,nr_inodes=4m"}

stack = MonitoringStack(sys.argv[1])
training = os.path.join(os.path.dirname(__file__), "training.py")
containers = {}
for mode, size in MOUNTS.items():
    unshare = ["unshare", "--mount", "--pid", "--ipc", "--fork", "--mount-proc", "--kill-child"]
    mount = ["sh", "-ec", f'mount -t tmpfs -o size={size} shm /dev/shm; exec "$@"', "container"]
    command = [*unshare, *mount, sys.argv[2], training, mode, str(SECONDS)]
    containers[mode] = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

jobs = {}
for mode, container in containers.items():
    assert container.stdout.readline() == "ready\n"
    pid = int(subprocess.check_output(["pgrep", "-P", str(container.pid)]))
    jobs[mode] = {"pid": pid, "workload": f"pidns-{os.stat(f'/proc/{pid}/ns/pid').st_ino}"}
stack.wait_until_ready()
for container in containers.values():
    print(file=container.stdin, flush=True)
while any(container.poll() is None for container in containers.values()):
    stack.record_forecasts()
    time.sleep(2)
for mode, container in containers.items():
    jobs[mode].update(json.loads(container.stdout.readline()))
stack.report(jobs=jobs)
