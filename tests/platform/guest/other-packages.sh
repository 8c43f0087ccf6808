#!/bin/bash
# Install, upgrade and remove the .rpm and the tarball. The guest is Debian, so rpm runs
# the real scripts but cannot resolve dependencies.
# shellcheck source=tests/platform/guest/lib.sh
source /guest/tests/lib.sh

paths_exist() {
    grep -rhoE '/usr/[a-z/]*shmwarden/[a-z.]+' "$1"/{prometheus,grafana} | sort -u | xargs -r ls -d | grep runbooks
}

# test_package NAME PREFIX INSTALL UPGRADE REMOVE, where the last three are commands.
test_package() {
    local name=$1 prefix=$2 pid
    $3 >install.log
    hash -r
    check "$name: one command gives metrics" metric_is 1 build_info
    check "$name: the agent listens on loopback only" listens_on 127.0.0.1:10746
    check "$name: the page that the install message names exists" test -f "$(grep -o '/usr/.*tls.md' install.log)"
    open_the_port
    check "$name: the steps of that message open the port" listens_on '*:10746'
    check "$name: the service is enabled" systemctl is-enabled shmwarden
    check "$name: man finds the pages" prints min-age man shmwarden-gc

    check "$name: the paths in the rules and provisioning exist" paths_exist "$prefix/share/shmwarden"

    configure_gc enforce
    eventually "$name: the log says how to allow removal" prints "ln -s $prefix/share" journalctl --unit shmwarden
    eval "$(journalctl --unit shmwarden --output cat | sed -n 's/.*under systemd, run: //p' | tail -n 1)"
    leave_orphans /dev/shm
    eventually "$name: the agent collects" metric_is "$(mib 3)" gc_freed_bytes_total

    pid=$(agent_pid)
    $4
    check "$name: an upgrade restarts the agent" test "$(agent_pid)" != "$pid"
    check "$name: an upgrade keeps the config" metric_is 1 gc_mode mode=enforce
    check "$name: an upgrade keeps the state" grep -rq torch_99999_12345_0 /var/lib/shmwarden

    $5
    check "$name: removal stops the agent" not pgrep -x shmwarden
    check "$name: removal leaves only config and state" \
        same "$(find /etc/systemd "$prefix"/{bin,lib/systemd,share} -name '*shmwarden*')" ''
    rm -r /etc/shmwarden /var/lib/shmwarden
    userdel shmwarden
}

test_package rpm /usr "rpm --install --nodeps --force-debian /guest/dist/shmwarden-*-1.*.rpm" \
    "rpm --upgrade --nodeps --force-debian /guest/dist/shmwarden-*-2.*.rpm" "rpm --erase --force-debian shmwarden"

tar -xf /guest/dist/shmwarden-*-linux-*.tar.gz
installer=$(echo ./shmwarden-*/install)
test_package tarball /usr/local "$installer" "$installer" "$installer --remove"
