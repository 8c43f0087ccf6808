# An example Alertmanager config for shmwarden's alerts. Copy the routes and the inhibit rules into
# yours, and point the receivers at your own pager, inbox or chat.
route:
  receiver: operator-inbox
  group_by: [alertname]
  routes:
    # The waits are short because some of these alerts come only seconds before the failure.
    - matchers: ['alertname =~ "Shmwarden.*"', 'audience = "operator"', 'severity = "critical"']
      receiver: operator-pager
      group_by: [alertname, instance, resource, mount]
      group_wait: 1s
      group_interval: 1m

    - matchers: ['alertname = "ShmwardenNodeFillingWithData"']
      receiver: operator-inbox
      group_by: [alertname, instance, resource, mount]
      group_wait: 1s

    # Not grouped by instance, so that a job that leaks on 64 nodes is one message.
    - matchers: ['alertname =~ "Shmwarden.*"', 'audience = "owner"']
      receiver: workload-owner
      group_by: [alertname, namespace, hpc_job, user, workload, resource]
      group_wait: 1s
      group_interval: 1m
      repeat_interval: 12h
      routes:
        # The node's own services belong to the operator.
        - matchers: ['workload_kind = "unit"', 'user = "root"']
          receiver: operator-inbox
        # So do workloads without a name, and "(other)", the sum of the workloads beyond metrics.max_workloads.
        - matchers: ['workload =~ "|[(]other[)]"']
          receiver: operator-inbox
        # Add a route like this for each team that has a receiver of its own:
        # - matchers: ['namespace = "vision"']
        #   receiver: vision-team

inhibit_rules:
  # When a limit will be reached within minutes, mute the less urgent alerts about that limit.
  - source_matchers: ['alertname =~ "Shmwarden.*(OOMImminent|RunningOut)"']
    target_matchers: ['alertname =~ "Shmwarden.*(AlmostReached|SlowLeak)"']
    equal: [instance, resource, mount, workload, container]
  # A mount that has just filled up is one event.
  - source_matchers: ['alertname =~ "Shmwarden.*Incident"', 'mount != ""']
    target_matchers: ['alertname =~ "Shmwarden.*AlmostReached"']
    equal: [instance, mount, audience]

receivers:
  - name: operator-pager
    webhook_configs:
      - url: http://127.0.0.1:5001/operator-pager
  - name: operator-inbox
    webhook_configs:
      - url: http://127.0.0.1:5001/operator-inbox
  - name: workload-owner
    webhook_configs:
      - url: http://127.0.0.1:5001/workload-owner
