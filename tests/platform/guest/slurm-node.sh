# shellcheck shell=bash
# A Slurm cluster of one node, for slurm.sh.

# start_slurm [LINE OF slurm.conf]...
start_slurm() {
    {
        cat <<END
ClusterName=test
SlurmctldHost=guest(127.0.0.1)
SlurmUser=slurm
SlurmctldPidFile=/run/slurmctld.pid
SlurmdPidFile=/run/slurmd.pid
StateSaveLocation=/var/lib/slurm/slurmctld
SlurmdSpoolDir=/var/lib/slurm/slurmd
SlurmdParameters=config_overrides
MessageTimeout=60
BatchStartTimeout=120
ReturnToService=2
FirstJobId=81234
ProctrackType=proctrack/cgroup
TaskPlugin=task/cgroup
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
NodeName=guest NodeAddr=127.0.0.1 CPUs=2 RealMemory=800
PartitionName=all Nodes=guest Default=yes State=up
END
        printf '%s\n' "$@"
    } >/etc/slurm/slurm.conf
    printf 'CgroupAutomount=yes\nConstrainRAMSpace=yes\n' >/etc/slurm/cgroup.conf
    # Slurm resolves no name, not even its own, on a machine with only loopback. This link is not connected to anything.
    ip link add node type veth peer name nowhere
    ip address add 10.89.0.1/24 dev node
    systemctl start munge slurmctld slurmd
    eventually "the Slurm node is up" node_is idle
}

node_is() {
    same "$(sinfo --noheader --format %T)" "$1"
}
