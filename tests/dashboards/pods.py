"""Made-up series of a Kubernetes node and of dcgm-exporter. A sandbox has no cgroups and no GPU to give real ones."""

import time

POD = "resnet-finetune-7d9f8b6c5-worker-12"
OWN = f'workload="vision/{POD}",workload_kind="pod",namespace="vision",pod="{POD}",container="main",user="1000"'
CULPRIT = f'culprit_workload="vision/{POD}",culprit_namespace="vision",culprit_pod="{POD}",culprit_user="1000"'
PROCESS = 'command="pt_data_worker",pid="3141592"'
MOUNT = f'mount="vision/{POD}:dshm"'
JOB = 'workload="slurm-81234",workload_kind="slurm",hpc_job="81234",user="54321"'
CONTAINER = 'workload="triton",workload_kind="container",container="triton",user="root"'
OWNER = f'workload="vision/{POD}",user="1000",producer="torch"'
START = time.time()


def limit(labels, ratio, seconds=None, culprit=None):
    yield f"limit_peak_usage_ratio{{{labels}}} {ratio}"
    if seconds:
        yield f"limit_exhaustion_seconds{{{labels}}} {seconds}"
        yield f"limit_leaking{{{labels}}} 1"
    if culprit:
        yield f"limit_culprit_info{{{labels},{culprit}}} 1"


def agent():
    age = time.time() - START
    lines = [
        *limit(f'resource="cgroup_memory",scope="workload",{OWN}', 0.81, 170, f"{CULPRIT},{PROCESS}"),
        *limit(f'resource="open_fds",scope="workload",{JOB}', 0.4, 9000),
        *limit(f'resource="open_fds",scope="workload",{CONTAINER}', 0.006, 65000),
        *limit(f'resource="shm_bytes",scope="mount",{MOUNT},{OWN}', 0.02),
        f"mount_info{{{MOUNT},{OWN}}} 1",
        f"mount_size_bytes{{{MOUNT}}} {64 << 30}",
        *(f"mount_{part}_bytes{{{MOUNT}}} {1 << 30}" for part in ["used", "named"]),
        *(f"mount_{part}_bytes{{{MOUNT}}} 0" for part in ["unlinked", "unattributed"]),
        *(f"workload_shm_bytes{{{workload}}} {1 << 30}" for workload in [OWN, CONTAINER]),
        *(f"process_{name}{{{OWN},{PROCESS}}} 54321" for name in ["shm_bytes", "mappings", "open_fds"]),
        *(f"{name}{{{MOUNT},{OWNER}}} 4096" for name in ["orphans", "orphan_bytes", "orphan_oldest_age_seconds"]),
        f"leaked_bytes_total{{{OWNER}}} {int(age) << 20}",
        f'uncollected_bytes{{{MOUNT},user="1000",producer="python-shm"}} {160 << 20}',
        f'incident_timestamp_seconds{{cause="shm_full",{MOUNT},{OWN},{PROCESS}}} {START}',
        f'gc_used_again_total{{producer="torch"}} {int(age > 60)}',
        f"agent_cpu_seconds_total {age / 100}",
    ]
    return "".join(f"shmwarden_{line}\n" for line in lines)


def dcgm():
    """A MIG instance has no DCGM_FI_DEV_GPU_UTIL. A whole GPU has both metrics."""
    pod = f'Hostname="k8s-gpu-017",namespace="vision",pod="{POD}"'
    return f"""\
DCGM_FI_PROF_GR_ENGINE_ACTIVE{{gpu="0",GPU_I_ID="7",{pod}}} 0.62
DCGM_FI_PROF_GR_ENGINE_ACTIVE{{gpu="0",GPU_I_ID="8",{pod}}} 0.58
DCGM_FI_DEV_GPU_UTIL{{gpu="1",hostname="k8s-gpu-017",hpc_job="81234"}} 97
DCGM_FI_PROF_GR_ENGINE_ACTIVE{{gpu="1",hostname="k8s-gpu-017",hpc_job="81234"}} 0.9
DCGM_FI_DEV_GPU_UTIL{{gpu="2",Hostname="k8s-gpu-017",namespace="vision",pod="healthy"}} 75
"""
