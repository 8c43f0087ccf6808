#!/usr/bin/python3
"""Runs in the guest. Starts failing jobs, and prints Prometheus's result for each query in /guest/queries.json."""

import json
import os
import pathlib
import subprocess
import sys
import time
import urllib.error
import urllib.parse
import urllib.request

CGROUPS = pathlib.Path("/sys/fs/cgroup")
POD_UID = "0a1b2c3d-0a1b-0a1b-0a1b-0a1b2c3d4e5f"

# Starts near its limit of 160 MiB, so that the alert fires at the first forecast. It then lives for four more minutes.
LEAK = """
import os, time
file = os.memfd_create("leak")
os.posix_fallocate(file, 0, 135 << 20)
while not os.path.exists("leak"):
    time.sleep(0.5)
start = time.monotonic()
while True:
    # The size follows the clock, so that a slow guest does not change the rate.
    os.posix_fallocate(file, 0, (135 << 20) + int((time.monotonic() - start) * 65_000))
    time.sleep(0.5)
"""
# Stays at 99% of its descriptor limit without growing. Its own /dev/shm is far too large.
PLATEAU = """
import os, resource, subprocess, time
subprocess.run(["mount", "-t", "tmpfs", "-o", "size=2g", "shm", "/dev/shm"], check=True)
resource.setrlimit(resource.RLIMIT_NOFILE, (100, 100))
files = [os.open("/dev/shm/batch", os.O_RDWR | os.O_CREAT) for _ in range(96)]
os.write(files[0], bytes(1 << 20))
time.sleep(3600)
"""

# The guest has no GPU, so these series imitate dcgm-exporter. Its old and new versions spell the labels differently.
DCGM = """\
DCGM_FI_DEV_GPU_UTIL{gpu="0",modelName="H100",Hostname="gpu-1",hpc_job="81234"} 97
DCGM_FI_DEV_GPU_UTIL{gpu="1",modelName="H100",hostname="gpu-1",namespace="vision",pod="train-7",container="main"} 88
DCGM_FI_DEV_GPU_UTIL{gpu="2",modelName="H100",hostname="gpu-1",namespace="vision",pod="healthy",container="main"} 75
DCGM_FI_DEV_GPU_UTIL{gpu="3",modelName="H100",Hostname="gpu-1",hpc_job="5"} 60
DCGM_FI_DEV_GPU_UTIL{gpu="4",modelName="H100",Hostname="gpu-1"} 0
DCGM_FI_PROF_GR_ENGINE_ACTIVE{gpu="0",modelName="H100",Hostname="gpu-1",hpc_job="81234"} 0.1
DCGM_FI_PROF_GR_ENGINE_ACTIVE{gpu="5",GPU_I_ID="7",modelName="H100",Hostname="gpu-1",hpc_job="81234"} 0.62
"""

# dcgm-exporter's chart scrapes without honor_labels, which turns pod into exported_pod.
SCRAPES = """
global: {scrape_interval: 5s}
rule_files: [/guest/config/alerts.yml, /guest/config/recording.yml]
scrape_configs:
  - {job_name: shmwarden, honor_labels: true, static_configs: [{targets: ["127.0.0.1:10746"]}]}
  - job_name: dcgm
    static_configs: [{targets: ["127.0.0.1:9400"], labels: {namespace: gpu-operator, pod: dcgm-exporter}}]
"""


def start_in(cgroup, memory_limit, *command):
    folder = CGROUPS / cgroup
    folder.mkdir(parents=True)
    for parent in reversed(folder.relative_to(CGROUPS).parents):
        (CGROUPS / parent / "cgroup.subtree_control").write_text("+memory")
    (folder / "memory.max").write_text(memory_limit)
    return subprocess.Popen(["sh", "-c", 'echo $$ > "$0/cgroup.procs" && exec "$@"', folder, *command])


def leave_orphan():
    """The file passes NCCL's content test: its size is 4 modulo 8, and it ends in a count."""
    file = pathlib.Path("/dev/shm/nccl-Ab12Cd")
    file.touch(0o600)
    file.write_bytes(bytes((1 << 20) - 8) + (1).to_bytes(4, "little"))


def call_api(path, **parameters):
    try:
        with urllib.request.urlopen(
            f"http://127.0.0.1:9090/api/v1/{path}?{urllib.parse.urlencode(parameters)}"
        ) as answer:
            return json.load(answer)["data"]
    except urllib.error.HTTPError as error:
        if error.code != 503:
            sys.exit(f"{parameters}: {error.read()}")
    except urllib.error.URLError:
        pass
    return {"result": []}


def query(expr):
    return call_api("query", query=expr)["result"]


def wait_for(expr):
    """Polls until the query has a result. Returns an empty result at the deadline."""
    while not (result := query(expr)) and time.monotonic() < DEADLINE:
        time.sleep(2)
    return result


START = time.monotonic()
DEADLINE = START + 480
os.chdir("/root")
pathlib.Path("metrics").write_text(DCGM)
pathlib.Path("prometheus.yml").write_text(SCRAPES)
pathlib.Path("config.toml").write_text('[gc]\nmin_age = "1s"\ninterval = "5s"\n[scan]\ncpu_percent = 20\n')
# Python's shared memory is not collected by default.
pathlib.Path("/dev/shm/psm_0a1b2c3d").write_bytes(bytes(1 << 20))
pathlib.Path(f"/var/log/pods/vision_train-7_{POD_UID}").mkdir(parents=True)

start_in("slurm/uid_0/job_81234/step_0", "160M", "python3", "-c", LEAK)
start_in(f"kubepods/pod{POD_UID}/{'a' * 64}", "160M", "unshare", "--mount", "python3", "-c", PLATEAU)
start_in("slurm/uid_0/job_7/step_0", "8M", "sh", "-c", "until [ -e go ]; do sleep 1; done; tail /dev/zero; sleep 3600")
subprocess.Popen(["shmwarden", "serve", "--config", "config.toml"])
subprocess.Popen(["busybox", "httpd", "-f", "-p", "127.0.0.1:9400"])
subprocess.Popen(
    ["prometheus", "--config.file=prometheus.yml", "--web.listen-address=127.0.0.1:9090", "--log.level=warn"]
)

# Job 7 runs out of memory once the file "go" exists. Prometheus must scrape the counter before that.
wait_for("shmwarden_incidents_total")
pathlib.Path("go").touch()
# The rules count only what leaks after their first evaluation.
wait_for("instance:shmwarden_agent_cpu_seconds:last")
leave_orphan()
pathlib.Path("leak").touch()
wait_for('ALERTS{alertname="ShmwardenWorkloadIncident"}')
wait_for('ALERTS{alertname="ShmwardenWorkloadLimitAlmostReached", alertstate="firing", pod="train-7"}')
wait_for('ALERTS{alertname="ShmwardenWorkloadOOMImminent", hpc_job="81234"}')
wait_for('limit_at_risk:shmwarden_limit:rank_with_culprit{culprit_hpc_job="81234", command="python3"} < 2')

print(f"the alerts appeared after {time.monotonic() - START:.0f} s", file=sys.stderr)
groups = call_api("rules")["groups"]

# The slower rule groups may not have run yet.
DEADLINE = time.monotonic() + 120
queries = json.loads(pathlib.Path("/guest/queries.json").read_text())
answers = {expr: query(expr) for expr in queries}
json.dump({"answers": {expr: answers[expr] or wait_for(expr) for expr in queries}, "groups": groups}, sys.stdout)
