#!/bin/bash
# Test the image and the chart's pod spec under a real kubelet. The argument is the cgroup driver.
# /guest/charts holds Helm's output for three sets of values.
# shellcheck source=tests/platform/guest/lib.sh
source /guest/tests/lib.sh
# shellcheck source=tests/platform/guest/kubernetes-node.sh
source /guest/tests/kubernetes-node.sh
logged_units=(kubelet)
timeout_seconds=600
trap '[ $? = 0 ] || { show_logs; tail -n 20 /var/log/pods/*/*/*; } >&2' EXIT

# run_agent NAME: runs the DaemonSet's pod as a static pod. Such a pod cannot mount a
# ConfigMap or a Secret, so each becomes a folder with the same files. Nothing else changes.
run_agent() {
    local name=$1
    rm -f "$manifests/agent.json"
    eventually "no earlier agent runs" not pgrep -x shmwarden
    cp "/guest/charts/$name.json" chart.json
    mkdir -p /srv/config
    jq -r '.[] | select(.kind == "ConfigMap") | .data["config.toml"]' chart.json >/srv/config/config.toml
    jq --arg name "$name" '.[] | select(.kind == "DaemonSet") | .spec.template
        | . + {apiVersion: "v1", kind: "Pod"} | .metadata += {name: $name, namespace: "monitoring"}
        | .spec.volumes[] |= if .configMap or .secret then {name, hostPath: {path: "/srv/\(.name)"}} else . end' \
        chart.json >agent.json
    mv agent.json "$manifests/"
    eventually "the chart's pod is ready ($name)" pod_status "$name" '.containerStatuses[0].ready'
    agent_url=http://$(pod_status "$name" .podIP):10746
}

# A trainer that needs 40 of its emptyDir's 64 MiB, in a file named as PyTorch names them.
run_trainer() {
    # shellcheck disable=SC2016 # The pod's shell expands the script. Kubernetes turns $$ into $.
    jq -n --arg script 'umask 077; exec 3>/dev/shm/torch_$$$$_${RANDOM}_0
        dd if=/dev/zero bs=1M count=40 >&3 && exec sleep 77777' '{
        apiVersion: "v1", kind: "Pod", metadata: {name: "train-7", namespace: "vision"},
        spec: {
            terminationGracePeriodSeconds: 1,
            containers: [{name: "trainer", image: "busybox:local", command: ["sh", "-c", $script],
                securityContext: {runAsUser: 1000}, resources: {limits: {memory: "200Mi"}},
                volumeMounts: [{name: "shm", mountPath: "/dev/shm"}]}],
            volumes: [{name: "shm", emptyDir: {medium: "Memory", sizeLimit: "64Mi"}}]}}' >trainer.json
    mv trainer.json "$manifests/"
}

# Scrapes as the Prometheus Operator would for the chart's PodMonitor. The operator labels the target
# with the agent's own pod, and then applies the PodMonitor's rules.
start_prometheus() {
    jq --arg target "${agent_url#http://}" '.[] | select(.kind == "PodMonitor") | .spec.podMetricsEndpoints[0] | {
        scrape_configs: [{job_name: "shmwarden", scrape_interval: "5s", honor_labels: .honorLabels,
            static_configs: [{targets: [$target], labels: {namespace: "monitoring", pod: "agent-guest",
                container: "shmwarden", __meta_kubernetes_pod_node_name: "guest"}}],
            relabel_configs: [.relabelings[] | with_entries(.key |= gsub("Label"; "_label"))]}]}' chart.json >prometheus.yml
    systemd-run --quiet --same-dir --unit scraper prometheus --config.file prometheus.yml --web.listen-address 127.0.0.1:9090
}

query_finds() {
    json_has '.data.result != []' curl -sSf http://127.0.0.1:9090/api/v1/query --data-urlencode "query=$1"
}

in_agent_pod() {
    nsenter --target "$(pgrep -ox shmwarden)" --mount --cgroup --ipc --net /usr/bin/shmwarden "$@"
}

start_node "$1"
ctr -n k8s.io images import /guest/dist/shmwarden-*-image-*.tar >/dev/null
run_trainer
run_agent agent
trainer=(namespace=vision pod=train-7-guest)

eventually "the agent names the pod and its container" metric_is "$(mib 40)" workload_shm_bytes "${trainer[@]}" container=trainer
check "the container has its memory limit" metric_is "$(mib 200)" workload_memory_limit_bytes "${trainer[@]}" container=trainer
check "the container has its user" metric_is "$(mib 40)" workload_shm_bytes "${trainer[@]}" user=researcher
check "the emptyDir belongs to the pod" metric_is 1 mount_info mount=vision/train-7-guest:shm "${trainer[@]}"
check "the emptyDir has its size" metric_is "$(mib 64)" mount_size_bytes mount=vision/train-7-guest:shm
check "the agent reads every process" metric_is 0 blind_spots reason=denied_processes
check "the agent runs under seccomp" grep -q '^Seccomp:.2' "/proc/$(pgrep -ox shmwarden)/status"
check "the BPF probe loads" metric_is 1 probe_info probe=bpf
check "commands work in the agent's pod" prints vision/train-7 in_agent_pod status

start_prometheus
eventually "the workload's pod and namespace survive the scrape" \
    query_finds 'shmwarden_workload_shm_bytes{namespace="vision", pod="train-7-guest", container="trainer", instance="guest"}'
check "the agent's own pod is not put on the node's series" query_finds 'shmwarden_mount_used_bytes{mount="/dev/shm", pod="", namespace=""}'
systemctl stop scraper

kill -KILL "$(pgrep -xf 'sleep 77777')"
eventually "the killed container's file puts the pod in a crash loop" pod_status train-7 \
    '.containerStatuses[0] | .restartCount >= 2 and .state.waiting.reason == "CrashLoopBackOff"'
eventually "in dry-run the agent shows the orphan" metric_reaches "$(mib 40)" orphan_bytes producer=torch
check "in dry-run the agent removes nothing" not metric_reaches 1 gc_freed_bytes_total

run_agent enforcer
eventually "in enforce the agent removes the orphan" metric_reaches "$(mib 40)" gc_freed_bytes_total
eventually "the crash loop ends" pgrep -xf 'sleep 77777'
passes=$(metric gc_passes_total)
eventually "more passes run" metric_reaches $((passes + 4)) gc_passes_total
check "the running trainer keeps its file" metric_is "$(mib 40)" segment_bytes kind=named producer=torch verdict=in_use
check "the audit log is on the node" grep -rq torch_1_ /var/lib/shmwarden

collects_beside_a_busy_job

mkdir /srv/web
openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=shmwarden \
    -addext subjectAltName=DNS:shmwarden -keyout /srv/web/tls.key -out /srv/web/tls.crt 2>/dev/null
echo 'tls_server_config: {cert_file: tls.crt, key_file: tls.key}' >/srv/web/web.yml
run_agent secure
eventually "the agent serves TLS with a web config, and with sysAdmin enters every IPC namespace" \
    prints '^shmwarden_blind_spots\{reason="ipc_namespaces"\} 0' \
    curl -sS --cacert /srv/web/tls.crt --connect-to "::${agent_url#http://}" https://shmwarden/metrics
