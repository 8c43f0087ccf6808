#!/bin/bash
# Upgrade from the .deb of an earlier release, /guest/earlier.deb, while its agent is in use.
# shellcheck source=tests/platform/guest/lib.sh
source /guest/tests/lib.sh

incidents() {
    shmwarden incidents --json | jq -c '[.incidents[] | {time, cause, workload, pid}] | sort'
}

dpkg --install /guest/earlier.deb >/dev/null
configure_gc enforce
echo 'ARGS=--probe=procfs' >/etc/default/shmwarden
leave_orphans /dev/shm
add_drop_in enforce.conf
eventually "the earlier agent removes orphans" metric_is "$(mib 3)" gc_freed_bytes_total
systemd-run --quiet --unit greedy --uid researcher --property MemoryMax=60M \
    sh -c 'head -c 40M /dev/zero >/dev/shm/greedy; until [ -e /run/more ]; do sleep 1; done; head -c 40M /dev/zero >>/dev/shm/greedy'
eventually "the earlier agent sees a job near its memory limit" \
    metric_reaches "$(mib 39)" workload_memory_shared_bytes workload=greedy.service
touch /run/more
eventually "the earlier agent records the job's OOM kill" metric_reaches 1 incidents_total cause=memory_limit
rm /dev/shm/greedy

earlier_incidents=$(incidents)
check "the earlier command lists that incident" grep -q memory_limit <<<"$earlier_incidents"
sha256sum /etc/shmwarden/config.toml /etc/default/shmwarden >config.sums
cp /var/lib/shmwarden/audit.jsonl earlier-audit.jsonl

# The packaged config has changed too, so dpkg asks which one to keep. An empty line accepts its default.
echo | install_deb 1
check "the agent runs the new binary" cmp "/proc/$(agent_pid)/exe" \
    <(dpkg-deb --fsys-tarfile /guest/dist/shmwarden_*-1_*.deb | tar -xO ./usr/bin/shmwarden)
check "the config files are unchanged" sha256sum --check config.sums
check "the mode is in effect" metric_is 1 gc_mode mode=enforce
check "the address is in effect" listens_on '*:10746'
check "the flags are in effect" metric_is 1 probe_info probe=procfs
check "the incidents are the same" same "$(incidents)" "$earlier_incidents"
check "gc --history lists the earlier removals" \
    json_has '[.removals[] | select(.name == "torch_99999_12345_0")] | length == 1' shmwarden gc --history --json

leave_orphans /dev/shm
eventually "the drop-in still lets the agent remove orphans" not has_orphans /dev/shm
eventually "gc --history lists the removals of both agents" \
    json_has '[.removals[] | select(.name == "torch_99999_12345_0")] | length == 2' shmwarden gc --history --json
check "the audit log still begins with the earlier records" \
    cmp --bytes "$(stat -c %s earlier-audit.jsonl)" earlier-audit.jsonl /var/lib/shmwarden/audit.jsonl
