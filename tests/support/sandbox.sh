#!/bin/sh
# The first process of a sandbox: hides the machine's own shared memory, cgroups, agent and config,
# then runs its arguments, reaping orphans while it waits.
set -e
PATH=$PATH:/usr/sbin:/sbin
mount -t tmpfs -o size=64m shm /dev/shm
for folder in /sys/fs/cgroup /run /var/log /var/lib/shmwarden /etc/shmwarden; do
    if [ -d "$folder" ]; then mount -t tmpfs -o mode=755 hidden "$folder"; fi
done
ip link set lo up
chmod 755 "${SHMWARDEN_TEST_SCRATCH:?}"
"$@"
exit $?
