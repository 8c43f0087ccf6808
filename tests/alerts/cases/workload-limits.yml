rule_files: [../../../config/alerts.yml]
evaluation_interval: 15s

tests:
  - name: a four-minute leak under a memory limit warns its owner with two minutes left
    interval: 15s
    input_series:
      - series: 'shmwarden_limit_peak_usage_ratio{job="shmwarden",instance="gpu-1",resource="cgroup_memory",scope="workload",workload="slurm-81234",workload_kind="slurm",hpc_job="81234",user="ada"}'
        values: 0+0.0625x16
      - series: 'shmwarden_limit_exhaustion_seconds{job="shmwarden",instance="gpu-1",resource="cgroup_memory",scope="workload",workload="slurm-81234",workload_kind="slurm",hpc_job="81234",user="ada"}'
        values: _ _ _ _ 180-15x12
      - series: 'shmwarden_limit_culprit_info{job="shmwarden",instance="gpu-1",resource="cgroup_memory",scope="workload",workload="slurm-81234",workload_kind="slurm",hpc_job="81234",user="ada",pid="4312",command="python",culprit_workload="slurm-81234",culprit_user="ada"}'
        values: 1+0x12
    alert_rule_test:
      - {eval_time: 1m45s, alertname: ShmwardenWorkloadOOMImminent, exp_alerts: []}
      - eval_time: 2m
        alertname: ShmwardenWorkloadOOMImminent
        exp_alerts:
          - exp_labels: {severity: warning, audience: owner, job: shmwarden, instance: gpu-1, resource: cgroup_memory, scope: workload, workload: slurm-81234, workload_kind: slurm, hpc_job: "81234", user: ada}
            exp_annotations:
              summary: A workload is about to be killed at its memory limit.
              description: >-
                Workload slurm-81234 on gpu-1 has used 50% of its memory and runs out in about 2m 0s. Culprit: python (pid 4312) in workload slurm-81234, user ada.
              runbook_url: file:///usr/share/doc/shmwarden/runbooks.md#shmwardenworkloadoomimminent
      - {eval_time: 2m, alertname: ShmwardenWorkloadLimitRunningOut, exp_alerts: []}
      - {eval_time: 2m, alertname: ShmwardenNodeOOMImminent, exp_alerts: []}
      - {eval_time: 2m, alertname: ShmwardenNodeLimitRunningOut, exp_alerts: []}

  - name: descriptors, mappings and a pod's own mount each have their own culprit
    interval: 15s
    input_series:
      - series: 'shmwarden_limit_peak_usage_ratio{job="shmwarden",instance="gpu-1",resource="open_fds",scope="workload",workload="slurm-81234",workload_kind="slurm",hpc_job="81234",user="ada"}'
        values: 0.5+0x8
      - series: 'shmwarden_limit_exhaustion_seconds{job="shmwarden",instance="gpu-1",resource="open_fds",scope="workload",workload="slurm-81234",workload_kind="slurm",hpc_job="81234",user="ada"}'
        values: 60+0x8
      - series: 'shmwarden_limit_culprit_info{job="shmwarden",instance="gpu-1",resource="open_fds",scope="workload",workload="slurm-81234",workload_kind="slurm",hpc_job="81234",user="ada",pid="4312",command="python",culprit_workload="slurm-81234",culprit_user="ada"}'
        values: 1+0x12
      - series: 'shmwarden_limit_peak_usage_ratio{job="shmwarden",instance="gpu-1",resource="mappings",scope="workload",workload="slurm-81234",workload_kind="slurm",hpc_job="81234",user="ada"}'
        values: 0.7+0x8
      - series: 'shmwarden_limit_exhaustion_seconds{job="shmwarden",instance="gpu-1",resource="mappings",scope="workload",workload="slurm-81234",workload_kind="slurm",hpc_job="81234",user="ada"}'
        values: 45+0x8
      - series: 'shmwarden_limit_culprit_info{job="shmwarden",instance="gpu-1",resource="mappings",scope="workload",workload="slurm-81234",workload_kind="slurm",hpc_job="81234",user="ada",pid="77",command="worker"}'
        values: 1+0x12
      - series: 'shmwarden_limit_peak_usage_ratio{job="shmwarden",instance="gpu-1",resource="shm_bytes",scope="mount",mount="vision/train-7:/dev/shm",workload="vision/train-7",workload_kind="pod",namespace="vision",pod="train-7"}'
        values: 0.6+0x8
      - series: 'shmwarden_limit_exhaustion_seconds{job="shmwarden",instance="gpu-1",resource="shm_bytes",scope="mount",mount="vision/train-7:/dev/shm",workload="vision/train-7",workload_kind="pod",namespace="vision",pod="train-7"}'
        values: 100+0x8
      - series: 'shmwarden_limit_culprit_info{job="shmwarden",instance="gpu-1",resource="shm_bytes",scope="mount",mount="vision/train-7:/dev/shm",workload="vision/train-7",workload_kind="pod",namespace="vision",pod="train-7",pid="9",command="serve",culprit_workload="vision/train-7"}'
        values: 1+0x12
    alert_rule_test:
      - eval_time: 1m
        alertname: ShmwardenWorkloadLimitRunningOut
        exp_alerts:
          - exp_labels: {severity: warning, audience: owner, job: shmwarden, instance: gpu-1, resource: open_fds, scope: workload, workload: slurm-81234, workload_kind: slurm, hpc_job: "81234", user: ada}
            exp_annotations:
              summary: A workload will reach one of its limits within minutes.
              description: >-
                Workload slurm-81234 on gpu-1 has used 50% of its file descriptors and runs out in about 1m 0s. Culprit: python (pid 4312) in workload slurm-81234, user ada.
              runbook_url: file:///usr/share/doc/shmwarden/runbooks.md#shmwardenworkloadlimitrunningout
          - exp_labels: {severity: warning, audience: owner, job: shmwarden, instance: gpu-1, resource: mappings, scope: workload, workload: slurm-81234, workload_kind: slurm, hpc_job: "81234", user: ada}
            exp_annotations:
              summary: A workload will reach one of its limits within minutes.
              description: >-
                Workload slurm-81234 on gpu-1 has used 70% of its mappings and runs out in about 45s. Culprit: worker (pid 77).
              runbook_url: file:///usr/share/doc/shmwarden/runbooks.md#shmwardenworkloadlimitrunningout
          - exp_labels: {severity: warning, audience: owner, job: shmwarden, instance: gpu-1, resource: shm_bytes, scope: mount, mount: "vision/train-7:/dev/shm", workload: vision/train-7, workload_kind: pod, namespace: vision, pod: train-7}
            exp_annotations:
              summary: A workload will reach one of its limits within minutes.
              description: >-
                Mount vision/train-7:/dev/shm on gpu-1 has used 60% of its space and runs out in about 1m 40s. Culprit: serve (pid 9) in workload vision/train-7.
              runbook_url: file:///usr/share/doc/shmwarden/runbooks.md#shmwardenworkloadlimitrunningout
      - {eval_time: 1m, alertname: ShmwardenNodeLimitRunningOut, exp_alerts: []}
      - {eval_time: 1m, alertname: ShmwardenWorkloadOOMImminent, exp_alerts: []}

  - name: a culprit whose pid keeps changing does not restart the alert
    interval: 15s
    input_series:
      - series: 'shmwarden_limit_peak_usage_ratio{job="shmwarden",instance="gpu-1",resource="cgroup_memory",scope="workload",workload="slurm-81234",workload_kind="slurm",hpc_job="81234",user="ada"}'
        values: 0.7+0x4
      - series: 'shmwarden_limit_exhaustion_seconds{job="shmwarden",instance="gpu-1",resource="cgroup_memory",scope="workload",workload="slurm-81234",workload_kind="slurm",hpc_job="81234",user="ada"}'
        values: 60+0x4
      - series: 'shmwarden_limit_culprit_info{job="shmwarden",instance="gpu-1",resource="cgroup_memory",scope="workload",workload="slurm-81234",workload_kind="slurm",hpc_job="81234",user="ada",pid="1",command="worker"}'
        values: 1 1 stale
      - series: 'shmwarden_limit_culprit_info{job="shmwarden",instance="gpu-1",resource="cgroup_memory",scope="workload",workload="slurm-81234",workload_kind="slurm",hpc_job="81234",user="ada",pid="2",command="worker"}'
        values: _ _ 1 1
    alert_rule_test:
      - eval_time: 30s
        alertname: ShmwardenWorkloadOOMImminent
        exp_alerts:
          - exp_labels: {severity: warning, audience: owner, job: shmwarden, instance: gpu-1, resource: cgroup_memory, scope: workload, workload: slurm-81234, workload_kind: slurm, hpc_job: "81234", user: ada}
            exp_annotations:
              summary: A workload is about to be killed at its memory limit.
              description: >-
                Workload slurm-81234 on gpu-1 has used 70% of its memory and runs out in about 1m 0s. Culprit: worker (pid 2).
              runbook_url: file:///usr/share/doc/shmwarden/runbooks.md#shmwardenworkloadoomimminent

  - name: staging into a workload's own mount is quiet until the mount is almost full
    interval: 15s
    input_series:
      - series: 'shmwarden_limit_usage_ratio{job="shmwarden",instance="gpu-1",resource="shm_bytes",mount="web:/dev/shm",workload="web"}'
        values: 0.62 0.72 0.82 0.92
      - series: 'shmwarden_limit_peak_usage_ratio{job="shmwarden",instance="gpu-1",resource="shm_bytes",mount="web:/dev/shm",workload="web"}'
        values: 0.62 0.72 0.82 0.92
      - series: 'shmwarden_limit_exhaustion_seconds{job="shmwarden",instance="gpu-1",resource="shm_bytes",mount="web:/dev/shm",workload="web"}'
        values: 57 42 27 12
      - series: 'shmwarden_limit_leaking{job="shmwarden",instance="gpu-1",resource="shm_bytes",mount="web:/dev/shm",workload="web"}'
        values: 0+0x3
    alert_rule_test:
      - {eval_time: 30s, alertname: ShmwardenWorkloadLimitRunningOut, exp_alerts: []}
      - {eval_time: 30s, alertname: ShmwardenNodeFillingWithData, exp_alerts: []}
      - eval_time: 45s
        alertname: ShmwardenWorkloadLimitRunningOut
        exp_alerts:
          - exp_labels: {severity: warning, audience: owner, job: shmwarden, instance: gpu-1, resource: shm_bytes, mount: "web:/dev/shm", workload: web}
            exp_annotations:
              summary: A workload will reach one of its limits within minutes.
              description: >-
                Mount web:/dev/shm on gpu-1 has used 92% of its space and runs out in about 12s. No culprit was identified. Run `shmwarden status` on the node.
              runbook_url: file:///usr/share/doc/shmwarden/runbooks.md#shmwardenworkloadlimitrunningout

  - name: neither another container nor another node is blamed
    interval: 15s
    input_series:
      - series: 'shmwarden_limit_peak_usage_ratio{job="shmwarden",instance="gpu-1",resource="mappings",scope="workload",workload="vision/train-7",workload_kind="pod",namespace="vision",pod="train-7"}'
        values: 0.99+0x8
      - series: 'shmwarden_limit_usage_ratio{job="shmwarden",instance="gpu-1",resource="mappings",scope="workload",workload="vision/train-7",workload_kind="pod",namespace="vision",pod="train-7"}'
        values: 0.99+0x8
      - series: 'shmwarden_limit_peak_usage_ratio{job="shmwarden",instance="gpu-1",resource="mappings",scope="workload",workload="vision/train-7",workload_kind="pod",namespace="vision",pod="train-7",container="main"}'
        values: 1+0x8
      - series: 'shmwarden_limit_usage_ratio{job="shmwarden",instance="gpu-1",resource="mappings",scope="workload",workload="vision/train-7",workload_kind="pod",namespace="vision",pod="train-7",container="main"}'
        values: 1+0x8
      - series: 'shmwarden_limit_culprit_info{job="shmwarden",instance="gpu-1",resource="mappings",scope="workload",workload="vision/train-7",workload_kind="pod",namespace="vision",pod="train-7",container="main",pid="9",command="serve"}'
        values: 1+0x12
      - series: 'shmwarden_limit_peak_usage_ratio{job="shmwarden",instance="gpu-2",resource="mappings",scope="workload",workload="vision/train-7",workload_kind="pod",namespace="vision",pod="train-7"}'
        values: 0.6+0x8
      - series: 'shmwarden_limit_culprit_info{job="shmwarden",instance="gpu-2",resource="mappings",scope="workload",workload="vision/train-7",workload_kind="pod",namespace="vision",pod="train-7",pid="5",command="other"}'
        values: 1+0x12
    alert_rule_test:
      - eval_time: 1m
        alertname: ShmwardenWorkloadLimitAlmostReached
        exp_alerts:
          - exp_labels: {severity: warning, audience: owner, job: shmwarden, instance: gpu-1, resource: mappings, scope: workload, workload: vision/train-7, workload_kind: pod, namespace: vision, pod: train-7}
            exp_annotations:
              summary: A workload has used over 98% of one of its limits.
              description: >-
                Workload vision/train-7 on gpu-1 has used 99% of its mappings. No culprit was identified. Run `shmwarden status` on the node.
              runbook_url: file:///usr/share/doc/shmwarden/runbooks.md#shmwardenworkloadlimitalmostreached
          - exp_labels: {severity: warning, audience: owner, job: shmwarden, instance: gpu-1, resource: mappings, scope: workload, workload: vision/train-7, workload_kind: pod, namespace: vision, pod: train-7, container: main}
            exp_annotations:
              summary: A workload has used over 98% of one of its limits.
              description: >-
                Workload vision/train-7 (main) on gpu-1 has used 100% of its mappings. Culprit: serve (pid 9).
              runbook_url: file:///usr/share/doc/shmwarden/runbooks.md#shmwardenworkloadlimitalmostreached
      - {eval_time: 1m, alertname: ShmwardenNodeLimitAlmostReached, exp_alerts: []}

  - name: a name stays text in the queries of the description
    interval: 15s
    input_series:
      - series: 'shmwarden_limit_peak_usage_ratio{job="shmwarden",instance="gpu-1",resource="open_fds",scope="workload",workload="a\"} or b\\{{.}}<i>",workload_kind="container"}'
        values: 0.99+0x8
      - series: 'shmwarden_limit_usage_ratio{job="shmwarden",instance="gpu-1",resource="open_fds",scope="workload",workload="a\"} or b\\{{.}}<i>",workload_kind="container"}'
        values: 0.99+0x8
      - series: 'shmwarden_limit_culprit_info{job="shmwarden",instance="gpu-1",resource="open_fds",scope="workload",workload="a\"} or b\\{{.}}<i>",workload_kind="container",pid="9",command="{{ query 1 }}"}'
        values: 1+0x12
    alert_rule_test:
      - eval_time: 1m
        alertname: ShmwardenWorkloadLimitAlmostReached
        exp_alerts:
          - exp_labels: {severity: warning, audience: owner, job: shmwarden, instance: gpu-1, resource: open_fds, scope: workload, workload: "a\"} or b\\{{.}}<i>", workload_kind: container}
            exp_annotations:
              summary: A workload has used over 98% of one of its limits.
              description: >-
                Workload a"} or b\{{.}}<i> on gpu-1 has used 99% of its file descriptors. Culprit: {{ query 1 }} (pid 9).
              runbook_url: file:///usr/share/doc/shmwarden/runbooks.md#shmwardenworkloadlimitalmostreached

  - name: a DataLoader whose usage oscillates without a forecast is quiet
    interval: 15s
    input_series:
      - series: 'shmwarden_limit_peak_usage_ratio{job="shmwarden",instance="gpu-1",resource="shm_bytes",scope="mount",mount="vision/train-7:/dev/shm",workload="vision/train-7",workload_kind="pod",namespace="vision",pod="train-7"}'
        values: 0.8+0x80
      - series: 'shmwarden_limit_usage_ratio{job="shmwarden",instance="gpu-1",resource="shm_bytes",scope="mount",mount="vision/train-7:/dev/shm",workload="vision/train-7",workload_kind="pod",namespace="vision",pod="train-7"}'
        values: 0.1 0.8 0.2 0.8 0.1+0x76
    alert_rule_test:
      - {eval_time: 1m, alertname: ShmwardenWorkloadOOMImminent, exp_alerts: []}
      - {eval_time: 1m, alertname: ShmwardenWorkloadLimitRunningOut, exp_alerts: []}
      - {eval_time: 1m, alertname: ShmwardenWorkloadLimitAlmostReached, exp_alerts: []}
      - {eval_time: 20m, alertname: ShmwardenWorkloadOOMImminent, exp_alerts: []}
      - {eval_time: 20m, alertname: ShmwardenWorkloadLimitRunningOut, exp_alerts: []}
      - {eval_time: 20m, alertname: ShmwardenWorkloadLimitAlmostReached, exp_alerts: []}
      - {eval_time: 20m, alertname: ShmwardenWorkloadSlowLeak, exp_alerts: []}

  - name: a slow leak
    interval: 15s
    input_series:
      - series: 'shmwarden_limit_peak_usage_ratio{job="shmwarden",instance="gpu-1",resource="mappings",scope="workload",workload="slurm-81234",workload_kind="slurm",hpc_job="81234",user="ada"}'
        values: 0.3+0x80
      - series: 'shmwarden_limit_exhaustion_seconds{job="shmwarden",instance="gpu-1",resource="mappings",scope="workload",workload="slurm-81234",workload_kind="slurm",hpc_job="81234",user="ada"}'
        values: 10800+0x80
      - series: 'shmwarden_limit_culprit_info{job="shmwarden",instance="gpu-1",resource="mappings",scope="workload",workload="slurm-81234",workload_kind="slurm",hpc_job="81234",user="ada",pid="4312",command="python",culprit_workload="slurm-81234",culprit_user="ada"}'
        values: 1+0x80
      - series: 'shmwarden_limit_peak_usage_ratio{job="shmwarden",instance="gpu-1",resource="open_fds",scope="workload",workload="slurm-81234",workload_kind="slurm",hpc_job="81234",user="ada"}'
        values: 0.3+0x80
      - series: 'shmwarden_limit_exhaustion_seconds{job="shmwarden",instance="gpu-1",resource="open_fds",scope="workload",workload="slurm-81234",workload_kind="slurm",hpc_job="81234",user="ada"}'
        values: 90000+0x80
    alert_rule_test:
      - {eval_time: 14m, alertname: ShmwardenWorkloadSlowLeak, exp_alerts: []}
      - eval_time: 16m
        alertname: ShmwardenWorkloadSlowLeak
        exp_alerts:
          - exp_labels: {severity: warning, audience: owner, job: shmwarden, instance: gpu-1, resource: mappings, scope: workload, workload: slurm-81234, workload_kind: slurm, hpc_job: "81234", user: ada}
            exp_annotations:
              summary: A workload will reach one of its limits within six hours.
              description: >-
                Workload slurm-81234 on gpu-1 has used 30% of its mappings and runs out in about 3h 0m 0s. Culprit: python (pid 4312) in workload slurm-81234, user ada.
              runbook_url: file:///usr/share/doc/shmwarden/runbooks.md#shmwardenworkloadslowleak
      - {eval_time: 16m, alertname: ShmwardenWorkloadLimitRunningOut, exp_alerts: []}
      - {eval_time: 16m, alertname: ShmwardenNodeSlowLeak, exp_alerts: []}

  - name: a container that is its own workload is named once
    interval: 15s
    input_series:
      - series: 'shmwarden_limit_peak_usage_ratio{job="shmwarden",instance="gpu-1",resource="open_fds",workload="web",container="web"}'
        values: 0.99+0x8
      - series: 'shmwarden_limit_usage_ratio{job="shmwarden",instance="gpu-1",resource="open_fds",workload="web",container="web"}'
        values: 0.99+0x8
    alert_rule_test:
      - eval_time: 1m
        alertname: ShmwardenWorkloadLimitAlmostReached
        exp_alerts:
          - exp_labels: {severity: warning, audience: owner, job: shmwarden, instance: gpu-1, resource: open_fds, workload: web, container: web}
            exp_annotations:
              summary: A workload has used over 98% of one of its limits.
              description: >-
                Workload web on gpu-1 has used 99% of its file descriptors. No culprit was identified. Run `shmwarden status` on the node.
              runbook_url: file:///usr/share/doc/shmwarden/runbooks.md#shmwardenworkloadlimitalmostreached
