# shellcheck shell=bash
# Assertions for the platform scripts. The first failed assertion ends the script.
set -Eeuo pipefail
trap 'echo "FAILED: ${BASH_SOURCE[0]}:$LINENO: $BASH_COMMAND" >&2' ERR

passed() {
    echo "ok: $1"
}

failed() {
    echo "FAILED: $1" >&2
    exit 1
}

# check DESCRIPTION COMMAND...
check() {
    "${@:2}" >/dev/null || failed "$1"
    passed "$1"
}

# eventually DESCRIPTION COMMAND...: like check, but retries the command for up to $timeout_seconds.
eventually() {
    local deadline=$((SECONDS + ${timeout_seconds:-300})) output began=$SECONDS
    until output=$("${@:2}" 2>&1); do
        [ "$SECONDS" -lt "$deadline" ] || failed "$1: $output"
        # Under emulation, polling takes CPU time from the agent, so sleep longer than the command ran.
        sleep $((1 + 2 * (SECONDS - began)))
        began=$SECONDS
    done
    passed "$1"
}

not() {
    ! "$@"
}

same() {
    [ "$1" = "$2" ] || { echo "expected $2, got $1" >&2 && false; }
}

# Succeeds if the jq filter $1 is true for the command's output.
json_has() {
    local output
    output=$("${@:2}") && jq -e "$1" <<<"$output" >/dev/null
}

# Succeeds if the command prints a line that matches $1. The command's exit status is ignored.
prints() {
    grep -qE -- "$1" <<<"$("${@:2}" 2>&1 || true)"
}
