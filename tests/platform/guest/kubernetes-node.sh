# shellcheck shell=bash
# A standalone kubelet on containerd, for kubelet.sh. It runs the pods in $manifests.

manifests=/etc/kubernetes/manifests

import_busybox() {
    local parts layer
    parts=$(mktemp -d)
    busybox_root >"$parts/layer.tar"
    layer=sha256:$(sha256sum <"$parts/layer.tar" | cut -d' ' -f1)
    jq -n --arg layer "$layer" '{architecture: "amd64", os: "linux", rootfs: {type: "layers", diff_ids: [$layer]},
        config: {Env: ["PATH=/bin"], Cmd: ["sleep", "inf"]}}' >"$parts/config.json"
    echo '[{"Config": "config.json", "RepoTags": ["busybox:local"], "Layers": ["layer.tar"]}]' >"$parts/manifest.json"
    tar -c -C "$parts" manifest.json config.json layer.tar | ctr -n k8s.io images import - >/dev/null
}

# start_node systemd|cgroupfs
start_node() {
    mkdir -p "$manifests" /etc/cni/net.d
    cat >/etc/cni/net.d/10-pods.conflist <<END
{"cniVersion": "0.4.0", "name": "pods", "plugins": [
  {"type": "ptp", "ipam": {"type": "host-local", "subnet": "10.88.0.0/24"}}]}
END
    cat >/etc/containerd/config.toml <<END
version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "docker.io/library/busybox:local"
cni.bin_dir = "/usr/lib/cni"
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
options.SystemdCgroup = $([ "$1" = systemd ] && echo true || echo false)
END
    cat >/etc/kubernetes/kubelet.yaml <<END
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
staticPodPath: $manifests
cgroupDriver: $1
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
enableServer: false
readOnlyPort: 10255
address: 127.0.0.1
authentication: {webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
makeIPTablesUtilChains: false
localStorageCapacityIsolation: false
fileCheckFrequency: 5m
runtimeRequestTimeout: 10m
featureGates: {KubeletCrashLoopBackOffMax: true}
crashLoopBackOff: {maxContainerRestartPeriod: 30s}
END
    # The kubelet needs an address for the node. This link is not connected to anything.
    ip link add node type veth peer name nowhere
    ip address add 10.89.0.1/24 dev node
    ip link set node up
    systemctl start containerd
    import_busybox
    systemd-run --quiet --unit kubelet --setenv GOGC=800 \
        kubelet --config /etc/kubernetes/kubelet.yaml --node-ip 10.89.0.1 --housekeeping-interval 1m
}

# pod_status NAME [JQ FILTER]. A static pod's name ends with the node's name.
pod_status() {
    curl -sSf http://127.0.0.1:10255/pods |
        jq -er --arg name "$1-guest" ".items[] | select(.metadata.name == \$name) | .status | ${2:-.}"
}
