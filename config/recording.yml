# Prometheus recording rules for shmwarden's dashboards. They reduce each node to the few series that
# the fleet view shows. No alert depends on them. tests/dashboards/recording.yml has their test cases.
groups:
  - name: shmwarden-risk
    interval: 15s
    rules:
      # The limits that are forecast to run out or are over half used, each with its culprit if known.
      - record: limit_at_risk:shmwarden_limit_peak_usage_ratio:with_culprit
        expr: |
          shmwarden_limit_peak_usage_ratio
            * ignoring (culprit_workload, culprit_user, culprit_namespace, culprit_pod, culprit_hpc_job, pid, command)
            group_right () shmwarden_limit_culprit_info
          or ignoring (culprit_workload, culprit_user, culprit_namespace, culprit_pod, culprit_hpc_job, pid, command)
            (shmwarden_limit_peak_usage_ratio > 0.5 or (shmwarden_limit_peak_usage_ratio and shmwarden_limit_exhaustion_seconds))

      - record: limit_at_risk:shmwarden_limit_exhaustion_seconds:with_culprit
        expr: |
          shmwarden_limit_exhaustion_seconds
            * ignoring (culprit_workload, culprit_user, culprit_namespace, culprit_pod, culprit_hpc_job, pid, command)
            group_right () shmwarden_limit_culprit_info
          or ignoring (culprit_workload, culprit_user, culprit_namespace, culprit_pod, culprit_hpc_job, pid, command)
            shmwarden_limit_exhaustion_seconds

      # The same limits, without those that are under half used and have more than six hours left.
      # The whole part of the value is the limit's state. The fraction sorts the limits of one state.
      #   0 full   1 running out   2, 4 leaking   3 over 90% but not growing   5 loading data   6 over 50%
      # The first term that matches decides.
      - record: limit_at_risk:shmwarden_limit:rank_with_culprit
        expr: |
          clamp_min(1 - (limit_at_risk:shmwarden_limit_peak_usage_ratio:with_culprit > 0.98), 0)
          or 1 + (limit_at_risk:shmwarden_limit_exhaustion_seconds:with_culprit < 600
            and limit_at_risk:shmwarden_limit_peak_usage_ratio:with_culprit > 0.9) / 1e5
          or 5 + (limit_at_risk:shmwarden_limit_exhaustion_seconds:with_culprit < 6 * 3600
            and ignoring (culprit_workload, culprit_user, culprit_namespace, culprit_pod, culprit_hpc_job, pid, command)
            shmwarden_limit_leaking == 0) / 1e5
          or 1 + (limit_at_risk:shmwarden_limit_exhaustion_seconds:with_culprit < 600) / 1e5
          or 2 + (limit_at_risk:shmwarden_limit_exhaustion_seconds:with_culprit < 3600) / 1e5
          or 2 + (limit_at_risk:shmwarden_limit_exhaustion_seconds:with_culprit < 6 * 3600
            and limit_at_risk:shmwarden_limit_peak_usage_ratio:with_culprit > 0.9) / 1e5
          or 4 + (limit_at_risk:shmwarden_limit_exhaustion_seconds:with_culprit < 6 * 3600) / 1e5
          or 3 + (1 - (limit_at_risk:shmwarden_limit_peak_usage_ratio:with_culprit > 0.9))
          or 6 + (1 - (limit_at_risk:shmwarden_limit_peak_usage_ratio:with_culprit > 0.5))

      # Workloads whose own limit is at risk, and workloads that put a shared limit at risk.
      # The labels match dcgm-exporter's, so that queries can join the two.
      - record: workload_at_risk:shmwarden_limit_peak_usage_ratio:max
        expr: |
          max by (job, instance, workload, namespace, pod, hpc_job) (
              limit_at_risk:shmwarden_limit_peak_usage_ratio:with_culprit{workload!=""}
                and limit_at_risk:shmwarden_limit:rank_with_culprit
            or
              label_replace(label_replace(label_replace(label_replace(
                limit_at_risk:shmwarden_limit_peak_usage_ratio:with_culprit{workload="", culprit_workload!=""}
                  and limit_at_risk:shmwarden_limit:rank_with_culprit,
                "workload", "$1", "culprit_workload", "(.*)"),
                "namespace", "$1", "culprit_namespace", "(.*)"),
                "pod", "$1", "culprit_pod", "(.*)"),
                "hpc_job", "$1", "culprit_hpc_job", "(.*)")
          )

      - record: instance_resource:shmwarden_limit_peak_usage_ratio:max
        expr: max by (job, instance, resource) (shmwarden_limit_peak_usage_ratio)

      - record: instance:shmwarden_limit_peak_usage_ratio:max
        expr: max by (job, instance) (instance_resource:shmwarden_limit_peak_usage_ratio:max)

  - name: shmwarden-totals
    interval: 30s
    rules:
      - record: instance_verdict:shmwarden_segment_bytes:sum
        expr: sum by (job, instance, verdict) (shmwarden_segment_bytes)

      - record: instance_producer:shmwarden_orphan_bytes:sum
        expr: sum by (job, instance, producer) (shmwarden_orphan_bytes)

      - record: instance_user_producer:shmwarden_uncollected_bytes:sum
        expr: sum by (job, instance, user, producer) (shmwarden_uncollected_bytes) > 0

      - record: instance:shmwarden_gc_freed_bytes:rate5m
        expr: sum by (job, instance) (rate(shmwarden_gc_freed_bytes_total[5m]))

      - record: instance_user_producer:shmwarden_gc_would_free_bytes:sum
        expr: sum by (job, instance, user, producer) (shmwarden_gc_would_free_bytes_total) > 0

      - record: instance:shmwarden_gc_used_again:sum
        expr: sum by (job, instance) (shmwarden_gc_used_again_total)

      # Most nodes have no incident, and get no series.
      - record: instance_cause:shmwarden_incidents:increase1h
        expr: sum by (job, instance, cause) (round(increase(shmwarden_incidents_total[1h]))) > 0

      - record: instance:shmwarden_blind_spots:sum
        expr: sum by (job, instance) (shmwarden_blind_spots{reason!~"pending_processes|unsized_segments|ipc_namespaces"})

  # The peak ratio covers two minutes, so this interval misses no peak.
  - name: shmwarden-mounts
    interval: 1m
    rules:
      # Workloads' own mounts of 1 GiB or more. A smaller mount is not worth resizing.
      - record: large_mount:shmwarden_mount_size_bytes:max
        expr: |
          max by (job, instance, mount, workload, user) (
            shmwarden_mount_info{workload!=""} * on (job, instance, mount) group_left () (shmwarden_mount_size_bytes >= 2^30)
          )

      - record: large_mount:shmwarden_limit_peak_usage_ratio:max
        expr: |
          max by (job, instance, mount) (shmwarden_limit_peak_usage_ratio{resource="shm_bytes"})
            + on (job, instance, mount) group_right () 0 * large_mount:shmwarden_mount_size_bytes:max

  # increase() cannot count leaked bytes. An owner's series starts with the first leak, already above zero, and most
  # jobs leak only once. So these rules compare the counter with its value at their previous evaluation, which
  # "offset 1ms" selects. sum_over_time() of the first rule gives the bytes leaked in any time range.
  - name: shmwarden-leaks
    interval: 30s
    rules:
      # The whole value counts if the series is new, or the agent has restarted. A restart shows as a fall in the counter
      # or in the agent's CPU time. Nothing counts at a node's first evaluation, since those leaks may be of any age.
      - record: owner:shmwarden_leaked_bytes:delta
        expr: |
          (
              (shmwarden_leaked_bytes_total - owner:shmwarden_leaked_bytes:last offset 1ms >= 0)
                and on (job, instance)
                  shmwarden_agent_cpu_seconds_total >= instance:shmwarden_agent_cpu_seconds:last offset 1ms
            or
              shmwarden_leaked_bytes_total and on (job, instance) instance:shmwarden_agent_cpu_seconds:last offset 1ms
          ) > 0

      # Both values are kept while scrapes fail, so that leaks during an outage count once.
      - record: owner:shmwarden_leaked_bytes:last
        expr: shmwarden_leaked_bytes_total or (owner:shmwarden_leaked_bytes:last offset 1ms and on (job, instance) up == 0)

      - record: instance:shmwarden_agent_cpu_seconds:last
        expr: |
          shmwarden_agent_cpu_seconds_total
          or (instance:shmwarden_agent_cpu_seconds:last offset 1ms and on (job, instance) up == 0)
