# shellcheck shell=bash
# Assertions for the platform scripts. The first that fails ends the script.
set -Eeuo pipefail
trap 'echo "FAILED: ${BASH_SOURCE[0]}:$LINENO: $BASH_COMMAND" >&2' ERR

passed() {
    echo "ok: $1"
}

failed() {
    echo "FAILED: $1" >&2
    exit 1
}

# check WHAT COMMAND...
check() {
    "${@:2}" >/dev/null || failed "$1"
    passed "$1"
}

# eventually WHAT COMMAND...: as check, but it has $patience seconds to come true.
eventually() {
    local deadline=$((SECONDS + ${patience:-300})) output began=$SECONDS
    until output=$("${@:2}" 2>&1); do
        [ "$SECONDS" -lt "$deadline" ] || failed "$1: $output"
        # Under emulation, asking takes the processor from what is waited for.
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

# Succeeds if the jq filter $1 is true of what the command prints.
json_has() {
    local output
    output=$("${@:2}") && jq -e "$1" <<<"$output" >/dev/null
}

# Succeeds if the command prints a line that matches $1, whatever its status.
prints() {
    grep -qE -- "$1" <<<"$("${@:2}" 2>&1 || true)"
}
