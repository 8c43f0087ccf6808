image:
  # Push the archive from packaging/build to your own registry, and name it here.
  repository: shmwarden
  # Empty means the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# The agent's config.toml, as YAML. `port` sets the listen address.
config:
  gc:
    # "off", "dry-run" or "enforce". Only "enforce" gives the pod the right to delete.
    mode: dry-run

port: 10746

# The metrics name users, jobs and commands, so only the namespace that scrapes them may connect.
networkPolicy:
  enabled: true
  # Where Prometheus runs. Empty means the release's namespace.
  scraperNamespace: ""
  # More entries for the policy's `from`, such as an ipBlock for a Prometheus outside the cluster.
  extraFrom: []

# The name of a Secret that holds web.yml, for TLS and authentication. Its files appear in
# /etc/shmwarden-web. Tell the PodMonitor too, in podMonitor.endpoint.
webConfigSecret: ""

# CAP_BPF and CAP_PERFMON, for the BPF probe. Without them the agent reads /proc.
bpf: true

# CAP_SYS_ADMIN, for unattached System V segments in pods. Before Linux 5.9 it also stands in for
# CAP_CHECKPOINT_RESTORE, CAP_BPF and CAP_PERFMON.
sysAdmin: false

# Folders on the node. An empty path keeps that folder inside the pod.
hostPaths:
  # Incidents and the audit log, which should outlive the pod.
  state: /var/lib/shmwarden
  # The agent's socket. /run/shmwarden lets commands on the node ask the agent.
  socket: ""

# The kubelet shields this class from eviction and from the OOM killer, so that the agent outlives
# what it reports. The class could also evict a job to make room, which is why nothing is requested.
priorityClassName: system-node-critical
# No CPU limit: the agent keeps its own budget.
resources:
  requests:
    cpu: 0
    memory: 0
  limits:
    memory: 1536Mi

nodeSelector:
  kubernetes.io/os: linux
affinity: {}
# GPU nodes are usually tainted.
tolerations:
  - operator: Exists
updateStrategy:
  type: RollingUpdate
  rollingUpdate:
    maxUnavailable: 10%
podLabels: {}
podAnnotations: {}

# The next two need the Prometheus Operator. `labels` are what its selectors ask for.
podMonitor:
  enabled: false
  labels: {}
  # More fields of the endpoint, such as scheme, tlsConfig and basicAuth.
  endpoint:
    interval: 15s

prometheusRule:
  enabled: false
  labels: {}
  # Where you publish docs/runbooks.md. Empty leaves links to the packaged file.
  runbookUrl: ""

# One ConfigMap for each dashboard, for Grafana's sidecar to load.
dashboards:
  enabled: false
  # Empty means the release's namespace.
  namespace: ""
  labels:
    grafana_dashboard: "1"
  annotations: {}
