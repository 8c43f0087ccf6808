# Prometheus recording rules for shmwarden's dashboards. They reduce each node to a few series, so
# that the fleet view does not slow down with the number of workloads. No alert depends on them.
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

      # Workloads whose own limit is at risk, and workloads that put a shared limit at risk.
      # The labels match dcgm-exporter's, so that queries can join the two.
      - record: workload_at_risk:shmwarden_limit_peak_usage_ratio:max
        expr: |
          max by (job, instance, workload, namespace, pod, hpc_job) (
              limit_at_risk:shmwarden_limit_peak_usage_ratio:with_culprit{workload!=""}
            or
              label_replace(label_replace(label_replace(label_replace(
                limit_at_risk:shmwarden_limit_peak_usage_ratio:with_culprit{workload="", culprit_workload!=""},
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

      - record: instance:shmwarden_gc_freed_bytes:rate5m
        expr: sum by (job, instance) (rate(shmwarden_gc_freed_bytes_total[5m]))

      # Most nodes have no incident, and get no series.
      - record: instance_cause:shmwarden_incidents:increase1h
        expr: sum by (job, instance, cause) (round(increase(shmwarden_incidents_total[1h]))) > 0

      - record: instance:shmwarden_blind_spots:sum
        expr: sum by (job, instance) (shmwarden_blind_spots{reason!~"pending_processes|unsized_segments|ipc_namespaces"})
