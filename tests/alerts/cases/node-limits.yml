rule_files: [../../../config/alerts.yml]
evaluation_interval: 15s

tests:
  - name: a four-minute leak into the host's /dev/shm pages with two minutes left
    interval: 15s
    input_series:
      - series: 'shmwarden_limit_peak_usage_ratio{job="shmwarden",instance="gpu-1",resource="shm_bytes",scope="mount",mount="/dev/shm"}'
        values: 0+0.0625x16
      - series: 'shmwarden_limit_exhaustion_seconds{job="shmwarden",instance="gpu-1",resource="shm_bytes",scope="mount",mount="/dev/shm"}'
        values: _ _ _ _ 180-15x12
      - series: 'shmwarden_limit_culprit_info{job="shmwarden",instance="gpu-1",resource="shm_bytes",scope="mount",mount="/dev/shm",pid="4312",command="python",culprit_workload="slurm-81234",culprit_user="ada"}'
        values: 1+0x12
    alert_rule_test:
      - {eval_time: 1m45s, alertname: ShmwardenNodeLimitRunningOut, exp_alerts: []}
      - eval_time: 2m
        alertname: ShmwardenNodeLimitRunningOut
        exp_alerts:
          - exp_labels: {severity: critical, audience: operator, job: shmwarden, instance: gpu-1, resource: shm_bytes, scope: mount, mount: "/dev/shm"}
            exp_annotations:
              summary: A limit that all jobs on the node share will be reached within minutes.
              description: >-
                Mount /dev/shm on gpu-1 has used 50% of its space and runs out in about 2m 0s. Culprit: python (pid 4312) in workload slurm-81234, user ada.
              runbook_url: file:///usr/share/doc/shmwarden/runbooks.md#shmwardennodelimitrunningout
      - {eval_time: 2m, alertname: ShmwardenNodeOOMImminent, exp_alerts: []}
      - {eval_time: 2m, alertname: ShmwardenNodeLimitAlmostReached, exp_alerts: []}
      - {eval_time: 2m, alertname: ShmwardenWorkloadLimitRunningOut, exp_alerts: []}

  - name: node memory raises only the OOM alert
    interval: 15s
    input_series:
      - series: 'shmwarden_limit_peak_usage_ratio{job="shmwarden",instance="gpu-1",resource="node_memory",scope="node"}'
        values: 0.8+0x8
      - series: 'shmwarden_limit_exhaustion_seconds{job="shmwarden",instance="gpu-1",resource="node_memory",scope="node"}'
        values: 200.4+0x8
      - series: 'shmwarden_limit_culprit_info{job="shmwarden",instance="gpu-1",resource="node_memory",scope="node",pid="4312",command="python",culprit_workload="slurm-81234",culprit_user="ada"}'
        values: 1+0x12
    alert_rule_test:
      - eval_time: 1m
        alertname: ShmwardenNodeOOMImminent
        exp_alerts:
          - exp_labels: {severity: critical, audience: operator, job: shmwarden, instance: gpu-1, resource: node_memory, scope: node}
            exp_annotations:
              summary: The node is about to run out of memory.
              description: >-
                Node gpu-1 has used 80% of its memory and runs out in about 3m 20s. Culprit: python (pid 4312) in workload slurm-81234, user ada.
              runbook_url: file:///usr/share/doc/shmwarden/runbooks.md#shmwardennodeoomimminent
      - {eval_time: 1m, alertname: ShmwardenNodeLimitRunningOut, exp_alerts: []}
      - {eval_time: 1m, alertname: ShmwardenWorkloadOOMImminent, exp_alerts: []}

  - name: inodes and the node's descriptors, with part of a culprit or none
    interval: 15s
    input_series:
      - series: 'shmwarden_limit_peak_usage_ratio{job="shmwarden",instance="gpu-1",resource="shm_inodes",scope="mount",mount="/dev/shm"}'
        values: 0.6+0x8
      - series: 'shmwarden_limit_exhaustion_seconds{job="shmwarden",instance="gpu-1",resource="shm_inodes",scope="mount",mount="/dev/shm"}'
        values: 90+0x8
      - series: 'shmwarden_limit_culprit_info{job="shmwarden",instance="gpu-1",resource="shm_inodes",scope="mount",mount="/dev/shm",culprit_workload="web"}'
        values: 1+0x12
      - series: 'shmwarden_limit_peak_usage_ratio{job="shmwarden",instance="gpu-1",resource="system_fds",scope="node"}'
        values: 0.6+0x8
      - series: 'shmwarden_limit_exhaustion_seconds{job="shmwarden",instance="gpu-1",resource="system_fds",scope="node"}'
        values: 90+0x8
    alert_rule_test:
      - eval_time: 1m
        alertname: ShmwardenNodeLimitRunningOut
        exp_alerts:
          - exp_labels: {severity: critical, audience: operator, job: shmwarden, instance: gpu-1, resource: shm_inodes, scope: mount, mount: "/dev/shm"}
            exp_annotations:
              summary: A limit that all jobs on the node share will be reached within minutes.
              description: >-
                Mount /dev/shm on gpu-1 has used 60% of its inodes and runs out in about 1m 30s. Culprit: workload web.
              runbook_url: file:///usr/share/doc/shmwarden/runbooks.md#shmwardennodelimitrunningout
          - exp_labels: {severity: critical, audience: operator, job: shmwarden, instance: gpu-1, resource: system_fds, scope: node}
            exp_annotations:
              summary: A limit that all jobs on the node share will be reached within minutes.
              description: >-
                Node gpu-1 has used 60% of its file descriptors and runs out in about 1m 30s. No culprit was identified. Run `shmwarden status` on the node.
              runbook_url: file:///usr/share/doc/shmwarden/runbooks.md#shmwardennodelimitrunningout

  - name: loading a model into a mostly empty node is quiet
    interval: 15s
    input_series:
      - series: 'shmwarden_limit_peak_usage_ratio{job="shmwarden",instance="gpu-1",resource="node_memory",scope="node"}'
        values: 0+0.025x10 0.25+0x70
      - series: 'shmwarden_limit_exhaustion_seconds{job="shmwarden",instance="gpu-1",resource="node_memory",scope="node"}'
        values: _ _ 570-15x8 stale
    alert_rule_test:
      - {eval_time: 2m30s, alertname: ShmwardenNodeOOMImminent, exp_alerts: []}
      - {eval_time: 16m, alertname: ShmwardenNodeSlowLeak, exp_alerts: []}

  - name: a full mount pages, and files without a process are named by their owner
    interval: 15s
    input_series:
      - series: 'shmwarden_limit_usage_ratio{job="shmwarden",instance="gpu-1",resource="shm_bytes",scope="mount",mount="/dev/shm"}'
        values: 0.3 1+0x5 0.3
      - series: 'shmwarden_limit_peak_usage_ratio{job="shmwarden",instance="gpu-1",resource="shm_bytes",scope="mount",mount="/dev/shm"}'
        values: 0.3 1+0x8
      - series: 'shmwarden_limit_culprit_info{job="shmwarden",instance="gpu-1",resource="shm_bytes",scope="mount",mount="/dev/shm",culprit_user="ada"}'
        values: 1+0x8
    alert_rule_test:
      - {eval_time: 30s, alertname: ShmwardenNodeLimitAlmostReached, exp_alerts: []}
      - eval_time: 1m
        alertname: ShmwardenNodeLimitAlmostReached
        exp_alerts:
          - exp_labels: {severity: critical, audience: operator, job: shmwarden, instance: gpu-1, resource: shm_bytes, scope: mount, mount: "/dev/shm"}
            exp_annotations:
              summary: A limit that all jobs on the node share is over 98% used.
              description: >-
                Mount /dev/shm on gpu-1 has used 100% of its space. Culprit: files of user ada.
              runbook_url: file:///usr/share/doc/shmwarden/runbooks.md#shmwardennodelimitalmostreached
      - {eval_time: 1m, alertname: ShmwardenWorkloadLimitAlmostReached, exp_alerts: []}
      - {eval_time: 2m, alertname: ShmwardenNodeLimitAlmostReached, exp_alerts: []}

  - name: one leak is one alert, through a gap in the forecast and while the mount stays full
    interval: 15s
    input_series:
      - series: 'shmwarden_limit_usage_ratio{job="shmwarden",instance="gpu-1",resource="shm_bytes",scope="mount",mount="/dev/shm"}'
        values: 0.5 0.6 0.7 0.8 0.9 1+0x10 0.2+0x4
      - series: 'shmwarden_limit_peak_usage_ratio{job="shmwarden",instance="gpu-1",resource="shm_bytes",scope="mount",mount="/dev/shm"}'
        values: 0.5 0.6 0.7 0.8 0.9 1+0x15
      - series: 'shmwarden_limit_exhaustion_seconds{job="shmwarden",instance="gpu-1",resource="shm_bytes",scope="mount",mount="/dev/shm"}'
        values: 100 400 stale 30 15 stale
    alert_rule_test:
      - eval_time: 20s
        alertname: ShmwardenNodeLimitRunningOut
        exp_alerts:
          - exp_labels: {severity: critical, audience: operator, job: shmwarden, instance: gpu-1, resource: shm_bytes, scope: mount, mount: "/dev/shm"}
            exp_annotations:
              summary: A limit that all jobs on the node share will be reached within minutes.
              description: >-
                Mount /dev/shm on gpu-1 has used 60% of its space and runs out in about 6m 40s. No culprit was identified. Run `shmwarden status` on the node.
              runbook_url: file:///usr/share/doc/shmwarden/runbooks.md#shmwardennodelimitrunningout
      - eval_time: 30s
        alertname: ShmwardenNodeLimitRunningOut
        exp_alerts:
          - exp_labels: {severity: critical, audience: operator, job: shmwarden, instance: gpu-1, resource: shm_bytes, scope: mount, mount: "/dev/shm"}
            exp_annotations:
              summary: A limit that all jobs on the node share will be reached within minutes.
              description: >-
                Mount /dev/shm on gpu-1 has used 70% of its space. No culprit was identified. Run `shmwarden status` on the node.
              runbook_url: file:///usr/share/doc/shmwarden/runbooks.md#shmwardennodelimitrunningout
      - eval_time: 3m
        alertname: ShmwardenNodeLimitRunningOut
        exp_alerts:
          - exp_labels: {severity: critical, audience: operator, job: shmwarden, instance: gpu-1, resource: shm_bytes, scope: mount, mount: "/dev/shm"}
            exp_annotations:
              summary: A limit that all jobs on the node share will be reached within minutes.
              description: >-
                Mount /dev/shm on gpu-1 has used 100% of its space. No culprit was identified. Run `shmwarden status` on the node.
              runbook_url: file:///usr/share/doc/shmwarden/runbooks.md#shmwardennodelimitrunningout
      - {eval_time: 3m, alertname: ShmwardenNodeLimitAlmostReached, exp_alerts: []}
      - {eval_time: 4m, alertname: ShmwardenNodeLimitRunningOut, exp_alerts: []}

  - name: staging never pages, and warns only when it is about to fill the mount
    interval: 15s
    input_series:
      - series: 'shmwarden_limit_usage_ratio{job="shmwarden",instance="gpu-1",resource="shm_bytes",scope="mount",mount="/dev/shm"}'
        values: 0.4+0.1x5
      - series: 'shmwarden_limit_peak_usage_ratio{job="shmwarden",instance="gpu-1",resource="shm_bytes",scope="mount",mount="/dev/shm"}'
        values: 0.4+0.1x5
      - series: 'shmwarden_limit_exhaustion_seconds{job="shmwarden",instance="gpu-1",resource="shm_bytes",scope="mount",mount="/dev/shm"}'
        values: 90-15x5
      - series: 'shmwarden_limit_leaking{job="shmwarden",instance="gpu-1",resource="shm_bytes",scope="mount",mount="/dev/shm"}'
        values: 0+0x5
      - series: 'shmwarden_limit_culprit_info{job="shmwarden",instance="gpu-1",resource="shm_bytes",scope="mount",mount="/dev/shm",pid="7"}'
        values: 1+0x5
    alert_rule_test:
      - {eval_time: 1m, alertname: ShmwardenNodeFillingWithData, exp_alerts: []}
      - eval_time: 1m15s
        alertname: ShmwardenNodeFillingWithData
        exp_alerts:
          - exp_labels: {severity: warning, audience: operator, job: shmwarden, instance: gpu-1, resource: shm_bytes, scope: mount, mount: "/dev/shm"}
            exp_annotations:
              summary: Data files are about to fill a limit that all jobs on the node share.
              description: >-
                Mount /dev/shm on gpu-1 has used 90% of its space and runs out in about 15s. Culprit: a process (pid 7).
              runbook_url: file:///usr/share/doc/shmwarden/runbooks.md#shmwardennodefillingwithdata
      - {eval_time: 1m15s, alertname: ShmwardenNodeLimitRunningOut, exp_alerts: []}

  - name: a page for a leak ends the warning about data, and a full mount has no time left to give
    interval: 15s
    input_series:
      - series: 'shmwarden_limit_usage_ratio{instance="gpu-1",resource="shm_bytes",mount="/dev/shm"}'
        values: 0.9 0.95 1+0x4
      - series: 'shmwarden_limit_exhaustion_seconds{instance="gpu-1",resource="shm_bytes",mount="/dev/shm"}'
        values: 25 10 0+0x4
      - series: 'shmwarden_limit_leaking{instance="gpu-1",resource="shm_bytes",mount="/dev/shm"}'
        values: 0 0 1+0x4
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{instance="gpu-1"})
        eval_time: 15s
        exp_samples: [{labels: '{alertname="ShmwardenNodeFillingWithData"}', value: 1}]
    alert_rule_test:
      - {eval_time: 1m, alertname: ShmwardenNodeFillingWithData, exp_alerts: []}
      - eval_time: 1m
        alertname: ShmwardenNodeLimitRunningOut
        exp_alerts:
          - exp_labels: {severity: critical, audience: operator, instance: gpu-1, resource: shm_bytes, mount: "/dev/shm"}
            exp_annotations:
              summary: A limit that all jobs on the node share will be reached within minutes.
              description: >-
                Mount /dev/shm on gpu-1 is near the limit of its space. No culprit was identified. Run `shmwarden status` on the node.
              runbook_url: file:///usr/share/doc/shmwarden/runbooks.md#shmwardennodelimitrunningout

  - name: a description has no hole if nearly every label is missing
    interval: 15s
    input_series:
      - series: shmwarden_limit_usage_ratio
        values: 1+0x8
      - series: shmwarden_limit_culprit_info
        values: 1+0x8
    alert_rule_test:
      - eval_time: 1m
        alertname: ShmwardenNodeLimitAlmostReached
        exp_alerts:
          - exp_labels: {severity: critical, audience: operator}
            exp_annotations:
              summary: A limit that all jobs on the node share is over 98% used.
              description: >-
                Node (unnamed) is near the limit of its resources. Culprit: unknown.
              runbook_url: file:///usr/share/doc/shmwarden/runbooks.md#shmwardennodelimitalmostreached

  - name: a failed scrape ends no alert about a full limit
    interval: 15s
    input_series:
      - series: 'shmwarden_limit_usage_ratio{instance="flat",resource="shm_bytes"}'
        values: 1+0x5 stale 1+0x3
      - series: 'shmwarden_limit_usage_ratio{instance="leaked",resource="shm_bytes"}'
        values: 1+0x5 stale 1+0x3
      - series: 'shmwarden_limit_exhaustion_seconds{instance="leaked",resource="shm_bytes"}'
        values: 10 stale
      - series: 'shmwarden_limit_usage_ratio{instance="job",resource="shm_bytes",workload="web"}'
        values: 1+0x5 stale 1+0x3
    promql_expr_test:
      - expr: count by (alertname, instance) (count_over_time(ALERTS{alertstate="firing"}[59s]) == 4)
        eval_time: 2m
        exp_samples:
          - {labels: '{alertname="ShmwardenNodeLimitAlmostReached",instance="flat"}', value: 1}
          - {labels: '{alertname="ShmwardenNodeLimitRunningOut",instance="leaked"}', value: 1}
          - {labels: '{alertname="ShmwardenWorkloadLimitAlmostReached",instance="job"}', value: 1}

  - name: a plateau is quiet
    interval: 15s
    input_series:
      - series: 'shmwarden_limit_peak_usage_ratio{job="shmwarden",instance="gpu-1",resource="shm_bytes",scope="mount",mount="/dev/shm"}'
        values: 0.95+0x80
      - series: 'shmwarden_limit_peak_usage_ratio{job="shmwarden",instance="gpu-1",resource="node_memory",scope="node"}'
        values: 0.95+0x80
      - series: 'shmwarden_limit_usage_ratio{job="shmwarden",instance="gpu-1",resource="shm_bytes",scope="mount",mount="/dev/shm"}'
        values: 0.95+0x80
    alert_rule_test:
      - {eval_time: 20m, alertname: ShmwardenNodeOOMImminent, exp_alerts: []}
      - {eval_time: 20m, alertname: ShmwardenNodeLimitRunningOut, exp_alerts: []}
      - {eval_time: 20m, alertname: ShmwardenNodeLimitAlmostReached, exp_alerts: []}
      - {eval_time: 20m, alertname: ShmwardenNodeSlowLeak, exp_alerts: []}

  - name: a leak with hours left warns without paging, and one with days left does not
    interval: 15s
    input_series:
      - series: 'shmwarden_limit_peak_usage_ratio{job="shmwarden",instance="gpu-1",resource="node_memory",scope="node"}'
        values: 0.4+0x80
      - series: 'shmwarden_limit_exhaustion_seconds{job="shmwarden",instance="gpu-1",resource="node_memory",scope="node"}'
        values: 7200+0x80
      - series: 'shmwarden_limit_culprit_info{job="shmwarden",instance="gpu-1",resource="node_memory",scope="node",pid="4312",command="python",culprit_workload="slurm-81234",culprit_user="ada"}'
        values: 1+0x80
      - series: 'shmwarden_limit_peak_usage_ratio{job="shmwarden",instance="gpu-1",resource="shm_bytes",scope="mount",mount="/dev/shm"}'
        values: 0.4+0x80
      - series: 'shmwarden_limit_exhaustion_seconds{job="shmwarden",instance="gpu-1",resource="shm_bytes",scope="mount",mount="/dev/shm"}'
        values: 200000+0x80
    alert_rule_test:
      - {eval_time: 14m, alertname: ShmwardenNodeSlowLeak, exp_alerts: []}
      - eval_time: 16m
        alertname: ShmwardenNodeSlowLeak
        exp_alerts:
          - exp_labels: {severity: warning, audience: operator, job: shmwarden, instance: gpu-1, resource: node_memory, scope: node}
            exp_annotations:
              summary: A limit that all jobs on the node share will be reached within six hours.
              description: >-
                Node gpu-1 has used 40% of its memory and runs out in about 2h 0m 0s. Culprit: python (pid 4312) in workload slurm-81234, user ada.
              runbook_url: file:///usr/share/doc/shmwarden/runbooks.md#shmwardennodeslowleak
      - {eval_time: 16m, alertname: ShmwardenNodeOOMImminent, exp_alerts: []}
      - {eval_time: 16m, alertname: ShmwardenWorkloadSlowLeak, exp_alerts: []}
