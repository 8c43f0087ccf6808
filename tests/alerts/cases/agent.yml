rule_files: [../../../config/alerts.yml]
evaluation_interval: 1m

tests:
  - name: down under a PodMonitor's job name, but not for a restart or another exporter
    interval: 1m
    input_series:
      - series: 'up{job="monitoring/shmwarden",instance="gpu-1"}'
        values: 0+0x20
      - series: 'up{job="shmwarden",instance="gpu-2"}'
        values: 1 0 0 1+0x17
      - series: 'up{job="node",instance="gpu-1"}'
        values: 0+0x20
    alert_rule_test:
      - {eval_time: 4m, alertname: ShmwardenAgentDown, exp_alerts: []}
      - eval_time: 6m
        alertname: ShmwardenAgentDown
        exp_alerts:
          - exp_labels: {severity: warning, audience: operator, job: monitoring/shmwarden, instance: gpu-1}
            exp_annotations:
              summary: An agent cannot be scraped.
              description: >-
                The agent on gpu-1 has not answered for five minutes. The node's limits are not monitored.
              runbook_url: file:///usr/share/doc/shmwarden/runbooks.md#shmwardenagentdown
      - {eval_time: 20m, alertname: ShmwardenAgentsMissing, exp_alerts: []}

  - name: no scrape job has shmwarden in its name
    interval: 1m
    input_series:
      - series: 'up{job="node",instance="gpu-1"}'
        values: 1+0x20
    alert_rule_test:
      - {eval_time: 14m, alertname: ShmwardenAgentsMissing, exp_alerts: []}
      - eval_time: 16m
        alertname: ShmwardenAgentsMissing
        exp_alerts:
          - exp_labels: {severity: warning, audience: operator}
            exp_annotations:
              summary: Prometheus has no agent to scrape.
              description: >-
                No scrape job with "shmwarden" in its name has a target, so an agent that is down goes unnoticed.
              runbook_url: file:///usr/share/doc/shmwarden/runbooks.md#shmwardenagentsmissing

  - name: the limits must be fresher than the inventory
    interval: 1m
    input_series:
      - series: 'shmwarden_data_age_seconds{job="shmwarden",instance="gpu-1",data="limits"}'
        values: 0+60x20
      - series: 'shmwarden_data_age_seconds{job="shmwarden",instance="gpu-1",data="holders"}'
        values: 300+0x20
      - series: 'shmwarden_data_age_seconds{job="shmwarden",instance="gpu-1",data="listing"}'
        values: 1200+0x20
    alert_rule_test:
      - {eval_time: 2m, alertname: ShmwardenAgentStale, exp_alerts: []}
      - eval_time: 5m
        alertname: ShmwardenAgentStale
        exp_alerts:
          - exp_labels: {severity: warning, audience: operator, job: shmwarden, instance: gpu-1, data: limits}
            exp_annotations:
              summary: An agent serves old data.
              description: >-
                The agent on gpu-1 last read the limits 5m 0s ago.
              runbook_url: file:///usr/share/doc/shmwarden/runbooks.md#shmwardenagentstale
          - exp_labels: {severity: warning, audience: operator, job: shmwarden, instance: gpu-1, data: listing}
            exp_annotations:
              summary: An agent serves old data.
              description: >-
                The agent on gpu-1 last read the listing 20m 0s ago.
              runbook_url: file:///usr/share/doc/shmwarden/runbooks.md#shmwardenagentstale

  - name: only lasting blind spots that matter
    interval: 1m
    input_series:
      - series: 'shmwarden_blind_spots{job="shmwarden",instance="gpu-1",reason="denied_processes"}'
        values: 12+0x20
      - series: 'shmwarden_blind_spots{job="shmwarden",instance="gpu-1",reason="stuck_processes"}'
        values: 1+0x5 0+0x14
      - series: 'shmwarden_blind_spots{job="shmwarden",instance="gpu-1",reason="ipc_namespaces"}'
        values: 8+0x20
      - series: 'shmwarden_blind_spots{job="shmwarden",instance="gpu-1",reason="pending_processes"}'
        values: 3+0x20
    alert_rule_test:
      - {eval_time: 14m, alertname: ShmwardenAgentPartlyBlind, exp_alerts: []}
      - eval_time: 16m
        alertname: ShmwardenAgentPartlyBlind
        exp_alerts:
          - exp_labels: {severity: warning, audience: operator, job: shmwarden, instance: gpu-1, reason: denied_processes}
            exp_annotations:
              summary: An agent cannot read part of its node.
              description: >-
                The agent on gpu-1 has a blind spot: denied_processes (12). `shmwarden doctor` on the node shows the fix.
              runbook_url: file:///usr/share/doc/shmwarden/runbooks.md#shmwardenagentpartlyblind

  - name: repeated errors, but not a single error
    interval: 1m
    input_series:
      - series: 'shmwarden_errors_total{job="shmwarden",instance="gpu-1",source="state"}'
        values: 0+1x40
      - series: 'shmwarden_errors_total{job="shmwarden",instance="gpu-1",source="socket"}'
        values: 0 1+0x39
    alert_rule_test:
      - {eval_time: 20m, alertname: ShmwardenAgentErrors, exp_alerts: []}
      - eval_time: 35m
        alertname: ShmwardenAgentErrors
        exp_alerts:
          - exp_labels: {severity: warning, audience: operator, job: shmwarden, instance: gpu-1, source: state}
            exp_annotations:
              summary: A part of an agent keeps failing.
              description: >-
                The agent on gpu-1 has had errors in "state" for half an hour. The agent's log has the errors.
              runbook_url: file:///usr/share/doc/shmwarden/runbooks.md#shmwardenagenterrors

  - name: a rejected config, until it is fixed
    interval: 1m
    input_series:
      - series: 'shmwarden_config_last_reload_successful{job="shmwarden",instance="gpu-1"}'
        values: 1 0+0x9 1+0x5
    alert_rule_test:
      - {eval_time: 4m, alertname: ShmwardenConfigRejected, exp_alerts: []}
      - eval_time: 8m
        alertname: ShmwardenConfigRejected
        exp_alerts:
          - exp_labels: {severity: warning, audience: operator, job: shmwarden, instance: gpu-1}
            exp_annotations:
              summary: An agent refused its new config.
              description: >-
                The agent on gpu-1 still runs with its previous config, and would fail to restart. `shmwarden check-config` on the node shows the error.
              runbook_url: file:///usr/share/doc/shmwarden/runbooks.md#shmwardenconfigrejected
      - {eval_time: 12m, alertname: ShmwardenConfigRejected, exp_alerts: []}

  - name: a certificate without its key, but not if the key follows a minute later
    interval: 1m
    input_series:
      - series: 'shmwarden_web_config_last_reload_successful{job="shmwarden",instance="gpu-1"}'
        values: 1 0+0x9
      - series: 'shmwarden_web_config_last_reload_successful{job="shmwarden",instance="gpu-2"}'
        values: 1 0 1+0x8
    alert_rule_test:
      - {eval_time: 4m, alertname: ShmwardenWebConfigRejected, exp_alerts: []}
      - eval_time: 8m
        alertname: ShmwardenWebConfigRejected
        exp_alerts:
          - exp_labels: {severity: warning, audience: operator, job: shmwarden, instance: gpu-1}
            exp_annotations:
              summary: An agent refused its new certificate or web config.
              description: The agent on gpu-1 still uses its previous certificate and passwords. The agent's log has the error.
              runbook_url: file:///usr/share/doc/shmwarden/runbooks.md#shmwardenwebconfigrejected

  - name: an expiring certificate, but not a long-lived one or a short-lived one that is renewed
    interval: 5m
    input_series:
      - series: 'shmwarden_web_certificate_expiry_timestamp_seconds{job="shmwarden",instance="gpu-1"}'
        values: 432000+0x310
      - series: 'shmwarden_web_certificate_expiry_timestamp_seconds{job="shmwarden",instance="gpu-2"}'
        values: 7776000+0x310
      - series: 'shmwarden_web_certificate_expiry_timestamp_seconds{job="shmwarden",instance="gpu-3"}'
        values: 86400+0x190 144000+0x120
    alert_rule_test:
      - {eval_time: 1h, alertname: ShmwardenCertificateExpiring, exp_alerts: []}
      - eval_time: 25h
        alertname: ShmwardenCertificateExpiring
        exp_alerts:
          - exp_labels: {severity: warning, audience: operator, job: shmwarden, instance: gpu-1}
            exp_annotations:
              summary: An agent's TLS certificate expires within a week.
              description: The certificate of the agent on gpu-1 expires in 3d 23h 0m 0s. Scrapes will then fail.
              runbook_url: file:///usr/share/doc/shmwarden/runbooks.md#shmwardencertificateexpiring

  - name: a crash loop, but not an upgrade
    interval: 1m
    input_series:
      - series: 'shmwarden_agent_cpu_seconds_total{job="shmwarden",instance="gpu-1"}'
        values: 1 2 1 2 1 2 1 2 1+1x12
      - series: 'shmwarden_agent_cpu_seconds_total{job="shmwarden",instance="gpu-2"}'
        values: 500 501 1+1x18
    alert_rule_test:
      - {eval_time: 7m, alertname: ShmwardenAgentRestarting, exp_alerts: []}
      - eval_time: 15m
        alertname: ShmwardenAgentRestarting
        exp_alerts:
          - exp_labels: {severity: warning, audience: operator, job: shmwarden, instance: gpu-1}
            exp_annotations:
              summary: An agent keeps restarting.
              description: The agent on gpu-1 restarted 4 times in half an hour. Each restart resets the forecasts.
              runbook_url: file:///usr/share/doc/shmwarden/runbooks.md#shmwardenagentrestarting
