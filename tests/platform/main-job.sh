#!/bin/bash
# Use an installed shmwarden as a researcher does: without root or the checkout, on a real PyTorch job that fails.
# This runs in the test sandbox.
#
#   tests/platform/main-job.sh PYTHON INSTALL_COMMAND [FILE]...
#
# PYTHON has PyTorch. The user gets a copy of each FILE, and runs INSTALL_COMMAND in the same shell as the checks.
# That command must put shmwarden in the PATH.
# shellcheck source=tests/platform/guest/checks.sh
source tests/platform/guest/checks.sh

become_researcher() {
    local home=${SHMWARDEN_TEST_SCRATCH:?this must run in the sandbox}/home checkout=$PWD
    install -D -t "$home/tests/platform/guest" tests/platform/guest/checks.sh
    install -t "$home" "$0" tests/programs/failing_jobs.py "${@:3}"
    chown -R 1000:1000 "$home"
    cd "$home"
    mount -t tmpfs hidden "$checkout"
    # PyTorch's four workers need 72 MiB.
    mount -t tmpfs -o size=32m shm /dev/shm
    exec setpriv --reuid 1000 --regid 1000 --clear-groups \
        env -i HOME="$home" PATH=/run/bin:/usr/bin:/bin LANG=C.UTF-8 ./main-job.sh "$1" "$2"
}

[ "$(id -u)" != 0 ] || become_researcher "$@"
python=$1
trap '[ $? = 0 ] || tail -n 30 ./*.log >&2' EXIT

eval "$2" >install.log
check "shmwarden is installed in the user's home" prints "^$HOME/" command -v shmwarden

status=0
shmwarden run --report report.json -- "$python" failing_jobs.py load_images >job.log 2>&1 || status=$?
check "run ends as the job did" same "$status" 1
check "run confirms that /dev/shm was full" jq -e '.findings[0] | .cause == "shm_full" and .certainty == "confirmed"' report.json
check "run prints its report" grep -q '^shmwarden: the job failed' job.log
check "explain finds the cause in the log" json_has '.findings[0].cause == "shm_full"' shmwarden explain --json --offline job.log

rm -f /dev/shm/*
leave /dev/shm/torch_99999_1_0 /dev/shm/torch_99999_2_0
exec 3</dev/shm/torch_99999_2_0
shmwarden serve >agent.log 2>&1 &
eventually "the agent reports a held segment" \
    prints '^shmwarden_segments\{.*producer="torch".*verdict="in_use".*\} 1$' curl -sS http://127.0.0.1:10746/metrics
kill $!
wait $!
shmwarden gc --apply --min-age 0s --assume-full-view >gc.log
check "gc removes the orphan, and keeps the held segment" same "$(ls /dev/shm)" torch_99999_2_0

if command -v pip | grep -q "^$HOME/"; then
    check "man finds the wheel's pages" prints min-age man shmwarden-gc
    pip uninstall --quiet --yes shmwarden
    check "pip uninstall leaves no file" same "$(find venv -iname '*shmwarden*')" ''
fi
