# Prometheus alerting rules for shmwarden. docs/alerts.md explains the thresholds and labels.
#
#   audience: operator   the whole node is affected; severity critical is meant to page
#   audience: owner      one workload is affected; route by namespace, hpc_job or user
groups:
  - name: shmwarden-limits
    # A leak can kill a job in minutes, so this group does not wait for the global interval.
    interval: 15s
    rules:
      # The threshold grows with usage: five minutes left at 50% used, ten minutes left at 100%.
      # So a job can load its model quickly without an alert while plenty of memory is free.
      - alert: ShmwardenNodeOOMImminent
        expr: |
          shmwarden_limit_exhaustion_seconds{resource="node_memory"}
            < 600 * shmwarden_limit_peak_usage_ratio{resource="node_memory"}
        for: 30s
        labels: {severity: critical, audience: operator}
        annotations:
          summary: The node is about to run out of memory.
          # The description queries the culprit. If the culprit were a label, each new pid would start a new alert.
          description: &limit >-
            {{- $limit := printf "container=%q" $labels.container }}
            {{- range $name, $text := $labels }}
              {{- if ne $name "__name__" }}{{ $limit = printf "%s,%s=%q" $limit $name $text }}{{ end }}
            {{- end }}
            {{- if $labels.mount }}Mount {{ $labels.mount }}{{ with $labels.workload }} of {{ . }}{{ end }} on
            {{- else if $labels.workload }}Workload {{ $labels.workload }}
              {{- with $labels.container }}{{ if ne . $labels.workload }} ({{ . }}){{ end }}{{ end }} on
            {{- else }}Node{{ end }} {{ $labels.instance }} has used
            {{ range printf "shmwarden_limit_peak_usage_ratio{%s} * 100" $limit | query }}{{ printf "%.0f" .Value }}%{{ end }} of its
            {{ if eq $labels.resource "shm_bytes" }}space
            {{- else if eq $labels.resource "shm_inodes" }}inodes
            {{- else if eq $labels.resource "open_fds" "system_fds" }}file descriptors
            {{- else if eq $labels.resource "cgroup_memory" "node_memory" }}memory
            {{- else }}{{ $labels.resource }}{{ end }}
            {{- range printf "round(shmwarden_limit_exhaustion_seconds{%s})" $limit | query }} and runs out in about {{ humanizeDuration .Value }}{{ end }}.
            {{- with printf "shmwarden_limit_culprit_info{%s}" $limit | query }}{{ with (first .).Labels }} Culprit:
              {{- if .pid }} {{ .command }} (pid {{ .pid }}){{ if .culprit_workload }} in{{ end }}{{ end }}
              {{- with .culprit_workload }} workload {{ . }}{{ end }}
              {{- with .culprit_user }}, user {{ . }}{{ end }}.
            {{- end }}{{ else }} No culprit was identified. Run `shmwarden status` on the node.{{ end }}
          runbook_url: file:///usr/share/doc/shmwarden/runbooks.md#shmwardennodeoomimminent

      # A limit without a workload is one that all jobs share, such as the host's /dev/shm.
      - alert: ShmwardenNodeLimitRunningOut
        expr: |
          shmwarden_limit_exhaustion_seconds{workload="", resource!="node_memory"}
            < 600 * shmwarden_limit_peak_usage_ratio{workload=""}
        for: 30s
        labels: {severity: critical, audience: operator}
        annotations:
          summary: A limit that all jobs on the node share will be reached within minutes.
          description: *limit
          runbook_url: file:///usr/share/doc/shmwarden/runbooks.md#shmwardennodelimitrunningout

      - alert: ShmwardenNodeLimitAlmostReached
        expr: shmwarden_limit_peak_usage_ratio{workload=""} > 0.9
        for: 30s
        labels: {severity: critical, audience: operator}
        annotations:
          summary: A limit that all jobs on the node share is over 90% used.
          description: *limit
          runbook_url: file:///usr/share/doc/shmwarden/runbooks.md#shmwardennodelimitalmostreached

      - alert: ShmwardenNodeSlowLeak
        expr: shmwarden_limit_exhaustion_seconds{workload=""} < 6 * 3600
        for: 15m
        labels: {severity: warning, audience: operator}
        annotations:
          summary: A limit that all jobs on the node share will be reached within six hours.
          description: *limit
          runbook_url: file:///usr/share/doc/shmwarden/runbooks.md#shmwardennodeslowleak

      - alert: ShmwardenWorkloadOOMImminent
        expr: |
          shmwarden_limit_exhaustion_seconds{workload!="", resource="cgroup_memory"}
            < 600 * shmwarden_limit_peak_usage_ratio{resource="cgroup_memory"}
        for: 30s
        labels: {severity: warning, audience: owner}
        annotations:
          summary: A workload is about to be killed at its memory limit.
          description: *limit
          runbook_url: file:///usr/share/doc/shmwarden/runbooks.md#shmwardenworkloadoomimminent

      - alert: ShmwardenWorkloadLimitRunningOut
        expr: |
          shmwarden_limit_exhaustion_seconds{workload!="", resource!="cgroup_memory"}
            < 600 * shmwarden_limit_peak_usage_ratio{workload!=""}
        for: 30s
        labels: {severity: warning, audience: owner}
        annotations:
          summary: A workload will reach one of its limits within minutes.
          description: *limit
          runbook_url: file:///usr/share/doc/shmwarden/runbooks.md#shmwardenworkloadlimitrunningout

      - alert: ShmwardenWorkloadLimitAlmostReached
        expr: shmwarden_limit_peak_usage_ratio{workload!=""} > 0.9
        for: 30s
        labels: {severity: warning, audience: owner}
        annotations:
          summary: A workload has used over 90% of one of its limits.
          description: *limit
          runbook_url: file:///usr/share/doc/shmwarden/runbooks.md#shmwardenworkloadlimitalmostreached

      - alert: ShmwardenWorkloadSlowLeak
        expr: shmwarden_limit_exhaustion_seconds{workload!=""} < 6 * 3600
        for: 15m
        labels: {severity: warning, audience: owner}
        annotations:
          summary: A workload will reach one of its limits within six hours.
          description: *limit
          runbook_url: file:///usr/share/doc/shmwarden/runbooks.md#shmwardenworkloadslowleak

  - name: shmwarden-incidents
    interval: 15s
    rules:
      - alert: ShmwardenNodeIncident
        expr: |
          (
              shmwarden_incident_timestamp_seconds{cause=~"node_memory|system_fd_limit"}
            or
              shmwarden_incident_timestamp_seconds and on (job, instance, mount) shmwarden_mount_info{workload=""}
          ) > time() - 600
        labels: {severity: critical, audience: operator}
        annotations:
          summary: A limit that all jobs on the node share was reached.
          description: &incident >-
            {{- if $labels.workload }}Workload {{ $labels.workload }} on
            {{- else if eq $labels.cause "memory_limit" "fd_limit" "map_count" }}A workload on
            {{- else }}Node{{ end }} {{ $labels.instance }}
            {{ if eq $labels.cause "memory_limit" }}had a process killed at its memory limit
            {{- else if eq $labels.cause "node_memory" }}had a process killed when the node ran out of memory
            {{- else if eq $labels.cause "shm_full" }}ran out of space
            {{- else if eq $labels.cause "shm_inodes" }}ran out of inodes
            {{- else if eq $labels.cause "fd_limit" "system_fd_limit" }}ran out of file descriptors
            {{- else if eq $labels.cause "map_count" }}ran out of mappings
            {{- else }}reached a limit ({{ $labels.cause }}){{ end }}
            {{- with $labels.mount }} in mount {{ . }}{{ end }} at {{ humanizeTimestamp $value | reReplaceAll "([.][0-9]+)? [+]0000" "" }}
            {{- if $labels.pid }}: {{ $labels.command }} (pid {{ $labels.pid }}){{ end }}.
            {{- if eq $labels.cause "node_memory" }}
              {{- range printf "topk(1, max_over_time(shmwarden_workload_memory_unreclaimable_bytes{job=%q,instance=%q}[15m]))" $labels.job $labels.instance | query }}
                {{- printf " The largest workload was %s, with %sB." .Labels.workload (humanize1024 .Value) }}
              {{- end }}
            {{- end }} `shmwarden incidents` on the node shows the largest holders.
          runbook_url: file:///usr/share/doc/shmwarden/runbooks.md#shmwardennodeincident

      # The owner is notified even if the limit was the node's, since the owner's job failed.
      # A job's own limit never pages the operator, even if the agent could not identify the job.
      - alert: ShmwardenWorkloadIncident
        expr: |
          (
              shmwarden_incident_timestamp_seconds{workload!=""}
            or
              shmwarden_incident_timestamp_seconds{cause!~"node_memory|system_fd_limit"}
                unless on (job, instance, mount) shmwarden_mount_info{workload=""}
          ) > time() - 600
        labels: {severity: warning, audience: owner}
        annotations:
          summary: A workload reached a limit or had an OOM kill.
          description: *incident
          runbook_url: file:///usr/share/doc/shmwarden/runbooks.md#shmwardenworkloadincident

  - name: shmwarden-collection
    interval: 1m
    rules:
      - alert: ShmwardenOrphansPilingUp
        expr: |
          sum without (producer, user, workload) (shmwarden_orphan_bytes) > 4 * 2^30
          or
          sum without (producer, user, workload) (shmwarden_orphan_bytes) > 0.1 * (shmwarden_mount_size_bytes > 0)
          or
          sum without (producer, user, workload) (shmwarden_orphans) > 0.1 * (shmwarden_mount_inodes > 0)
        for: 30m
        labels: {severity: warning, audience: operator}
        annotations:
          summary: Orphaned segments use a large part of a mount.
          description: >-
            {{- $mount := printf "job=%q,instance=%q,mount=%q" $labels.job $labels.instance $labels.mount -}}
            Mount {{ $labels.mount }} on {{ $labels.instance }} holds
            {{ range printf "sum(shmwarden_orphans{%s})" $mount | query }}{{ printf "%.0f" .Value }}{{ end }} orphans of
            {{ range printf "sum(shmwarden_orphan_bytes{%s})" $mount | query }}{{ humanize1024 .Value }}B{{ end }}.
            {{ range printf "topk(1, shmwarden_orphan_bytes{%s})" $mount | query }}The largest share was left by {{ .Labels.producer }}
              {{- with .Labels.workload }} in workload {{ . }}{{ end }}{{ with .Labels.user }}, user {{ . }}{{ end }}.
            {{- end }}
          runbook_url: file:///usr/share/doc/shmwarden/runbooks.md#shmwardenorphanspilingup

      - alert: ShmwardenCollectorFailing
        expr: |
          (
              shmwarden_gc_last_pass_successful == 0
            or
              changes(shmwarden_gc_passes_total[1h]) == 0 and shmwarden_gc_passes_total offset 1h
          )
          unless on (job, instance) shmwarden_gc_mode{mode="off"} == 1
        for: 10m
        labels: {severity: warning, audience: operator}
        annotations:
          summary: The agent cannot collect orphans.
          description: >-
            Collection on {{ $labels.instance }}
            {{ with printf "topk(1, increase(shmwarden_gc_errors_total{job=%q,instance=%q}[1h]) > 0)" $labels.job $labels.instance | query -}}
            fails at the stage "{{ (first .).Labels.stage }}"{{ else }}has stopped completing its passes{{ end }}.
            The agent's log has the error.
          runbook_url: file:///usr/share/doc/shmwarden/runbooks.md#shmwardencollectorfailing

  - name: shmwarden-agent
    interval: 1m
    rules:
      - alert: ShmwardenAgentDown
        expr: up{job=~".*shmwarden.*"} == 0
        for: 5m
        labels: {severity: warning, audience: operator}
        annotations:
          summary: An agent cannot be scraped.
          description: The agent on {{ $labels.instance }} has not answered for five minutes. The node's limits are not monitored.
          runbook_url: file:///usr/share/doc/shmwarden/runbooks.md#shmwardenagentdown

      - alert: ShmwardenAgentsMissing
        expr: absent(up{job=~".*shmwarden.*"})
        for: 15m
        labels: {severity: warning, audience: operator}
        annotations:
          summary: Prometheus has no agent to scrape.
          description: No scrape job with "shmwarden" in its name has a target, so an agent that is down goes unnoticed.
          runbook_url: file:///usr/share/doc/shmwarden/runbooks.md#shmwardenagentsmissing

      # systemd restarts the agent too quickly for a scrape to fail.
      - alert: ShmwardenAgentRestarting
        expr: resets(shmwarden_agent_cpu_seconds_total[30m]) > 3
        for: 5m
        labels: {severity: warning, audience: operator}
        annotations:
          summary: An agent keeps restarting.
          description: The agent on {{ $labels.instance }} restarted {{ $value }} times in half an hour. Each restart resets the forecasts.
          runbook_url: file:///usr/share/doc/shmwarden/runbooks.md#shmwardenagentrestarting

      - alert: ShmwardenAgentStale
        expr: shmwarden_data_age_seconds{data="limits"} > 60 or shmwarden_data_age_seconds > 900
        for: 3m
        labels: {severity: warning, audience: operator}
        annotations:
          summary: An agent serves old data.
          description: The agent on {{ $labels.instance }} last read the {{ $labels.data }} {{ humanizeDuration $value }} ago.
          runbook_url: file:///usr/share/doc/shmwarden/runbooks.md#shmwardenagentstale

      # The excluded reasons are normal for a busy node or a hardened agent, and do not affect any limit.
      - alert: ShmwardenAgentPartlyBlind
        expr: shmwarden_blind_spots{reason!~"pending_processes|unsized_segments|ipc_namespaces"} > 0
        for: 15m
        labels: {severity: warning, audience: operator}
        annotations:
          summary: An agent cannot read part of its node.
          description: >-
            The agent on {{ $labels.instance }} has a blind spot: {{ $labels.reason }} ({{ printf "%.0f" $value }}).
            `shmwarden doctor` on the node shows the fix.
          runbook_url: file:///usr/share/doc/shmwarden/runbooks.md#shmwardenagentpartlyblind

      - alert: ShmwardenAgentErrors
        expr: increase(shmwarden_errors_total[10m]) > 0
        for: 30m
        labels: {severity: warning, audience: operator}
        annotations:
          summary: A part of an agent keeps failing.
          description: The agent on {{ $labels.instance }} has had errors in "{{ $labels.source }}" for half an hour. The agent's log has the errors.
          runbook_url: file:///usr/share/doc/shmwarden/runbooks.md#shmwardenagenterrors

      - alert: ShmwardenConfigRejected
        expr: shmwarden_config_last_reload_successful == 0
        for: 5m
        labels: {severity: warning, audience: operator}
        annotations:
          summary: An agent refused its new config.
          description: >-
            The agent on {{ $labels.instance }} still runs with its previous config, and would fail to restart.
            `shmwarden check-config` on the node shows the error.
          runbook_url: file:///usr/share/doc/shmwarden/runbooks.md#shmwardenconfigrejected

      - alert: ShmwardenWebConfigRejected
        expr: shmwarden_web_config_last_reload_successful == 0
        for: 5m
        labels: {severity: warning, audience: operator}
        annotations:
          summary: An agent refused its new certificate or web config.
          description: The agent on {{ $labels.instance }} still uses its previous certificate and passwords. The agent's log has the error.
          runbook_url: file:///usr/share/doc/shmwarden/runbooks.md#shmwardenwebconfigrejected

      # A short-lived certificate is always close to expiry, so ignore a certificate that was renewed in the last day.
      - alert: ShmwardenCertificateExpiring
        expr: |
          shmwarden_web_certificate_expiry_timestamp_seconds - time() < 7 * 86400
          and
          shmwarden_web_certificate_expiry_timestamp_seconds == shmwarden_web_certificate_expiry_timestamp_seconds offset 1d
        for: 15m
        labels: {severity: warning, audience: operator}
        annotations:
          summary: An agent's TLS certificate expires within a week.
          description: The certificate of the agent on {{ $labels.instance }} expires in {{ humanizeDuration $value }}. Scrapes will then fail.
          runbook_url: file:///usr/share/doc/shmwarden/runbooks.md#shmwardencertificateexpiring
