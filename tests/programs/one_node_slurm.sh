#!/bin/sh
# Starts a Slurm cluster of one node on loopback, with its files in the working folder. Needs root and a sandbox.
set -e
# Slurm resolves nothing on a host whose only address is 127.0.0.1.
ip address add 127.0.0.2/8 dev lo
echo CgroupPlugin=cgroup/v1 >cgroup.conf
mkdir slurm-state slurm-spool
cat >slurm.conf <<END
ClusterName=test
SlurmctldHost=$(hostname -s)(127.0.0.1)
AuthType=auth/none
CredType=cred/none
SlurmUser=root
StateSaveLocation=$PWD/slurm-state
SlurmdSpoolDir=$PWD/slurm-spool
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SlurmdParameters=config_overrides
NodeName=node NodeAddr=127.0.0.1 NodeHostname=$(hostname -s) CPUs=2
PartitionName=all Nodes=node Default=YES
END
export SLURM_CONF="$PWD/slurm.conf"
/usr/sbin/slurmctld -D >slurmctld.log 2>&1 &
/usr/sbin/slurmd -D -N node >slurmd.log 2>&1 &
