image:
  # Push the image that packaging/build makes to your own registry, and name the repository here.
  repository: shmwarden
  # Empty means the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# The agent's config.toml, as YAML. Do not set web.listen_address here: the `port` value below overrides it.
config:
  gc:
    # "off", "dry-run" or "enforce". Only "enforce" gives the pod the capabilities to remove files.
    mode: dry-run
  relief:
    # "off", "dry-run" or "enforce". Only "enforce" gives the pod CAP_SYS_ADMIN and CAP_SYS_RESOURCE, to raise limits.
    mode: "off"

port: 10746

# The metrics name users, jobs and commands, so only the namespace that scrapes them may connect.
networkPolicy:
  enabled: true
  # Where Prometheus runs. Empty means the release's namespace.
  scraperNamespace: ""
  # More entries for the policy's `from`, such as an ipBlock for a Prometheus outside the cluster.
  extraFrom: []

# The name of a Secret that holds web.yml, for TLS and authentication. The Secret is mounted at
# /etc/shmwarden-web. Set the matching scheme and credentials in podMonitor.endpoint.
webConfigSecret: ""

# Add CAP_BPF and CAP_PERFMON, for the BPF probe. Without them the agent reads /proc.
bpf: true

# Add CAP_SYS_ADMIN, to see unattached System V segments in pods. Also set this on kernels older than 5.9, which
# need CAP_SYS_ADMIN in place of CAP_CHECKPOINT_RESTORE, CAP_BPF and CAP_PERFMON.
sysAdmin: false

# Folders on the node. An empty path keeps that folder inside the pod.
hostPaths:
  # Incidents and the audit log, which should outlive the pod.
  state: /var/lib/shmwarden
  # The agent's socket. Set this to /run/shmwarden to let commands on the node query the agent.
  socket: ""

# The kubelet protects this class from eviction and from the OOM killer, so the agent survives the
# failures that it reports. The scheduler may evict a job to meet such a pod's requests, so the requests below are 0.
priorityClassName: system-node-critical
# GKE admits a pod of a system-* class only in a namespace that has a ResourceQuota for the class. This adds such a
# quota, which limits nothing.
priorityClassQuota: true
# There is no CPU limit, because the agent keeps to its own budget (config.scan.cpu_percent).
resources:
  requests:
    cpu: 0
    memory: 0
  limits:
    # Over twice the agent's peak with a million leaked files (docs/performance.md).
    memory: 512Mi

# The pod gets no token. Name an account of your own only to grant the pod its privileges, as on OpenShift.
serviceAccountName: ""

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

# podMonitor and prometheusRule need the Prometheus Operator. Set `labels` to match its selectors.
podMonitor:
  enabled: false
  labels: {}
  # More fields of the endpoint, such as scheme, tlsConfig and basicAuth.
  endpoint:
    interval: 15s

prometheusRule:
  enabled: false
  labels: {}
  # Where you publish docs/runbooks.md. Empty means that alerts link to the file that the packages install.
  runbookUrl: ""

# One ConfigMap for each dashboard, for Grafana's sidecar to load.
dashboards:
  enabled: false
  # Empty means the release's namespace.
  namespace: ""
  labels:
    grafana_dashboard: "1"
  annotations: {}
