# An example Prometheus config for shmwarden. Merge it into yours and list your nodes.
rule_files:
  - alerts.yml
  - recording.yml

alerting:
  alertmanagers:
    - static_configs:
        - targets: ["127.0.0.1:9093"]

scrape_configs:
  # Keep "shmwarden" in the job's name: ShmwardenAgentDown looks for it.
  - job_name: shmwarden
    # Each second added here is a second less between the warning and the failure.
    scrape_interval: 15s
    # Where service discovery adds namespace, pod or container, the workload's own must win.
    honor_labels: true
    # An agent listens on loopback until its config has listen_address = ":10746".
    static_configs:
      - targets: ["127.0.0.1:10746"]
