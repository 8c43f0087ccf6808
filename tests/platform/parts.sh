# shellcheck shell=bash disable=SC2154 # tests/platform/suite sets the variables.
# What each part of tests/platform/suite runs. A part has the packages in $dist, and a folder of its own in $work.

cache=${SHMWARDEN_TEST_CACHE:-/var/cache/shmwarden-tests}
# The commit of the release that an upgrade starts from.
earlier_release=cc9bb5f

# from_conda NAME PACKAGE...: installs the packages, and prints their folder.
from_conda() {
    (
        flock 9
        [ -d "$cache/$1/conda-meta" ] || micromamba create --quiet --yes --prefix "$cache/$1" --channel conda-forge "${@:2}" >&2
    ) 9>"$cache/$1.lock"
    echo "$cache/$1"
}

kubernetes_programs() {
    echo "$(from_conda kubernetes kubernetes-{node,server,client}=1.34 kubernetes-helm etcd)/bin"
}

# guest SCRIPT [OPTION]... [-- ARGUMENT]
guest() {
    local script=$1 options=()
    shift
    while [ $# -gt 0 ] && [ "$1" != -- ]; do options+=("$1") && shift; done
    # This leaves out the folder of aarch64 packages.
    mkdir "$work/dist"
    cp "$dist"/shmwarden* "$work/dist/"
    tests/guest/run --timeout 3600 --copy "$work/dist:/guest/dist" --copy tests/platform/guest:/guest/tests \
        "${options[@]}" "tests/platform/guest/$script" "${@:2}"
}

# arm_guest RELEASE KERNEL_PACKAGE ARGUMENT...
arm_guest() {
    local image
    image=$(tests/guest/arm/image "$1" "$2")
    tests/guest/arm/run "$image" --copy "$dist/aarch64:/guest/dist" --copy tests/platform/guest:/guest/tests \
        tests/platform/guest/arm.sh "${@:3}"
}

in_sandbox() {
    SHMWARDEN_TEST_SCRATCH=$(mktemp -d -p "$work") \
        unshare --mount --pid --ipc --net --cgroup --fork --mount-proc --kill-child sh tests/support/sandbox.sh "$@"
}

# render NAME [HELM OPTION]...: the chart's objects as one JSON array, for kubelet.sh.
render() {
    mkdir -p "$work/charts"
    in_sandbox "$(kubernetes_programs)/helm" template shmwarden "$dist"/shmwarden-*.tgz --namespace monitoring --kube-version 1.34.0 \
        --set podMonitor.enabled=true,config.gc.min_age=2s,config.gc.interval=2s,config.scan.cpu_percent=20 "${@:2}" |
        /usr/bin/python3 -c 'import json, sys, yaml; json.dump(list(yaml.safe_load_all(sys.stdin)), sys.stdout)' \
            >"$work/charts/$1.json"
}

# kubelet_guest CGROUP_DRIVER [OPTION]...
kubelet_guest() {
    render agent
    render enforcer --set config.gc.mode=enforce
    render secure --set webConfigSecret=web,sysAdmin=true
    guest kubelet.sh --image platform --memory 2048 --copy "$work/charts:/guest/charts" \
        --copy "$(kubernetes_programs)/kubelet:/usr/local/bin/kubelet" "${@:2}" -- "$1"
}

runs_on_oldest_glibc() {
    local libraries
    libraries=$(echo "$(from_conda glibc-2.28 sysroot_linux-64=2.28)"/*/sysroot/lib64)
    tar -xf "$dist"/shmwarden-*-linux-*.tar.gz -C "$work"
    in_sandbox env LD_BIND_NOW=1 "$libraries/ld-2.28.so" --library-path "$libraries" "$work"/shmwarden-*/bin/shmwarden \
        status
}

# check_contents FOLDER MACHINE DEBIAN_ARCHITECTURE
check_contents() {
    local tools=$cache/wheel-tools
    (
        flock 9
        [ -x "$tools/bin/pip" ] || python3 -m venv "$tools"
        "$tools/bin/pip" install --quiet --disable-pip-version-check pip==26.3.1 auditwheel==6.8.2 twine==7.0.0 wheel==0.48.0
    ) 9>"$tools.lock"
    PATH=$tools/bin:$PATH in_sandbox tests/platform/contents.sh "$@"
}

# main_job TORCH_ENVIRONMENT INSTALL_COMMAND FILE...
main_job() {
    in_sandbox tests/platform/main-job.sh "$cache/$1/bin/python" "${@:2}"
}

installs_with_oldest_pip() {
    python3 -m venv "$work/tools"
    "$work/tools/bin/pip" download --quiet --disable-pip-version-check --dest "$work" pip==20.3
    main_job torch-1.10 "$cache/torch-1.10/bin/python -m venv venv && source venv/bin/activate &&
        pip install --no-index pip-20.3-*.whl && pip install --no-index shmwarden-*.whl" "$work"/pip-*.whl "$dist"/*.whl
}

installs_with_cargo() {
    local source
    export CARGO_TARGET_DIR=$PWD/target
    cargo install --quiet --debug --locked --root "$work/from-git" --git "file://$PWD" --rev "$(git rev-parse HEAD)"
    cargo package --quiet --locked --no-verify --allow-dirty
    mkdir "$work/crate"
    tar -xf "$(cargo pkgid | sed 's|.*[#@]\(.*\)|target/package/shmwarden-\1.crate|')" -C "$work/crate" --strip-components 1
    cargo install --quiet --debug --locked --root "$work/from-crate" --path "$work/crate"
    rm -r "$work/crate"
    for source in git crate; do
        # shellcheck disable=SC2016 # The user's shell expands it.
        main_job torch-current 'PATH=$HOME:$PATH' "$work/from-$source/bin/shmwarden"
    done
}

build_for_arm() {
    local target=aarch64-unknown-linux-gnu
    [ -d "$(rustc --print target-libdir --target "$target")" ] || rustup target add "$target"
    # Cargo locks its folder, so with one folder this build would wait for the other.
    CARGO_TARGET_DIR=${CARGO_TARGET_DIR:-target}/arm packaging/build --arch aarch64 --out "$dist/aarch64"
}

run_part() {
    local cgroup_v1=(--kernel-arg systemd.unified_cgroup_hierarchy=0) earlier_deb
    # shellcheck disable=SC2016 # The user's shell expands the install commands.
    case $1 in
    build)
        packaging/build --out "$dist"
        packaging/build --out "$dist" --revision 2 deb rpm
        ;;
    arm-build) build_for_arm ;;
    lintian) lintian --fail-on error "$dist"/shmwarden_*-1_*.deb ;;
    contents) check_contents "$dist" x86_64 amd64 ;;
    arm-contents) check_contents "$dist/aarch64" aarch64 arm64 ;;
    glibc) runs_on_oldest_glibc ;;
    wheel) main_job torch-current 'python3 -m venv venv && source venv/bin/activate && pip install --no-index *.whl' "$dist"/*.whl ;;
    wheel-old-pip) installs_with_oldest_pip ;;
    deb) main_job torch-current 'dpkg-deb --extract *.deb root && PATH=$HOME/root/usr/bin:$PATH' "$dist"/shmwarden_*-1_*.deb ;;
    cargo-install) installs_with_cargo ;;
    systemd | old-kernel) guest "$1.sh" ;;
    upgrade)
        earlier_deb=$(tests/platform/earlier-deb "$earlier_release")
        guest upgrade.sh --copy "$earlier_deb:/guest/earlier.deb"
        ;;
    mappings) guest mappings.sh --memory 2048 ;;
    systemd-debian11) guest systemd.sh --image base@bullseye ;;
    systemd-debian13) guest systemd.sh --image base@trixie ;;
    other-packages | containers | relief | slurm) guest "$1.sh" --image platform ;;
    containers-cgroup-v1 | relief-cgroup-v1 | slurm-cgroup-v1) guest "${1%-cgroup-v1}.sh" --image platform "${cgroup_v1[@]}" ;;
    kubelet) kubelet_guest systemd ;;
    kubelet-cgroup-v1) kubelet_guest cgroupfs "${cgroup_v1[@]}" ;;
    apiserver)
        PATH=$PATH:$(kubernetes_programs) in_sandbox \
            tests/platform/apiserver.sh "$dist" "${OPERATOR_CRDS:-tests/platform/operator-types}"
        ;;
    arm) arm_guest trixie linux-image-arm64-16k 16384 hooks ;;
    arm-debian12) arm_guest bookworm linux-image-cloud-arm64 4096 no-hooks ;;
    esac
}
