#!/bin/bash
# Test the packaged agent, epilog and health check with Slurm jobs.
# shellcheck source=tests/platform/guest/lib.sh
source /guest/tests/lib.sh
# shellcheck source=tests/platform/guest/slurm-node.sh
source /guest/tests/slurm-node.sh
logged_units+=(slurmd slurmctld)

# Submits a job and prints its number. The job holds a PyTorch file of 16 MiB, and touches the file every second.
submit() {
    # shellcheck disable=SC2016 # The job's shell expands the variables.
    runuser -u researcher -- sbatch --parsable --chdir /tmp --mem 200 --wrap '
        umask 077; file=/dev/shm/torch_$$_${SLURM_JOB_ID}_0; exec 3>$file
        head -c 16M /dev/zero >&3; while sleep 1; do touch $file; done'
}

has_file() {
    compgen -G "/dev/shm/torch_*_$1_0"
}

drain_reason_is() {
    same "$(sinfo --noheader --format '%T %E')" "drained $1"
}

install_deb 1
configure_gc dry-run
start_slurm Epilog=/usr/share/shmwarden/slurm/epilog \
    HealthCheckProgram=/usr/share/shmwarden/slurm/health-check HealthCheckInterval=10

dry_run_job=$(submit)
eventually "a job starts under dry-run" has_file "$dry_run_job"
scancel "$dry_run_job"
eventually "the epilog says what it would remove" prints "shmwarden-epilog.*$dry_run_job: Would remove" journalctl
check "in dry-run the epilog removes nothing" has_file "$dry_run_job"
rm /dev/shm/torch_*

job=$(submit) neighbour=$(submit)
eventually "a job appears under its number" metric_is "$(mib 16)" workload_shm_bytes "hpc_job=$job" user=researcher
eventually "a second job appears under its number" metric_is "$(mib 16)" workload_shm_bytes "hpc_job=$neighbour"
check "the job has its memory limit" metric_is "$(mib 200)" workload_memory_limit_bytes "hpc_job=$job"

# Without the drop-in the agent cannot remove a user's files, so only the epilog can.
configure_gc enforce
scancel "$job"
eventually "after scancel the epilog removes the job's leftovers" not has_file "$job"
check "the neighbour keeps its file" has_file "$neighbour"
eventually "the epilog logs what it did" prints "shmwarden-epilog.*$job" journalctl
scancel "$neighbour"
eventually "the node is idle again" node_is idle

mount -o remount,size=32m /dev/shm
head -c 64M /dev/zero >/dev/shm/dataset 2>/dev/null || true
eventually "the health check drains an idle node whose /dev/shm is full" drain_reason_is 'shmwarden: shm_full'
rm /dev/shm/dataset
mount -o remount,size=400m /dev/shm
eventually "the health check resumes the node afterwards" node_is idle
scontrol update NodeName=guest State=drain Reason='new fan'
/usr/share/shmwarden/slurm/health-check
sleep 25
check "the health check keeps a drain with another reason, also when slurmd runs the check" drain_reason_is 'new fan'
scontrol update NodeName=guest State=resume

sed -i '/^Epilog=/d' /etc/slurm/slurm.conf
systemctl restart slurmctld slurmd
eventually "Slurm is back without the epilog" node_is idle
# The epilog leaves a file to the agent if the agent saw it held within the last five seconds.
rm -f /dev/shm/torch_*
add_drop_in enforce.conf
job=$(submit)
eventually "a third job starts" metric_is "$(mib 16)" workload_shm_bytes "hpc_job=$job"
scancel "$job"
eventually "after scancel the agent alone removes the job's leftovers" metric_is "$(mib 16)" gc_freed_bytes_total producer=torch
check "the leftovers are gone" not has_file "$job"

if [ -d /sys/fs/cgroup/freezer ]; then
    sed -i '/^ConstrainRAMSpace=/d' /etc/slurm/cgroup.conf
    systemctl restart slurmctld slurmd
    eventually "Slurm is back without memory cgroups" node_is idle
    job=$(submit)
    eventually "the freezer names a job without a memory cgroup" metric_is "$(mib 16)" workload_shm_bytes "hpc_job=$job"
    check "that job has no memory limit" metric_is absent workload_memory_limit_bytes "hpc_job=$job"
    scancel "$job"
fi
