#!/bin/bash
# Runs in a guest: the packaged unit with an exporter's flags, a late certificate, credentials and a socket unit.
set -euxo pipefail
trap '[ $? = 0 ] || journalctl --no-pager --lines 40 --unit shmwarden' EXIT

eventually() {
    for _ in {1..120}; do
        "$@" && return
        sleep 1
    done
    return 1
}

property_has() {
    [[ $(systemctl show --value --property "$1" shmwarden) == *"$2"* ]]
}

serves() {
    curl --silent --insecure --max-time 60 "$1" | grep ^shmwarden_build_info
}

# logged PRIORITY JQ_CONDITION
logged() {
    journalctl --output cat --unit shmwarden --priority "$1..$1" | jq -Rse "split(\"\\n\") | any(fromjson? | $2)"
}

useradd --system shmwarden
mkdir -p /etc/shmwarden /etc/systemd/system/shmwarden.service.d
[ -z "$(systemd-analyze verify --man=no shmwarden.service 2>&1)" ]

# The service starts without its certificate, and serves once the certificate is there.
echo 'tls_server_config: {cert_file: node.crt, key_file: node.key}' >/etc/shmwarden/web.yml
flags='--probe=procfs --log.format=json --web.telemetry-path=/shm'
echo "ARGS=$flags --web.config.file=/etc/shmwarden/web.yml" >/etc/default/shmwarden
systemctl daemon-reload
systemctl start shmwarden
eventually property_has StatusText 'serving no metrics'
eventually logged err '.level == "ERROR" and (.msg | contains("node.crt"))'
cp /guest/certificates/* /etc/shmwarden
eventually serves https://127.0.0.1:10746/shm
property_has NRestarts 0

# A reload checks the web config that ARGS names.
systemctl reload shmwarden
eventually logged info '.msg | startswith("reloaded the config")'
eventually property_has SubState running
echo 'basic_auth_users:' >>/etc/shmwarden/web.yml
if systemctl reload shmwarden; then exit 1; fi
eventually property_has StatusText 'the new web config was refused'
serves https://127.0.0.1:10746/shm

# With that file the service fails, and is not restarted.
if systemctl restart shmwarden; then exit 1; fi
property_has ExecMainStatus 2
property_has ActiveState failed

# A socket unit, and a key that is a credential.
printf '[Socket]\nListenStream=9100\nListenStream=127.0.0.1:9101\n' >/etc/systemd/system/shmwarden.socket
cat >/etc/systemd/system/shmwarden.service.d/web.conf <<END
[Unit]
Requires=shmwarden.socket
[Service]
LoadCredential=key:/guest/certificates/node.key
END
echo 'tls_server_config: {cert_file: node.crt, key_file: /run/credentials/shmwarden.service/key}' >/etc/shmwarden/web.yml
echo "ARGS=$flags --web.config.file=/etc/shmwarden/web.yml --web.systemd-socket" >/etc/default/shmwarden
systemctl daemon-reload
systemctl start shmwarden
serves 'https://[::1]:9100/shm'
serves https://127.0.0.1:9101/shm
if serves https://127.0.0.1:10746/shm; then exit 1; fi
systemctl reload shmwarden
systemctl restart shmwarden
serves https://127.0.0.1:9100/shm
systemctl stop shmwarden
property_has Result success
echo 'the unit works'
