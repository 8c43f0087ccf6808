# An example Prometheus config for shmwarden. Merge it into yours and list your nodes.
rule_files:
  - alerts.yml
  - recording.yml

alerting:
  alertmanagers:
    - static_configs:
        - targets: ["127.0.0.1:9093"]

scrape_configs:
  # Keep "shmwarden" in the job's name: the alert ShmwardenAgentDown matches that word.
  - job_name: shmwarden
    # A longer interval leaves less time between an alert and the failure.
    scrape_interval: 15s
    # Keep the workload's namespace, pod and container labels if service discovery adds the same labels.
    honor_labels: true
    # An agent listens on loopback until its config has listen_address = ":10746".
    static_configs:
      - targets: ["127.0.0.1:10746"]
