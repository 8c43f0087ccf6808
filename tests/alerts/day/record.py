"""Runs in a sandbox. Starts every job of the seed in the argument, and prints the alerts that each job got."""

import json
import os
import random
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from judge import HEALTHY, SICK
from monitoring_stack import MonitoringStack, eventually, query

HERE = Path(__file__).parent
# An alert must end this soon after its job has.
END_SECONDS = 75


def run(job):
    """A shared mount stands for the node's /dev/shm, since only one job at a time can fill that."""
    mount = f"mount -t tmpfs -o size={job['mib']}m shm /dev/shm; " * (job["folder"] == "/dev/shm")
    user = ["setpriv", "--reuid", job["user"], "--regid", job["user"], "--clear-groups"]
    program = [sys.executable, "-B", HERE / "jobs.py", job["name"], seed, job["folder"]]
    output = subprocess.check_output(["unshare", "--mount", "sh", "-ec", mount + 'exec "$@"', "job", *user, *program])
    if not mount:
        subprocess.run(["find", job["folder"], "-type", "f", "-delete"], check=True)
    return json.loads(output)


def is_about(job, labels):
    return labels.get("mount") == job["folder"] != "/dev/shm" or labels.get("user") == job["user"]


def firing():
    return [series["metric"] for series in query('ALERTS{alertstate="firing",alertname!~".*(Incident|Agent.*)"}')]


seed = sys.argv[1]
os.chdir(os.environ["SHMWARDEN_TEST_SCRATCH"])
numbers, jobs = random.Random(seed), []
for uid, name in enumerate([*HEALTHY, *SICK], 50001):
    folder = f"/run/shared-{uid}" if "shared mount" in name else "/dev/shm"
    jobs.append({"name": name, "seed": seed, "user": str(uid), "folder": folder, "mib": numbers.choice([16, 32, 64])})
shared = [job for job in jobs if job["folder"] != "/dev/shm"]
for job in shared:
    subprocess.run(["mount", "--mkdir", "-t", "tmpfs", "-o", f"size={job['mib']}m", "shm", job["folder"]], check=True)
Path("config.toml").write_text(f"[scan]\nextra_mounts = {[job['folder'] for job in shared]}\n")

folders = {"STATE_DIRECTORY": "state", "RUNTIME_DIRECTORY": "run"}
with open("agent.log", "w") as log:
    subprocess.Popen([HERE / "shmwarden", "serve", "--config", "config.toml"], env=os.environ | folders, stderr=log)
stack = MonitoringStack(HERE / "config")
stack.wait_until_ready()
eventually("Prometheus scrapes the agent", lambda: query("shmwarden_build_info"))
for job, failed_at in zip(jobs, ThreadPoolExecutor(len(jobs)).map(run, jobs), strict=True):
    job["failed_at"] = failed_at

deadline = time.time() + END_SECONDS
while firing() and time.time() < deadline:
    time.sleep(1)
for job in jobs:
    job["alerts"] = [alert for alert in stack.alerts if is_about(job, alert)]
    job["still_firing"] = [alert["alertname"] for alert in firing() if is_about(job, alert)]
print(json.dumps(jobs))
