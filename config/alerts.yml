# Prometheus alerting rules for shmwarden. docs/alerts.md explains the thresholds and labels.
#
#   audience: operator   the whole node is affected; severity critical is meant to page
#   audience: owner      one workload is affected; route by namespace, hpc_job or user
groups:
  # The forecast alerts have the same three terms:
  #
  #   1. A leak fires with 130 s left, and with up to five minutes left as the limit gets fuller.
  #   2. Data files that are being copied fire only just before the limit, since most copies end in time.
  #      The threshold leaves time for one scrape, one evaluation and Alertmanager's wait. Above 96% it is ten minutes longer.
  #   3. A firing alert goes on while the usage still grows or the limit is reached, so one event is one alert.
  #      The range of 35 s spans a failed scrape.
  #
  # They have no `for`, because the agent has already seen the growth last. Each ratio is filtered before it is joined,
  # since a join of every limit in a large fleet costs several cores.
  - name: shmwarden-limits
    # A leak can kill a job in a minute, so this group does not wait for the global interval.
    interval: 5s
    rules:
      - alert: ShmwardenNodeOOMImminent
        expr: |2
            (
              shmwarden_limit_exhaustion_seconds{resource="node_memory"} < 130
              or shmwarden_limit_exhaustion_seconds{resource="node_memory"}
                < 300 * (shmwarden_limit_peak_usage_ratio{resource="node_memory"} > 130 / 300)
            )
            unless shmwarden_limit_leaking == 0
          or
            (
              min_over_time(shmwarden_limit_exhaustion_seconds{resource="node_memory"}[35s]) < 900
              or last_over_time(shmwarden_limit_usage_ratio{resource="node_memory"}[35s]) > 0.98
            )
            and on (job, instance, resource, mount, workload, container) ALERTS{alertname="ShmwardenNodeOOMImminent", alertstate="firing"}
        labels: {severity: critical, audience: operator}
        annotations:
          summary: The node is about to run out of memory.
          # The description queries the culprit. If the culprit were a label, each new pid would start a new alert.
          description: &limit >-
            {{- $limit := printf "container=%q" $labels.container }}
            {{- range $name, $text := $labels }}
              {{- if ne $name "__name__" }}{{ $limit = printf "%s,%s=%q" $limit $name $text }}{{ end }}
            {{- end }}
            {{- if $labels.mount }}Mount {{ $labels.mount }} on
            {{- else if $labels.workload }}Workload {{ $labels.workload }}
              {{- with $labels.container }}{{ if ne . $labels.workload }} ({{ . }}){{ end }}{{ end }} on
            {{- else }}Node{{ end }} {{ or $labels.instance "(unnamed)" }}
            {{ with printf "last_over_time(shmwarden_limit_peak_usage_ratio{%s}[2m]) * 100" $limit | query -}}
            has used {{ printf "%.0f" (first .).Value }}% of{{ else }}is near the limit of{{ end }} its
            {{ if eq $labels.resource "shm_bytes" }}space
            {{- else if eq $labels.resource "shm_inodes" }}inodes
            {{- else if eq $labels.resource "open_fds" "system_fds" }}file descriptors
            {{- else if eq $labels.resource "cgroup_memory" "node_memory" }}memory
            {{- else }}{{ or $labels.resource "resources" }}{{ end }}
            {{- with printf "round(shmwarden_limit_exhaustion_seconds{%s}) > 0" $limit | query }} and runs out in about {{ humanizeDuration (first .).Value }}{{ end }}.
            {{- with printf "shmwarden_limit_culprit_info{%s} or on () last_over_time(shmwarden_limit_culprit_info{%[1]s}[1m])" $limit | query }}
              {{- with (first .).Labels }} Culprit:
                {{- if .pid }} {{ or .command "a process" }} (pid {{ .pid }}){{ with .culprit_workload }} in workload {{ . }}{{ end }}
                {{- else if .culprit_workload }} workload {{ .culprit_workload }}
                {{- else if .culprit_user }} files of user {{ .culprit_user }}
                {{- else }} unknown{{ end }}
                {{- if and .culprit_user (or .pid .culprit_workload) }}, user {{ .culprit_user }}{{ end }}.
              {{- end }}
            {{- else }} No culprit was identified. Run `shmwarden status` on the node.{{ end }}
          runbook_url: file:///usr/share/doc/shmwarden/runbooks.md#shmwardennodeoomimminent

      # A limit without a workload is one that all jobs share, such as the host's /dev/shm.
      - alert: ShmwardenNodeLimitRunningOut
        expr: |2
            (
              shmwarden_limit_exhaustion_seconds{workload="", resource!="node_memory"} < 130
              or shmwarden_limit_exhaustion_seconds{workload="", resource!="node_memory"}
                < 300 * (shmwarden_limit_peak_usage_ratio{workload="", resource!="node_memory"} > 130 / 300)
            )
            unless shmwarden_limit_leaking == 0
          or
            (
              min_over_time(shmwarden_limit_exhaustion_seconds{workload="", resource!="node_memory"}[35s]) < 900
              or last_over_time(shmwarden_limit_usage_ratio{workload="", resource!="node_memory"}[35s]) > 0.98
            )
            and on (job, instance, resource, mount, workload, container) ALERTS{alertname="ShmwardenNodeLimitRunningOut", alertstate="firing"}
        labels: {severity: critical, audience: operator}
        annotations:
          summary: A limit that all jobs on the node share will be reached within minutes.
          description: *limit
          runbook_url: file:///usr/share/doc/shmwarden/runbooks.md#shmwardennodelimitrunningout

      - alert: ShmwardenNodeFillingWithData
        expr: |
          (
              (
                shmwarden_limit_exhaustion_seconds{workload=""} < 30
                or shmwarden_limit_exhaustion_seconds{workload=""} < 630 and shmwarden_limit_usage_ratio{workload=""} > 0.96
              )
              and shmwarden_limit_leaking == 0
            or
              (
                min_over_time(shmwarden_limit_exhaustion_seconds{workload=""}[35s]) < 900
                or last_over_time(shmwarden_limit_usage_ratio{workload=""}[35s]) > 0.98
              )
              and on (job, instance, resource, mount, workload, container) ALERTS{alertname="ShmwardenNodeFillingWithData", alertstate="firing"}
          )
          unless on (job, instance, resource, mount, workload, container)
            ALERTS{alertname=~"ShmwardenNode(OOMImminent|LimitRunningOut)", alertstate="firing"}
        labels: {severity: warning, audience: operator}
        annotations:
          summary: Data files are about to fill a limit that all jobs on the node share.
          description: *limit
          runbook_url: file:///usr/share/doc/shmwarden/runbooks.md#shmwardennodefillingwithdata

      # A lower level that does not move is a job's design, such as an object store at 95%.
      - alert: ShmwardenNodeLimitAlmostReached
        expr: |
          (
              shmwarden_limit_usage_ratio{workload=""} > 0.98
            or
              last_over_time(shmwarden_limit_usage_ratio{workload=""}[35s]) > 0.98
              and on (job, instance, resource, mount, workload, container) ALERTS{alertname="ShmwardenNodeLimitAlmostReached", alertstate="firing"}
          )
          unless on (job, instance, resource, mount, workload, container)
            ALERTS{alertname=~"ShmwardenNode(OOMImminent|LimitRunningOut)", alertstate="firing"}
        for: 30s
        labels: {severity: critical, audience: operator}
        annotations:
          summary: A limit that all jobs on the node share is over 98% used.
          description: *limit
          runbook_url: file:///usr/share/doc/shmwarden/runbooks.md#shmwardennodelimitalmostreached

      - alert: ShmwardenNodeSlowLeak
        expr: |2
            shmwarden_limit_exhaustion_seconds{workload=""} < 6 * 3600 unless shmwarden_limit_leaking == 0
          or
            min_over_time(shmwarden_limit_exhaustion_seconds{workload=""}[5m]) < 8 * 3600
            and on (job, instance, resource, mount, workload, container) ALERTS{alertname="ShmwardenNodeSlowLeak", alertstate="firing"}
        for: 15m
        labels: {severity: warning, audience: operator}
        annotations:
          summary: A limit that all jobs on the node share will be reached within six hours.
          description: *limit
          runbook_url: file:///usr/share/doc/shmwarden/runbooks.md#shmwardennodeslowleak

      - alert: ShmwardenWorkloadOOMImminent
        expr: |2
            (
              shmwarden_limit_exhaustion_seconds{workload!="", resource="cgroup_memory"} < 130
              or shmwarden_limit_exhaustion_seconds{workload!="", resource="cgroup_memory"}
                < 300 * (shmwarden_limit_peak_usage_ratio{workload!="", resource="cgroup_memory"} > 130 / 300)
            )
            unless shmwarden_limit_leaking == 0
          or
            shmwarden_limit_exhaustion_seconds{workload!="", resource="cgroup_memory"} < 21
          or
            shmwarden_limit_exhaustion_seconds{workload!="", resource="cgroup_memory"} < 621
            and shmwarden_limit_usage_ratio{workload!="", resource="cgroup_memory"} > 0.96
          or
            (
              min_over_time(shmwarden_limit_exhaustion_seconds{workload!="", resource="cgroup_memory"}[35s]) < 900
              or last_over_time(shmwarden_limit_usage_ratio{workload!="", resource="cgroup_memory"}[35s]) > 0.98
            )
            and on (job, instance, resource, mount, workload, container) ALERTS{alertname="ShmwardenWorkloadOOMImminent", alertstate="firing"}
        labels: {severity: warning, audience: owner}
        annotations:
          summary: A workload is about to be killed at its memory limit.
          description: *limit
          runbook_url: file:///usr/share/doc/shmwarden/runbooks.md#shmwardenworkloadoomimminent

      - alert: ShmwardenWorkloadLimitRunningOut
        expr: |2
            (
              shmwarden_limit_exhaustion_seconds{workload!="", resource!="cgroup_memory"} < 130
              or shmwarden_limit_exhaustion_seconds{workload!="", resource!="cgroup_memory"}
                < 300 * (shmwarden_limit_peak_usage_ratio{workload!="", resource!="cgroup_memory"} > 130 / 300)
            )
            unless shmwarden_limit_leaking == 0
          or
            shmwarden_limit_exhaustion_seconds{workload!="", resource!="cgroup_memory"} < 21
          or
            shmwarden_limit_exhaustion_seconds{workload!="", resource!="cgroup_memory"} < 621
            and shmwarden_limit_usage_ratio{workload!="", resource!="cgroup_memory"} > 0.96
          or
            (
              min_over_time(shmwarden_limit_exhaustion_seconds{workload!="", resource!="cgroup_memory"}[35s]) < 900
              or last_over_time(shmwarden_limit_usage_ratio{workload!="", resource!="cgroup_memory"}[35s]) > 0.98
            )
            and on (job, instance, resource, mount, workload, container) ALERTS{alertname="ShmwardenWorkloadLimitRunningOut", alertstate="firing"}
        labels: {severity: warning, audience: owner}
        annotations:
          summary: A workload will reach one of its limits within minutes.
          description: *limit
          runbook_url: file:///usr/share/doc/shmwarden/runbooks.md#shmwardenworkloadlimitrunningout

      - alert: ShmwardenWorkloadLimitAlmostReached
        expr: |
          (
              shmwarden_limit_usage_ratio{workload!=""} > 0.98
            or
              last_over_time(shmwarden_limit_usage_ratio{workload!=""}[35s]) > 0.98
              and on (job, instance, resource, mount, workload, container) ALERTS{alertname="ShmwardenWorkloadLimitAlmostReached", alertstate="firing"}
          )
          unless on (job, instance, resource, mount, workload, container)
            ALERTS{alertname=~"ShmwardenWorkload(OOMImminent|LimitRunningOut)", alertstate="firing"}
        for: 30s
        labels: {severity: warning, audience: owner}
        annotations:
          summary: A workload has used over 98% of one of its limits.
          description: *limit
          runbook_url: file:///usr/share/doc/shmwarden/runbooks.md#shmwardenworkloadlimitalmostreached

      - alert: ShmwardenWorkloadSlowLeak
        expr: |2
            shmwarden_limit_exhaustion_seconds{workload!=""} < 6 * 3600 unless shmwarden_limit_leaking == 0
          or
            min_over_time(shmwarden_limit_exhaustion_seconds{workload!=""}[5m]) < 8 * 3600
            and on (job, instance, resource, mount, workload, container) ALERTS{alertname="ShmwardenWorkloadSlowLeak", alertstate="firing"}
        for: 15m
        labels: {severity: warning, audience: owner}
        annotations:
          summary: A workload will reach one of its limits within six hours.
          description: *limit
          runbook_url: file:///usr/share/doc/shmwarden/runbooks.md#shmwardenworkloadslowleak

  # The process is not a label, so that a crash loop is one alert. The ranges keep it firing through a failed scrape.
  - name: shmwarden-incidents
    interval: 5s
    rules:
      - alert: ShmwardenNodeIncident
        expr: |
          max without (pid, command) (
              last_over_time(shmwarden_incident_timestamp_seconds{cause=~"node_memory|system_fd_limit"}[2m])
            or
              last_over_time(shmwarden_incident_timestamp_seconds[2m])
                and on (job, instance, mount) last_over_time(shmwarden_mount_info{workload=""}[2m])
          ) > time() - 600
        labels: {severity: critical, audience: operator}
        annotations:
          summary: A limit that all jobs on the node share was reached.
          description: &incident >-
            {{- $incident := printf "job=%q,instance=%q,cause=%q,mount=%q,workload=%q,container=%q" $labels.job $labels.instance $labels.cause $labels.mount $labels.workload $labels.container }}
            {{- if $labels.workload }}Workload {{ $labels.workload }} on
            {{- else if eq $labels.cause "memory_limit" "fd_limit" "map_count" }}A workload on
            {{- else }}Node{{ end }} {{ or $labels.instance "(unnamed)" }}
            {{ if eq $labels.cause "memory_limit" }}had a process killed at its memory limit
            {{- else if eq $labels.cause "node_memory" }}had a process killed when the node ran out of memory
            {{- else if eq $labels.cause "shm_full" }}ran out of space
            {{- else if eq $labels.cause "shm_inodes" }}ran out of inodes
            {{- else if eq $labels.cause "fd_limit" "system_fd_limit" }}ran out of file descriptors
            {{- else if eq $labels.cause "map_count" }}ran out of mappings
            {{- else }}reached a limit{{ with $labels.cause }} ({{ . }}){{ end }}{{ end }}
            {{- with $labels.mount }} in mount {{ . }}{{ end }} at {{ humanizeTimestamp $value | reReplaceAll "([.][0-9]+)? [+]0000" "" }}
            {{- range printf "topk(1, last_over_time(shmwarden_incident_timestamp_seconds{%s}[2m]))" $incident | query }}
              {{- if .Labels.pid }}: {{ or .Labels.command "a process" }} (pid {{ .Labels.pid }})
              {{- else if and .Labels.user (not .Labels.workload) }}, filled by files of user {{ .Labels.user }}{{ end }}
            {{- end }}.
            {{- if eq $labels.cause "node_memory" }}
              {{- range printf "topk(1, max_over_time(shmwarden_workload_memory_unreclaimable_bytes{job=%q,instance=%q}[15m]))" $labels.job $labels.instance | query }}
                {{- printf " The largest workload was %s, with %sB." (or .Labels.workload "unnamed") (humanize1024 .Value) }}
              {{- end }}
            {{- end }} `shmwarden incidents` on the node shows the largest holders.
          runbook_url: file:///usr/share/doc/shmwarden/runbooks.md#shmwardennodeincident

      # The owner is notified even if the limit was the node's, since the owner's job failed.
      # A job's own limit never pages the operator, even if the agent could not identify the job.
      - alert: ShmwardenWorkloadIncident
        expr: |
          max without (pid, command) (
              last_over_time(shmwarden_incident_timestamp_seconds{workload!=""}[2m])
            or
              last_over_time(shmwarden_incident_timestamp_seconds{cause!~"node_memory|system_fd_limit"}[2m])
                unless on (job, instance, mount) last_over_time(shmwarden_mount_info{workload=""}[2m])
          ) > time() - 600
        labels: {severity: warning, audience: owner}
        annotations:
          summary: A workload reached a limit or had an OOM kill.
          description: *incident
          runbook_url: file:///usr/share/doc/shmwarden/runbooks.md#shmwardenworkloadincident

      # A time is used, and not a counter, because increase() misses the first value of a new series. The range keeps the
      # alert firing through a failed scrape.
      - alert: ShmwardenWorkloadLimitRaised
        expr: max without (outcome) (last_over_time(shmwarden_relief_timestamp_seconds{outcome="raised"}[2m])) > time() - 1800
        labels: {severity: warning, audience: owner}
        annotations:
          summary: A workload's limit was raised to keep it running.
          description: >-
            Workload {{ or $labels.workload "(unnamed)" }} on {{ or $labels.instance "(unnamed)" }} was given more
            {{ if eq $labels.resource "open_fds" }}file descriptors
            {{- else if eq $labels.resource "shm_inodes" }}inodes
            {{- else }}space{{ end }}
            {{- with $labels.mount }} in mount {{ . }}{{ end }} at {{ humanizeTimestamp $value | reReplaceAll "([.][0-9]+)? [+]0000" "" }}.
            If it leaks, it will still fail later. Its next run starts with the old limit.
          runbook_url: file:///usr/share/doc/shmwarden/runbooks.md#shmwardenworkloadlimitraised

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
            {{ with $labels.mount }}Mount {{ . }} on{{ else }}Node{{ end }} {{ or $labels.instance "(unnamed)" }} holds
            {{- range printf "sum(shmwarden_orphans{%s})" $mount | query }} {{ printf "%.0f" .Value }}{{ end }} orphans
            {{- range printf "sum(shmwarden_orphan_bytes{%s})" $mount | query }} of {{ humanize1024 .Value }}B{{ end }}.
            {{- range printf "topk(1, shmwarden_orphan_bytes{%s})" $mount | query }} The largest share was left by {{ or .Labels.producer "a job" }}
              {{- with .Labels.workload }} in workload {{ . }}{{ end }}{{ with .Labels.user }}, user {{ . }}{{ end }}.
            {{- end }}
          runbook_url: file:///usr/share/doc/shmwarden/runbooks.md#shmwardenorphanspilingup

      # Files of no known producer count only once their owner has no process left, since a job may be reading them.
      - alert: ShmwardenUncollectedPilingUp
        expr: |2
            sum without (producer, user) (
              shmwarden_uncollected_bytes{producer!="other"}
              or (shmwarden_uncollected_bytes unless on (job, instance, user) shmwarden_workload_processes)
            ) > 4 * 2^30
          or
            sum without (producer, user) (
              shmwarden_uncollected_bytes{producer!="other"}
              or (shmwarden_uncollected_bytes unless on (job, instance, user) shmwarden_workload_processes)
            ) > 0.1 * (shmwarden_mount_size_bytes > 0)
            unless on (job, instance, mount) shmwarden_mount_info{workload!=""}
        for: 30m
        labels: {severity: warning, audience: operator}
        annotations:
          summary: Segments that no process holds and no rule collects use a large part of a mount.
          description: >-
            {{- $mount := printf "job=%q,instance=%q,mount=%q" $labels.job $labels.instance $labels.mount -}}
            {{ with $labels.mount }}Mount {{ . }} on{{ else }}Node{{ end }} {{ or $labels.instance "(unnamed)" }} holds {{ humanize1024 $value }}B that no rule collects.
            {{- range printf "topk(1, shmwarden_uncollected_bytes{%s})" $mount | query }} The largest share is {{ humanize1024 .Value }}B
              {{- with .Labels.producer }}{{ if ne . "other" }} of {{ . }}{{ end }}{{ end }}{{ with .Labels.user }} from user {{ . }}{{ end }}.
            {{- end }} `shmwarden doctor` on the node shows what to do.
          runbook_url: file:///usr/share/doc/shmwarden/runbooks.md#shmwardenuncollectedpilingup

      - alert: ShmwardenOrphanUsedAgain
        expr: increase(shmwarden_gc_used_again_total[1h]) > 0
        labels: {severity: warning, audience: operator}
        annotations:
          summary: An object that a dry run would have removed was used again.
          description: >-
            With gc.mode = "enforce", the agent on {{ or $labels.instance "(unnamed)" }} would have removed an object
            {{- with $labels.producer }} made by {{ . }}{{ end }} that was used afterwards. The agent's log names the object.
          runbook_url: file:///usr/share/doc/shmwarden/runbooks.md#shmwardenorphanusedagain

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
            Collection on {{ or $labels.instance "(unnamed)" }}
            {{ with printf "topk(1, increase(shmwarden_gc_errors_total{job=%q,instance=%q}[1h]) > 0)" $labels.job $labels.instance | query -}}
            fails{{ with (first .).Labels.stage }} at the stage "{{ . }}"{{ end }}{{ else }}has stopped completing its passes{{ end }}.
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
          description: The agent on {{ or $labels.instance "(unnamed)" }} has not answered for five minutes. The node's limits are not monitored.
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
          description: The agent on {{ or $labels.instance "(unnamed)" }} restarted {{ $value }} times in half an hour. Each restart resets the forecasts.
          runbook_url: file:///usr/share/doc/shmwarden/runbooks.md#shmwardenagentrestarting

      - alert: ShmwardenAgentStale
        expr: shmwarden_data_age_seconds{data="limits"} > 60 or shmwarden_data_age_seconds > 900
        for: 3m
        labels: {severity: warning, audience: operator}
        annotations:
          summary: An agent serves old data.
          description: The agent on {{ or $labels.instance "(unnamed)" }} last read the {{ or $labels.data "data" }} {{ humanizeDuration $value }} ago.
          runbook_url: file:///usr/share/doc/shmwarden/runbooks.md#shmwardenagentstale

      # The excluded reasons are normal for a busy node or a hardened agent, and do not affect any limit.
      - alert: ShmwardenAgentPartlyBlind
        expr: shmwarden_blind_spots{reason!~"pending_processes|unsized_segments|ipc_namespaces"} > 0
        for: 15m
        labels: {severity: warning, audience: operator}
        annotations:
          summary: An agent cannot read part of its node.
          description: >-
            The agent on {{ or $labels.instance "(unnamed)" }} has a blind spot{{ with $labels.reason }}: {{ . }}{{ end }} ({{ printf "%.0f" $value }}).
            `shmwarden doctor` on the node shows the fix.
          runbook_url: file:///usr/share/doc/shmwarden/runbooks.md#shmwardenagentpartlyblind

      - alert: ShmwardenAgentErrors
        expr: increase(shmwarden_errors_total[10m]) > 0
        for: 30m
        labels: {severity: warning, audience: operator}
        annotations:
          summary: A part of an agent keeps failing.
          description: The agent on {{ or $labels.instance "(unnamed)" }} has had errors{{ with $labels.source }} in "{{ . }}"{{ end }} for half an hour. The agent's log has the errors.
          runbook_url: file:///usr/share/doc/shmwarden/runbooks.md#shmwardenagenterrors

      - alert: ShmwardenConfigRejected
        expr: shmwarden_config_last_reload_successful == 0
        for: 5m
        labels: {severity: warning, audience: operator}
        annotations:
          summary: An agent refused its new config.
          description: >-
            The agent on {{ or $labels.instance "(unnamed)" }} still runs with its previous config, and would fail to restart.
            `shmwarden check-config` on the node shows the error.
          runbook_url: file:///usr/share/doc/shmwarden/runbooks.md#shmwardenconfigrejected

      - alert: ShmwardenWebConfigRejected
        expr: shmwarden_web_config_last_reload_successful == 0
        for: 5m
        labels: {severity: warning, audience: operator}
        annotations:
          summary: An agent refused its new certificate or web config.
          description: The agent on {{ or $labels.instance "(unnamed)" }} still uses its previous certificate and passwords. The agent's log has the error.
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
          description: The certificate of the agent on {{ or $labels.instance "(unnamed)" }} expires in {{ humanizeDuration $value }}. Scrapes will then fail.
          runbook_url: file:///usr/share/doc/shmwarden/runbooks.md#shmwardencertificateexpiring
