# packaging/build fills in this template and stages the files.
%global debug_package %{nil}
%global __os_install_post %{nil}
%global _build_id_links none
%global _buildhost localhost
%global _binary_payload w6.xzdio
%global _binary_filedigest_algorithm 8
%global use_source_date_epoch_as_buildtime 1
%global clamp_mtime_to_source_date_epoch 1

Name: shmwarden
Version: @VERSION@
Release: @REVISION@
Summary: Shared memory monitor for GPU nodes
License: @LICENSE@
Packager: @MAINTAINER@
Requires(pre): /usr/sbin/useradd

%description
Tracks every shared memory segment to its process and workload, exports
Prometheus metrics, warns before a job hits a limit, explains a failure
afterwards, and removes orphaned segments by policy.

%install
mkdir -p "%{buildroot}"
cp -a "%{staged}/." "%{buildroot}"

%pre
getent passwd shmwarden >/dev/null ||
    useradd --system --user-group --home-dir /var/lib/shmwarden --no-create-home --shell /sbin/nologin shmwarden

%post
if [ "$1" = 1 ] && command -v systemctl >/dev/null; then
    systemctl --quiet enable shmwarden.service || true
fi
if [ -d /run/systemd/system ]; then
    systemctl daemon-reload || true
    if [ "$1" = 1 ]; then
        systemctl start shmwarden.service || true
    else
        systemctl try-restart shmwarden.service || true
    fi
fi
cat /usr/share/shmwarden/install-message || true

%preun
if [ "$1" = 0 ] && command -v systemctl >/dev/null; then
    systemctl --quiet disable shmwarden.service || true
    [ ! -d /run/systemd/system ] || systemctl stop shmwarden.service || true
    find /etc/systemd/system/shmwarden.service.d -lname '/usr/share/shmwarden/*' -delete || true
fi

%postun
[ ! -d /run/systemd/system ] || systemctl daemon-reload || true

%files
%defattr(-, root, root, -)
%dir /etc/shmwarden
%config(noreplace) /etc/shmwarden/config.toml
%dir /etc/systemd/system/shmwarden.service.d
/usr/bin/shmwarden
/usr/lib/systemd/system/shmwarden.service
/usr/share/shmwarden
/usr/share/bash-completion/completions/shmwarden
/usr/share/fish/vendor_completions.d/shmwarden.fish
/usr/share/zsh/site-functions/_shmwarden
%doc /usr/share/man/man1/shmwarden*
%doc /usr/share/doc/shmwarden
