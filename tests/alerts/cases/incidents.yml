rule_files: [../../../config/alerts.yml]
evaluation_interval: 15s

tests:
  - name: a workload's own limits concern its owner, for ten minutes
    interval: 1m
    input_series:
      - series: 'shmwarden_incident_timestamp_seconds{job="shmwarden",instance="gpu-1",cause="memory_limit",pid="4312",command="python",workload="slurm-81234",workload_kind="slurm",hpc_job="81234",user="ada"}'
        values: _ 50.5+0x20
      - series: 'shmwarden_incident_timestamp_seconds{job="shmwarden",instance="gpu-1",cause="map_count",pid="4312",command="python",workload="slurm-81234",workload_kind="slurm",hpc_job="81234",user="ada"}'
        values: _ 50.5+0x20
      - series: 'shmwarden_incident_timestamp_seconds{job="shmwarden",instance="gpu-1",cause="address_space",pid="4312",command="python",workload="slurm-81234",workload_kind="slurm",hpc_job="81234",user="ada"}'
        values: _ 50.5+0x20
    alert_rule_test:
      - {eval_time: 30s, alertname: ShmwardenWorkloadIncident, exp_alerts: []}
      - eval_time: 1m
        alertname: ShmwardenWorkloadIncident
        exp_alerts:
          - exp_labels: {severity: warning, audience: owner, job: shmwarden, instance: gpu-1, cause: memory_limit, workload: slurm-81234, workload_kind: slurm, hpc_job: "81234", user: ada}
            exp_annotations:
              summary: A workload reached a limit or had an OOM kill.
              description: >-
                Workload slurm-81234 on gpu-1 had a process killed at its memory limit at 1970-01-01 00:00:50 UTC: python (pid 4312). `shmwarden incidents` on the node shows the largest holders.
              runbook_url: file:///usr/share/doc/shmwarden/runbooks.md#shmwardenworkloadincident
          - exp_labels: {severity: warning, audience: owner, job: shmwarden, instance: gpu-1, cause: map_count, workload: slurm-81234, workload_kind: slurm, hpc_job: "81234", user: ada}
            exp_annotations:
              summary: A workload reached a limit or had an OOM kill.
              description: >-
                Workload slurm-81234 on gpu-1 ran out of mappings at 1970-01-01 00:00:50 UTC: python (pid 4312). `shmwarden incidents` on the node shows the largest holders.
              runbook_url: file:///usr/share/doc/shmwarden/runbooks.md#shmwardenworkloadincident
          - exp_labels: {severity: warning, audience: owner, job: shmwarden, instance: gpu-1, cause: address_space, workload: slurm-81234, workload_kind: slurm, hpc_job: "81234", user: ada}
            exp_annotations:
              summary: A workload reached a limit or had an OOM kill.
              description: >-
                Workload slurm-81234 on gpu-1 reached a limit (address_space) at 1970-01-01 00:00:50 UTC: python (pid 4312). `shmwarden incidents` on the node shows the largest holders.
              runbook_url: file:///usr/share/doc/shmwarden/runbooks.md#shmwardenworkloadincident
      - {eval_time: 1m, alertname: ShmwardenNodeIncident, exp_alerts: []}
      - {eval_time: 11m, alertname: ShmwardenWorkloadIncident, exp_alerts: []}

  - name: a node's OOM kill alerts the operator and the owner, and names the largest workload even if it has ended
    interval: 1m
    input_series:
      - series: 'shmwarden_incident_timestamp_seconds{job="shmwarden",instance="gpu-1",cause="node_memory",pid="4312",command="python",workload="slurm-81234",workload_kind="slurm",hpc_job="81234",user="ada"}'
        values: _ 50.5+0x20
      - series: 'shmwarden_workload_memory_unreclaimable_bytes{job="shmwarden",instance="gpu-1",workload="vision/train-7",workload_kind="pod",namespace="vision",pod="train-7"}'
        values: 2147483648 stale
      - series: 'shmwarden_workload_memory_unreclaimable_bytes{job="shmwarden",instance="gpu-1",workload="slurm-81234",workload_kind="slurm",hpc_job="81234",user="ada"}'
        values: 1000+0x20
    alert_rule_test:
      - eval_time: 2m
        alertname: ShmwardenNodeIncident
        exp_alerts:
          - exp_labels: {severity: critical, audience: operator, job: shmwarden, instance: gpu-1, cause: node_memory, workload: slurm-81234, workload_kind: slurm, hpc_job: "81234", user: ada}
            exp_annotations:
              summary: A limit that all jobs on the node share was reached.
              description: >-
                Workload slurm-81234 on gpu-1 had a process killed when the node ran out of memory at 1970-01-01 00:00:50 UTC: python (pid 4312). The largest workload was vision/train-7, with 2GiB. `shmwarden incidents` on the node shows the largest holders.
              runbook_url: file:///usr/share/doc/shmwarden/runbooks.md#shmwardennodeincident
      - eval_time: 2m
        alertname: ShmwardenWorkloadIncident
        exp_alerts:
          - exp_labels: {severity: warning, audience: owner, job: shmwarden, instance: gpu-1, cause: node_memory, workload: slurm-81234, workload_kind: slurm, hpc_job: "81234", user: ada}
            exp_annotations:
              summary: A workload reached a limit or had an OOM kill.
              description: >-
                Workload slurm-81234 on gpu-1 had a process killed when the node ran out of memory at 1970-01-01 00:00:50 UTC: python (pid 4312). The largest workload was vision/train-7, with 2GiB. `shmwarden incidents` on the node shows the largest holders.
              runbook_url: file:///usr/share/doc/shmwarden/runbooks.md#shmwardenworkloadincident
      - {eval_time: 11m, alertname: ShmwardenNodeIncident, exp_alerts: []}

  - name: a full mount pages only if it is the host's
    interval: 1m
    input_series:
      - series: 'shmwarden_incident_timestamp_seconds{job="shmwarden",instance="gpu-1",cause="shm_full",mount="/dev/shm",pid="4312",command="python",workload="slurm-81234",workload_kind="slurm",hpc_job="81234",user="ada"}'
        values: _ 50.5+0x20
      - series: 'shmwarden_incident_timestamp_seconds{job="shmwarden",instance="gpu-1",cause="shm_inodes",mount="vision/train-7:/dev/shm",workload="vision/train-7",workload_kind="pod",namespace="vision",pod="train-7"}'
        values: _ 50.5+0x20
      - series: 'shmwarden_mount_info{job="shmwarden",instance="gpu-1",mount="/dev/shm",device="0:25"}'
        values: 1+0x20
      - series: 'shmwarden_mount_info{job="shmwarden",instance="gpu-1",mount="vision/train-7:/dev/shm",device="0:90",workload="vision/train-7",workload_kind="pod",namespace="vision",pod="train-7"}'
        values: 1+0x20
    alert_rule_test:
      - eval_time: 2m
        alertname: ShmwardenNodeIncident
        exp_alerts:
          - exp_labels: {severity: critical, audience: operator, job: shmwarden, instance: gpu-1, cause: shm_full, mount: "/dev/shm", workload: slurm-81234, workload_kind: slurm, hpc_job: "81234", user: ada}
            exp_annotations:
              summary: A limit that all jobs on the node share was reached.
              description: >-
                Workload slurm-81234 on gpu-1 ran out of space in mount /dev/shm at 1970-01-01 00:00:50 UTC: python (pid 4312). `shmwarden incidents` on the node shows the largest holders.
              runbook_url: file:///usr/share/doc/shmwarden/runbooks.md#shmwardennodeincident
      - eval_time: 2m
        alertname: ShmwardenWorkloadIncident
        exp_alerts:
          - exp_labels: {severity: warning, audience: owner, job: shmwarden, instance: gpu-1, cause: shm_full, mount: "/dev/shm", workload: slurm-81234, workload_kind: slurm, hpc_job: "81234", user: ada}
            exp_annotations:
              summary: A workload reached a limit or had an OOM kill.
              description: >-
                Workload slurm-81234 on gpu-1 ran out of space in mount /dev/shm at 1970-01-01 00:00:50 UTC: python (pid 4312). `shmwarden incidents` on the node shows the largest holders.
              runbook_url: file:///usr/share/doc/shmwarden/runbooks.md#shmwardenworkloadincident
          - exp_labels: {severity: warning, audience: owner, job: shmwarden, instance: gpu-1, cause: shm_inodes, mount: "vision/train-7:/dev/shm", workload: vision/train-7, workload_kind: pod, namespace: vision, pod: train-7}
            exp_annotations:
              summary: A workload reached a limit or had an OOM kill.
              description: >-
                Workload vision/train-7 on gpu-1 ran out of inodes in mount vision/train-7:/dev/shm at 1970-01-01 00:00:50 UTC. `shmwarden incidents` on the node shows the largest holders.
              runbook_url: file:///usr/share/doc/shmwarden/runbooks.md#shmwardenworkloadincident

  - name: an incident of the node without a workload alerts only the operator
    interval: 1m
    input_series:
      - series: 'shmwarden_incident_timestamp_seconds{job="shmwarden",instance="gpu-1",cause="system_fd_limit"}'
        values: _ 50.5+0x20
    alert_rule_test:
      - eval_time: 2m
        alertname: ShmwardenNodeIncident
        exp_alerts:
          - exp_labels: {severity: critical, audience: operator, job: shmwarden, instance: gpu-1, cause: system_fd_limit}
            exp_annotations:
              summary: A limit that all jobs on the node share was reached.
              description: >-
                Node gpu-1 ran out of file descriptors at 1970-01-01 00:00:50 UTC. `shmwarden incidents` on the node shows the largest holders.
              runbook_url: file:///usr/share/doc/shmwarden/runbooks.md#shmwardennodeincident
      - {eval_time: 2m, alertname: ShmwardenWorkloadIncident, exp_alerts: []}

  - name: a job's own limit does not page when the job is unknown
    interval: 1m
    input_series:
      - series: 'shmwarden_incident_timestamp_seconds{job="shmwarden",instance="gpu-1",cause="memory_limit"}'
        values: _ 50+0x20
      - series: 'shmwarden_mount_info{job="shmwarden",instance="gpu-1",mount="/dev/shm"}'
        values: 1+0x20
    alert_rule_test:
      - {eval_time: 2m, alertname: ShmwardenNodeIncident, exp_alerts: []}
      - eval_time: 2m
        alertname: ShmwardenWorkloadIncident
        exp_alerts:
          - exp_labels: {severity: warning, audience: owner, job: shmwarden, instance: gpu-1, cause: memory_limit}
            exp_annotations:
              summary: A workload reached a limit or had an OOM kill.
              description: >-
                A workload on gpu-1 had a process killed at its memory limit at 1970-01-01 00:00:50 UTC. `shmwarden incidents` on the node shows the largest holders.
              runbook_url: file:///usr/share/doc/shmwarden/runbooks.md#shmwardenworkloadincident

  - name: a crash loop is one alert, which names the latest process
    interval: 1m
    input_series:
      - series: 'shmwarden_incident_timestamp_seconds{job="shmwarden",instance="gpu-1",workload="web",cause="fd_limit",pid="1",command="python"}'
        values: _ 50 stale
      - series: 'shmwarden_incident_timestamp_seconds{job="shmwarden",instance="gpu-1",workload="web",cause="fd_limit",pid="2"}'
        values: _ _ 110+0x5
    alert_rule_test:
      - eval_time: 3m
        alertname: ShmwardenWorkloadIncident
        exp_alerts:
          - exp_labels: {severity: warning, audience: owner, job: shmwarden, instance: gpu-1, cause: fd_limit, workload: web}
            exp_annotations:
              summary: A workload reached a limit or had an OOM kill.
              description: >-
                Workload web on gpu-1 ran out of file descriptors at 1970-01-01 00:01:50 UTC: a process (pid 2). `shmwarden incidents` on the node shows the largest holders.
              runbook_url: file:///usr/share/doc/shmwarden/runbooks.md#shmwardenworkloadincident

  - name: a failed scrape does not end the alert
    interval: 15s
    input_series:
      - series: 'shmwarden_incident_timestamp_seconds{job="shmwarden",instance="gpu-1",workload="web",cause="fd_limit",pid="2"}'
        values: _ 10 10 stale 10
    alert_rule_test:
      - eval_time: 45s
        alertname: ShmwardenWorkloadIncident
        exp_alerts:
          - exp_labels: {severity: warning, audience: owner, job: shmwarden, instance: gpu-1, cause: fd_limit, workload: web}
            exp_annotations:
              summary: A workload reached a limit or had an OOM kill.
              description: >-
                Workload web on gpu-1 ran out of file descriptors at 1970-01-01 00:00:10 UTC: a process (pid 2). `shmwarden incidents` on the node shows the largest holders.
              runbook_url: file:///usr/share/doc/shmwarden/runbooks.md#shmwardenworkloadincident
