#!/bin/bash
# Check that every package in a folder names its architecture, and holds the same binary as the .deb.
#
#   tests/platform/same-binary.sh FOLDER MACHINE DEBIAN_ARCHITECTURE
# shellcheck source=tests/platform/guest/checks.sh
source tests/platform/guest/checks.sh
dist=$1 machine=$2 architecture=$3
cd "${SHMWARDEN_TEST_SCRATCH:?this must run in the sandbox}"
deb=$(echo "$dist"/shmwarden_*-1_*.deb) rpm=$(echo "$dist"/shmwarden-*-1.*.rpm) image=$(echo "$dist"/shmwarden-*-image-*.tar)

check "the .deb is for $architecture" same "$(dpkg-deb --field "$deb" Architecture)" "$architecture"
dpkg-deb --extract "$deb" deb
binary=deb/usr/bin/shmwarden
# Grace Hopper nodes run kernels with pages of this size.
[ "$machine" != aarch64 ] || check "the binary's segments are aligned for pages of 64 KiB" \
    same "$(readelf --wide --segments "$binary" | awk '$1 == "LOAD" { print $NF }' | sort -u)" 0x10000
check "the .rpm is for $machine" same "$(rpm --dbpath "$PWD/rpmdb" --query --queryformat '%{ARCH}' --package "$rpm")" "$machine"
check "the .rpm holds the binary" cmp "$binary" <(rpm2cpio "$rpm" | cpio --quiet --extract --to-stdout ./usr/bin/shmwarden)
check "the tarball holds the binary" cmp "$binary" <(tar -xOf "$dist"/*-linux-"$machine".tar.gz --wildcards '*/bin/shmwarden')
check "the image is for $architecture" \
    json_has ".architecture == \"$architecture\"" tar -xOf "$image" "$(tar -xOf "$image" manifest.json | jq -r '.[0].Config')"
check "the image holds the binary" cmp "$binary" <(tar -xOf "$image" layer.tar | tar -xO ./usr/bin/shmwarden)

wheel=$(echo "$dist"/*.whl)
check "pip accepts the wheel for glibc 2.28 on $machine" \
    pip install --no-index --platform "manylinux_2_28_$machine" --only-binary :all: --target wheel --root-user-action ignore "$wheel"
check "the wheel holds the binary" cmp "$binary" wheel/bin/shmwarden
check "the wheel's RECORD matches its files" wheel unpack "$wheel"
check "twine accepts the wheel" twine check --strict "$wheel"
check "auditwheel finds nothing newer than manylinux 2.28" \
    grep -qE "consistent with the following platform tag: \"manylinux_2_(17|2[4-8])_$machine\"" <<<"$(auditwheel show "$wheel" | tr '\n' ' ')"
