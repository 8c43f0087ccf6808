rule_files: [../../../config/alerts.yml]
evaluation_interval: 1m

tests:
  - name: a tenth of a small mount, from two producers together
    interval: 1m
    input_series:
      - series: 'shmwarden_mount_size_bytes{job="shmwarden",instance="gpu-1",mount="/dev/shm"}'
        values: 67108864+0x40
      - series: 'shmwarden_mount_inodes{job="shmwarden",instance="gpu-1",mount="/dev/shm"}'
        values: 1000000+0x40
      - series: 'shmwarden_orphans{job="shmwarden",instance="gpu-1",mount="/dev/shm",producer="torch",user="ada",workload="slurm-81234"}'
        values: 5+0x40
      - series: 'shmwarden_orphan_bytes{job="shmwarden",instance="gpu-1",mount="/dev/shm",producer="torch",user="ada",workload="slurm-81234"}'
        values: 5242880+0x40
      - series: 'shmwarden_orphans{job="shmwarden",instance="gpu-1",mount="/dev/shm",producer="nccl"}'
        values: 3+0x40
      - series: 'shmwarden_orphan_bytes{job="shmwarden",instance="gpu-1",mount="/dev/shm",producer="nccl"}'
        values: 3145728+0x40
    alert_rule_test:
      - {eval_time: 29m, alertname: ShmwardenOrphansPilingUp, exp_alerts: []}
      - eval_time: 31m
        alertname: ShmwardenOrphansPilingUp
        exp_alerts:
          - exp_labels: {severity: warning, audience: operator, job: shmwarden, instance: gpu-1, mount: "/dev/shm"}
            exp_annotations:
              summary: Orphaned segments use a large part of a mount.
              description: >-
                Mount /dev/shm on gpu-1 holds 8 orphans of 8MiB. The largest share was left by torch in workload slurm-81234, user ada.
              runbook_url: file:///usr/share/doc/shmwarden/runbooks.md#shmwardenorphanspilingup

  - name: gigabytes on a huge mount
    interval: 1m
    input_series:
      - series: 'shmwarden_mount_size_bytes{job="shmwarden",instance="gpu-1",mount="/dev/shm"}'
        values: 1099511627776+0x40
      - series: 'shmwarden_mount_inodes{job="shmwarden",instance="gpu-1",mount="/dev/shm"}'
        values: 100000000+0x40
      - series: 'shmwarden_orphans{job="shmwarden",instance="gpu-1",mount="/dev/shm",producer="nccl"}'
        values: 10+0x40
      - series: 'shmwarden_orphan_bytes{job="shmwarden",instance="gpu-1",mount="/dev/shm",producer="nccl"}'
        values: 5368709120+0x40
    alert_rule_test:
      - eval_time: 31m
        alertname: ShmwardenOrphansPilingUp
        exp_alerts:
          - exp_labels: {severity: warning, audience: operator, job: shmwarden, instance: gpu-1, mount: "/dev/shm"}
            exp_annotations:
              summary: Orphaned segments use a large part of a mount.
              description: >-
                Mount /dev/shm on gpu-1 holds 10 orphans of 5GiB. The largest share was left by nccl.
              runbook_url: file:///usr/share/doc/shmwarden/runbooks.md#shmwardenorphanspilingup

  - name: a tenth of the inodes
    interval: 1m
    input_series:
      - series: 'shmwarden_mount_size_bytes{job="shmwarden",instance="gpu-1",mount="/dev/shm"}'
        values: 1099511627776+0x40
      - series: 'shmwarden_mount_inodes{job="shmwarden",instance="gpu-1",mount="/dev/shm"}'
        values: 1000+0x40
      - series: 'shmwarden_orphans{job="shmwarden",instance="gpu-1",mount="/dev/shm",producer="nccl"}'
        values: 200+0x40
      - series: 'shmwarden_orphan_bytes{job="shmwarden",instance="gpu-1",mount="/dev/shm",producer="nccl"}'
        values: 819200+0x40
    alert_rule_test:
      - eval_time: 31m
        alertname: ShmwardenOrphansPilingUp
        exp_alerts:
          - exp_labels: {severity: warning, audience: operator, job: shmwarden, instance: gpu-1, mount: "/dev/shm"}
            exp_annotations:
              summary: Orphaned segments use a large part of a mount.
              description: >-
                Mount /dev/shm on gpu-1 holds 200 orphans of 800kiB. The largest share was left by nccl.
              runbook_url: file:///usr/share/doc/shmwarden/runbooks.md#shmwardenorphanspilingup

  - name: a few orphans are quiet
    interval: 1m
    input_series:
      - series: 'shmwarden_mount_size_bytes{job="shmwarden",instance="gpu-1",mount="/dev/shm"}'
        values: 68719476736+0x40
      - series: 'shmwarden_mount_inodes{job="shmwarden",instance="gpu-1",mount="/dev/shm"}'
        values: 1000000+0x40
      - series: 'shmwarden_orphans{job="shmwarden",instance="gpu-1",mount="/dev/shm",producer="torch",user="ada",workload="slurm-81234"}'
        values: 100+0x40
      - series: 'shmwarden_orphan_bytes{job="shmwarden",instance="gpu-1",mount="/dev/shm",producer="torch",user="ada",workload="slurm-81234"}'
        values: 1073741824+0x40
    alert_rule_test:
      - {eval_time: 40m, alertname: ShmwardenOrphansPilingUp, exp_alerts: []}

  - name: a mount without limits is quiet
    interval: 1m
    input_series:
      - series: 'shmwarden_mount_size_bytes{job="shmwarden",instance="gpu-1",mount="/dev/shm"}'
        values: 0+0x40
      - series: 'shmwarden_mount_inodes{job="shmwarden",instance="gpu-1",mount="/dev/shm"}'
        values: 0+0x40
      - series: 'shmwarden_orphans{job="shmwarden",instance="gpu-1",mount="/dev/shm",producer="torch",user="ada",workload="slurm-81234"}'
        values: 1+0x40
      - series: 'shmwarden_orphan_bytes{job="shmwarden",instance="gpu-1",mount="/dev/shm",producer="torch",user="ada",workload="slurm-81234"}'
        values: 4096+0x40
    alert_rule_test:
      - {eval_time: 40m, alertname: ShmwardenOrphansPilingUp, exp_alerts: []}

  - name: passes that keep failing
    interval: 1m
    input_series:
      - series: 'shmwarden_gc_mode{job="shmwarden",instance="gpu-1",mode="enforce"}'
        values: 1+0x30
      - series: 'shmwarden_gc_last_pass_successful{job="shmwarden",instance="gpu-1"}'
        values: 0+0x20 1+0x9
      - series: 'shmwarden_gc_errors_total{job="shmwarden",instance="gpu-1",stage="audit"}'
        values: 0+1x20 20+0x9
      - series: 'shmwarden_gc_errors_total{job="shmwarden",instance="gpu-1",stage="remove"}'
        values: 0+0x30
    alert_rule_test:
      - {eval_time: 9m, alertname: ShmwardenCollectorFailing, exp_alerts: []}
      - eval_time: 11m
        alertname: ShmwardenCollectorFailing
        exp_alerts:
          - exp_labels: {severity: warning, audience: operator, job: shmwarden, instance: gpu-1}
            exp_annotations:
              summary: The agent cannot collect orphans.
              description: >-
                Collection on gpu-1 fails at the stage "audit". The agent's log has the error.
              runbook_url: file:///usr/share/doc/shmwarden/runbooks.md#shmwardencollectorfailing
      - {eval_time: 22m, alertname: ShmwardenCollectorFailing, exp_alerts: []}

  - name: passes that no longer finish
    interval: 1m
    input_series:
      - series: 'shmwarden_gc_mode{job="shmwarden",instance="gpu-1",mode="enforce"}'
        values: 1+0x80
      - series: 'shmwarden_gc_last_pass_successful{job="shmwarden",instance="gpu-1"}'
        values: 1+0x80
      - series: 'shmwarden_gc_passes_total{job="shmwarden",instance="gpu-1"}'
        values: 7+0x80
    alert_rule_test:
      - {eval_time: 30m, alertname: ShmwardenCollectorFailing, exp_alerts: []}
      - eval_time: 75m
        alertname: ShmwardenCollectorFailing
        exp_alerts:
          - exp_labels: {severity: warning, audience: operator, job: shmwarden, instance: gpu-1}
            exp_annotations:
              summary: The agent cannot collect orphans.
              description: >-
                Collection on gpu-1 has stopped completing its passes. The agent's log has the error.
              runbook_url: file:///usr/share/doc/shmwarden/runbooks.md#shmwardencollectorfailing

  - name: one failed pass is quiet
    interval: 1m
    input_series:
      - series: 'shmwarden_gc_mode{job="shmwarden",instance="gpu-1",mode="enforce"}'
        values: 1+0x80
      - series: 'shmwarden_gc_last_pass_successful{job="shmwarden",instance="gpu-1"}'
        values: 1 0 1+0x78
      - series: 'shmwarden_gc_passes_total{job="shmwarden",instance="gpu-1"}'
        values: 0+1x80
    alert_rule_test:
      - {eval_time: 12m, alertname: ShmwardenCollectorFailing, exp_alerts: []}
      - {eval_time: 75m, alertname: ShmwardenCollectorFailing, exp_alerts: []}

  - name: a collector that is off is quiet
    interval: 1m
    input_series:
      - series: 'shmwarden_gc_mode{job="shmwarden",instance="gpu-1",mode="off"}'
        values: 1+0x80
      - series: 'shmwarden_gc_last_pass_successful{job="shmwarden",instance="gpu-1"}'
        values: 0+0x80
      - series: 'shmwarden_gc_passes_total{job="shmwarden",instance="gpu-1"}'
        values: 0+0x80
    alert_rule_test:
      - {eval_time: 75m, alertname: ShmwardenCollectorFailing, exp_alerts: []}

  - name: leftovers that no rule collects count, but not the data of a user who still runs a job
    interval: 1m
    input_series:
      - series: 'shmwarden_mount_size_bytes{job="shmwarden",instance="gpu-1",mount="/dev/shm"}'
        values: 1073741824+0x40
      - series: 'shmwarden_uncollected_bytes{job="shmwarden",instance="gpu-1",mount="/dev/shm",producer="python-shm",user="ada"}'
        values: 167772160+0x40
      - series: 'shmwarden_uncollected_bytes{job="shmwarden",instance="gpu-1",mount="/dev/shm",producer="other",user="bob"}'
        values: 157286400+0x40
      - series: 'shmwarden_workload_processes{job="shmwarden",instance="gpu-1",workload="train",user="bob"}'
        values: 1+0x40
    alert_rule_test:
      - {eval_time: 29m, alertname: ShmwardenUncollectedPilingUp, exp_alerts: []}
      - eval_time: 31m
        alertname: ShmwardenUncollectedPilingUp
        exp_alerts:
          - exp_labels: {severity: warning, audience: operator, job: shmwarden, instance: gpu-1, mount: "/dev/shm"}
            exp_annotations:
              summary: Segments that no process holds and no rule collects use a large part of a mount.
              description: >-
                Mount /dev/shm on gpu-1 holds 160MiB that no rule collects. The largest share is 160MiB of python-shm from user ada. `shmwarden doctor` on the node shows what to do.
              runbook_url: file:///usr/share/doc/shmwarden/runbooks.md#shmwardenuncollectedpilingup

  - name: System V segments have no mount, and a data set counts once its owner's jobs have ended
    interval: 1m
    input_series:
      - series: 'shmwarden_uncollected_bytes{job="shmwarden",instance="gpu-1",producer="sysv",user="ada"}'
        values: 30064771072+0x40
      - series: 'shmwarden_mount_size_bytes{job="shmwarden",instance="gpu-1",mount="/dev/shm"}'
        values: 1073741824+0x80
      - series: 'shmwarden_uncollected_bytes{job="shmwarden",instance="gpu-1",mount="/dev/shm",producer="other",user="bob"}'
        values: 536870912+0x80
      - series: 'shmwarden_workload_processes{job="shmwarden",instance="gpu-1",workload="train",user="bob"}'
        values: 1+0x35 stale
    alert_rule_test:
      - eval_time: 31m
        alertname: ShmwardenUncollectedPilingUp
        exp_alerts:
          - exp_labels: {severity: warning, audience: operator, job: shmwarden, instance: gpu-1}
            exp_annotations:
              summary: Segments that no process holds and no rule collects use a large part of a mount.
              description: >-
                Node gpu-1 holds 28GiB that no rule collects. The largest share is 28GiB of sysv from user ada. `shmwarden doctor` on the node shows what to do.
              runbook_url: file:///usr/share/doc/shmwarden/runbooks.md#shmwardenuncollectedpilingup
      - eval_time: 70m
        alertname: ShmwardenUncollectedPilingUp
        exp_alerts:
          - exp_labels: {severity: warning, audience: operator, job: shmwarden, instance: gpu-1, mount: "/dev/shm"}
            exp_annotations:
              summary: Segments that no process holds and no rule collects use a large part of a mount.
              description: >-
                Mount /dev/shm on gpu-1 holds 512MiB that no rule collects. The largest share is 512MiB from user bob. `shmwarden doctor` on the node shows what to do.
              runbook_url: file:///usr/share/doc/shmwarden/runbooks.md#shmwardenuncollectedpilingup

  - name: an orphan of a dry run is used again
    interval: 1m
    input_series:
      - series: 'shmwarden_gc_used_again_total{job="shmwarden",instance="gpu-1",producer="torch"}'
        values: 0+0x5 1+0x80
    alert_rule_test:
      - {eval_time: 5m, alertname: ShmwardenOrphanUsedAgain, exp_alerts: []}
      - eval_time: 7m
        alertname: ShmwardenOrphanUsedAgain
        exp_alerts:
          - exp_labels: {severity: warning, audience: operator, job: shmwarden, instance: gpu-1, producer: torch}
            exp_annotations:
              summary: An object that a dry run would have removed was used again.
              description: >-
                With gc.mode = "enforce", the agent on gpu-1 would have removed an object made by torch that was used afterwards. The agent's log names the object.
              runbook_url: file:///usr/share/doc/shmwarden/runbooks.md#shmwardenorphanusedagain
      - {eval_time: 70m, alertname: ShmwardenOrphanUsedAgain, exp_alerts: []}
