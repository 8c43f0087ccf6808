#!/bin/bash
# Runs in the guest. Starts processes in the cgroups that schedulers create, and prints what shmwarden makes of them.
set -euo pipefail
cd /sys/fs/cgroup
started=0

# start CGROUP COMMAND [TITLE]: starts a sleeping process. It inherits descriptor 3.
start() {
    mkdir -p "$1"
    cp /bin/sleep "/tmp/$2"
    (exec -a "${3:-$2}" "/tmp/$2" infinity) &>/dev/null &
    echo $! >"$1/cgroup.procs"
}

# job CGROUP: starts the next of job1, job2 and so on, which holds 1 MiB.
job() {
    started=$((started + 1))
    head -c 1M /dev/zero >"/dev/shm/job$started"
    start "$1" "job$started" 3<"/dev/shm/job$started"
}

# limit CGROUP MIB
limit() {
    local parent=. component
    mkdir -p "$1"
    if [ -e "$1/memory.limit_in_bytes" ]; then
        echo "$2M" >"$1/memory.limit_in_bytes"
        return
    fi
    for component in ${1//\// }; do
        echo +memory >"$parent/cgroup.subtree_control"
        parent+=/$component
    done
    echo "$2M" >"$1/memory.max"
}

# limited_job CGROUP CHILD: the limit is 100 MiB plus the job's number.
limited_job() {
    limit "$1" $((101 + started))
    job "$1/$2"
}

set -f
execute=_var_lib_condor_execute
if [ -d freezer ]; then
    limited_job 'memory/pbs_jobs.service/jobid/12[3].head' .
    limited_job "memory/htcondor/condor_${execute}_slot1_1@gpu3.example" .
    job freezer/slurm/uid_1000/job_81234/step_0
    job freezer/slurm/uid_1000/job_81235/step_batch
else
    limited_job pbs_jobs.service/jobs/12345.1 1
    limited_job pbs_jobs.service/jobs/12346.3 1
    for slot in "$execute"_slot1_{1,2}@gpu3.example; do
        limited_job "hpc/condor.service/htcondor/$slot.slice" "$slot.scope"
    done
    slurm_job=hpc/slurmstepd.scope/sEKNKTV3WPV500
    limited_job $slurm_job step_0/user/task_0
    limited_job "$slurm_job/step_0/user/task_1/htcondor/_tmp_execute_slot1@glidein_7@gpu3.slice" slot.scope
    start $slurm_job/step_0/slurm slurmstepd 'slurmstepd: [81234.0]'
    job hpc/slurmstepd.scope/slurmd
fi

for probe in procfs bpf; do
    shmwarden ps --json --probe $probe
    echo =====
done
shmwarden status --json
echo =====
shmwarden serve &>/tmp/agent.log &
until curl -sf http://127.0.0.1:10746/-/ready >/dev/null; do
    kill -0 $!
    sleep 2
done
curl -sf http://127.0.0.1:10746/metrics
