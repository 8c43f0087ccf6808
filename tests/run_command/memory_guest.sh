#!/bin/bash
# Jobs that the kernel kills for lack of memory, under `shmwarden run` without root. For a guest.
cd /tmp || exit
cat >job.py <<'END'
import os, signal, sys, time
if sys.argv[1] == "kill":
    os.kill(os.getpid(), signal.SIGKILL)
segment = os.open("/dev/shm", os.O_TMPFILE | os.O_RDWR)
# Make the OOM killer pick this process. It would pick a real job anyway, which is far larger than shmwarden.
with open("/proc/self/oom_score_adj", "w") as score:
    score.write("1000")
while True:
    os.write(segment, bytes(1 << 20))
    time.sleep(0.05)
END
for how in fill kill; do
    systemd-run --quiet --wait --pipe --unit "$how" --uid researcher -p MemoryMax=128M -p OOMPolicy=continue \
        shmwarden run --json -- python3 /tmp/job.py "$how" </dev/null
done
exit 0
