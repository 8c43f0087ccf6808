#!/bin/bash
# Install the chart with Helm into a real kube-apiserver that has GKE's limit on priority classes. This needs no
# guest, so it runs in the test sandbox.
#
#   tests/platform/apiserver.sh PACKAGES_FOLDER OPERATOR_CRDS_FOLDER
# shellcheck source=tests/platform/guest/checks.sh
source tests/platform/guest/checks.sh
chart=$(echo "$1"/shmwarden-*.tgz)
operator_types=$(realpath "$2")
admission=$PWD/tests/platform/gke-admission.yaml
cd "${SHMWARDEN_TEST_SCRATCH:?this must run in the sandbox}"
export HOME=$PWD KUBECONFIG=$PWD/kubeconfig
tar -xf "$1"/shmwarden-*-linux-*.tar.gz --strip-components 1
trap '[ $? = 0 ] || tail -n 10 ./*.log >&2' EXIT

start_apiserver() {
    openssl genrsa -out accounts.key 2048 2>/dev/null
    echo 'test-token,admin,1,system:masters' >tokens.csv
    etcd --data-dir etcd >etcd.log 2>&1 &
    eventually "etcd is ready" curl -sSf http://127.0.0.1:2379/health
    kube-apiserver --etcd-servers http://127.0.0.1:2379 --bind-address 127.0.0.1 --advertise-address 127.0.0.1 \
        --endpoint-reconciler-type none --cert-dir certificates --token-auth-file tokens.csv \
        --service-account-key-file accounts.key --service-account-signing-key-file accounts.key \
        --service-account-issuer https://localhost --service-cluster-ip-range 10.90.0.0/24 \
        --admission-control-config-file "$admission" >apiserver.log 2>&1 &
    install -m600 /dev/stdin "$KUBECONFIG" <<END
apiVersion: v1
kind: Config
clusters: [{name: test, cluster: {server: "https://127.0.0.1:6443", insecure-skip-tls-verify: true}}]
users: [{name: test, user: {token: test-token}}]
contexts: [{name: test, context: {cluster: test, user: test, namespace: monitoring}}]
current-context: test
END
    eventually "the API server is ready" kubectl get --raw /readyz
}

# With these controllers and a Node object, the DaemonSet creates a pod. No kubelet runs the pod.
start_controllers() {
    kube-controller-manager --kubeconfig "$KUBECONFIG" --leader-elect=false --secure-port 0 \
        --controllers daemonset,resourcequota,serviceaccount,garbagecollector >controllers.log 2>&1 &
    kubectl create --filename - >/dev/null <<<'{"apiVersion": "v1", "kind": "Node",
        "metadata": {"name": "gpu-1", "labels": {"kubernetes.io/os": "linux"}}}'
    eventually "the controllers run" kubectl get serviceaccount default
}

# has_pod FILTER: the namespace has a pod whose spec passes the jq filter.
has_pod() {
    json_has "any(.items[].spec; $1)" kubectl get pods --output json
}

admits_pod() {
    kubectl get daemonset shmwarden --output json |
        jq '.spec.template | . + {apiVersion: "v1", kind: "Pod"} | .metadata.name = "agent"' |
        kubectl create --dry-run=server --filename -
}

# policy_allows_only PEERS: the NetworkPolicy covers the DaemonSet's pods, and opens their port only to these peers.
policy_allows_only() {
    kubectl get daemonset,networkpolicy --output json | jq -e --argjson peers "$1" '.items | map(.spec) as [$agent, $policy]
        | $policy == {podSelector: $agent.selector, policyTypes: ["Ingress"], ingress: [{from: $peers,
            ports: [{protocol: "TCP", port: $agent.template.spec.containers[0].ports[0].containerPort}]}]}'
}

rule_names() {
    grep -hoE '(alert|record)"?: "?[A-Za-z0-9_:]+' "$@" | sed -E 's/^[a-z]+"?: "?//' | sort
}

start_apiserver
kubectl create namespace monitoring >/dev/null
start_controllers
kubectl create --filename "$operator_types" >/dev/null
kubectl wait --for condition=Established --timeout 5m --all customresourcedefinitions >/dev/null

