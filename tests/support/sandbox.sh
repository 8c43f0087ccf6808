#!/bin/sh
# The first process of a sandbox: hides the machine's own shared memory, cgroups, agent and config,
# then runs its arguments, reaping orphans while it waits.
set -e
PATH=$PATH:/usr/sbin:/sbin
mount -t tmpfs -o size=64m shm /dev/shm
for folder in /sys/fs/cgroup /run /var/log /var/lib/shmwarden /etc/shmwarden; do
    if [ -d "$folder" ]; then mount -t tmpfs -o mode=755 hidden "$folder"; fi
done
# `leave FILE...` creates leftover files, as `leave` in shm.rs does. Each has a count of 1 at its start and at its end,
# so it passes both PyTorch's and NCCL's content test.
mkdir /run/bin
PATH=/run/bin:$PATH
cat >/run/bin/leave <<'END'
#!/bin/sh
umask 077
for file; do { printf '\1\0\0\0'; head -c 4084 /dev/zero; printf '\1\0\0\0'; } >"$file"; done
END
chmod +x /run/bin/leave
# On a remount, mount(8) passes the existing options again. Their uid= is a host uid, which the kernel refuses in a user
# namespace. So wrap mount to omit them, except in the initial user namespace, which maps 4294967295 uids.
if ! grep -q 4294967295 /proc/self/uid_map; then
    printf '#!/bin/sh\nexec %s --options-mode=ignore "$@"\n' "$(command -v mount)" >/run/bin/mount
    chmod +x /run/bin/mount
fi
ip link set lo up
chmod 755 "${SHMWARDEN_TEST_SCRATCH:?}"
"$@"
exit $?
