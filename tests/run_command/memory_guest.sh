#!/bin/bash
# Runs the jobs that /opt/jobs lists under a memory limit, and under `shmwarden run` without root. For a guest.
read -ra jobs </opt/jobs
for job in "${jobs[@]}"; do
    systemd-run --quiet --wait --pipe --collect --uid researcher -p MemoryMax=128M -p OOMPolicy=continue \
        shmwarden run --json -- python3 /opt/memory_job.py "$job" </dev/null
    rm -f /dev/shm/filled
done
exit 0