check "helm lint passes" helm lint --strict "$chart"
check "a misspelt value is refused by name" prints podmonitor helm template "$chart" --set podmonitor.enabled=true
check "the chart installs without its quota" helm install shmwarden "$chart" --set priorityClassQuota=false
eventually "GKE's rule then refuses the pod" prints 'insufficient quota to match these scopes' kubectl get events
check "so no pod exists" not has_pod true
check "the chart upgrades to its defaults" helm upgrade shmwarden "$chart" --reset-values
eventually "the quota lets the DaemonSet create its pod" has_pod '.priorityClassName == "system-node-critical"'
check "values without priorityClassQuota still get the quota" prints 'kind: ResourceQuota' helm template "$chart" --set priorityClassQuota=null
check "an ordinary priority class gets no quota" same "$(helm template "$chart" --set priorityClassName=high | sed -n 's/^kind: //p' | sort | xargs)" \
    "ConfigMap DaemonSet NetworkPolicy"
check "the chart makes a DaemonSet, its config, its policy and its quota, and asks for no API access" \
    same "$(helm get manifest shmwarden | sed -n 's/^kind: //p' | sort | xargs)" "ConfigMap DaemonSet NetworkPolicy ResourceQuota"
check "only the release's namespace may connect" policy_allows_only '[{"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "monitoring"}}}]'
check "the notes say how to allow another namespace" prints scraperNamespace helm get notes shmwarden
check "the policy can be left out" not prints 'kind: NetworkPolicy' helm template "$chart" --set networkPolicy.enabled=false
check "values without networkPolicy still get the policy" prints 'kind: NetworkPolicy' helm template "$chart" --set networkPolicy=null
kubectl label namespace monitoring pod-security.kubernetes.io/enforce=baseline >/dev/null
eventually "Pod Security's baseline level refuses the pod" prints 'violates PodSecurity' admits_pod
kubectl label --overwrite namespace monitoring pod-security.kubernetes.io/enforce=privileged >/dev/null
eventually "the level that the notes ask for admits the pod" admits_pod

cat >everything.yaml <<END
config: {gc: {mode: enforce, min_age: 5m}, scan: {max_files_per_user: 2000000}}
port: 9999
networkPolicy: {scraperNamespace: metrics, extraFrom: [{ipBlock: {cidr: 192.0.2.0/24}}]}
webConfigSecret: web
sysAdmin: true
serviceAccountName: shmwarden
hostPaths: {socket: /run/shmwarden}
podLabels: {team: infra}
podMonitor: {enabled: true, labels: {release: prometheus}, endpoint: {scheme: https, relabelings: [{action: labeldrop, regex: node}]}}
prometheusRule: {enabled: true, runbookUrl: "https://wiki.example.org/shm"}
dashboards: {enabled: true}
END
kubectl create serviceaccount shmwarden >/dev/null
check "the chart upgrades with every option on" helm upgrade shmwarden "$chart" --values everything.yaml
eventually "the new pod has the named service account, and no token" \
    has_pod '.serviceAccountName == "shmwarden" and all(.volumes[]; .projected == null)'
check "the policy follows the values" \
    policy_allows_only '[{"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "metrics"}}}, {"ipBlock": {"cidr": "192.0.2.0/24"}}]'
helm get manifest shmwarden >manifest.yaml
check "no object has an unknown field" kubectl replace --dry-run=server --validate=strict --filename manifest.yaml

kubectl get configmap shmwarden --output json | jq -r '.data["config.toml"]' >config.toml
check "the agent accepts the stored config" bin/shmwarden check-config --config config.toml
kubectl get prometheusrule shmwarden --output json | jq .spec >rules.json
check "promtool accepts the stored rules" promtool check rules rules.json
check "the stored rules are the package's" \
    same "$(rule_names rules.json)" "$(rule_names share/shmwarden/prometheus/{alerts,recording}.yml)"
check "the stored rules link to the given runbook" grep -q '"https://wiki.example.org/shm#' rules.json
check "the stored dashboards are the package's" same \
    "$(kubectl get configmaps --selector grafana_dashboard=1 --output json | jq -c '.items[].data[] | fromjson' | sort | sha256sum)" \
    "$(jq -c . share/shmwarden/dashboards/*.json | sort | sha256sum)"
check "the chart uninstalls" helm uninstall shmwarden
