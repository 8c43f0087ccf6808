#!/bin/bash
# A job of four processes under `shmwarden run`, in cgroups that limit them. For a guest.
for tasks in 4 6 8 2048; do
    systemd-run --quiet --wait --pipe --uid researcher -p TasksMax="$tasks" \
        shmwarden run -- sh -ec 'sleep 2 & sleep 2 & sleep 2 & wait; echo passed' </dev/null 2>&1
done
