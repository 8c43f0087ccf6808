rule_files: [../../../config/alerts.yml]
evaluation_interval: 15s

tests:
  - name: the first raised limit alerts the owner, for half an hour and through a failed scrape
    interval: 1m
    input_series:
      - series: 'shmwarden_relief_timestamp_seconds{job="shmwarden",instance="gpu-1",resource="shm_bytes",outcome="raised",mount="web:/dev/shm",workload="web",workload_kind="container",container="web",user="ada"}'
        values: _ 50.5 stale 50.5+0x40
      - series: 'shmwarden_relief_timestamp_seconds{job="shmwarden",instance="gpu-1",resource="open_fds",outcome="raised",workload="slurm-81234",workload_kind="slurm",hpc_job="81234",user="ada"}'
        values: _ 50.5+0x40
    alert_rule_test:
      - {eval_time: 30s, alertname: ShmwardenWorkloadLimitRaised, exp_alerts: []}
      - eval_time: 1m
        alertname: ShmwardenWorkloadLimitRaised
        exp_alerts: &raised
          - exp_labels: {severity: warning, audience: owner, job: shmwarden, instance: gpu-1, resource: shm_bytes, mount: "web:/dev/shm", workload: web, workload_kind: container, container: web, user: ada}
            exp_annotations:
              summary: A workload's limit was raised to keep it running.
              description: >-
                Workload web on gpu-1 was given more space in mount web:/dev/shm at 1970-01-01 00:00:50 UTC. If it leaks, it will still fail later. Its next run starts with the old limit.
              runbook_url: file:///usr/share/doc/shmwarden/runbooks.md#shmwardenworkloadlimitraised
          - exp_labels: {severity: warning, audience: owner, job: shmwarden, instance: gpu-1, resource: open_fds, workload: slurm-81234, workload_kind: slurm, hpc_job: "81234", user: ada}
            exp_annotations:
              summary: A workload's limit was raised to keep it running.
              description: >-
                Workload slurm-81234 on gpu-1 was given more file descriptors at 1970-01-01 00:00:50 UTC. If it leaks, it will still fail later. Its next run starts with the old limit.
              runbook_url: file:///usr/share/doc/shmwarden/runbooks.md#shmwardenworkloadlimitraised
      - {eval_time: 2m, alertname: ShmwardenWorkloadLimitRaised, exp_alerts: *raised}
      - {eval_time: 32m, alertname: ShmwardenWorkloadLimitRaised, exp_alerts: []}

  - name: a dry run and a refusal raise no alert
    interval: 1m
    input_series:
      - series: 'shmwarden_relief_timestamp_seconds{job="shmwarden",instance="gpu-1",resource="shm_bytes",outcome="would_raise",mount="web:/dev/shm",workload="web"}'
        values: _ 50.5+0x5
      - series: 'shmwarden_relief_timestamp_seconds{job="shmwarden",instance="gpu-1",resource="shm_bytes",outcome="refused",mount="web:/dev/shm",workload="web"}'
        values: _ 50.5+0x5
    alert_rule_test:
      - {eval_time: 2m, alertname: ShmwardenWorkloadLimitRaised, exp_alerts: []}
