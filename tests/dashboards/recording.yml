# promtool's test cases for config/recording.yml. `cargo test --test alerts` runs them.
rule_files: [../../config/recording.yml]
evaluation_interval: 30s

tests:
  - name: each leaked byte counts once
    interval: 30s
    input_series:
      - {series: 'up{instance="steady"}', values: 1x8}
      - {series: 'shmwarden_agent_cpu_seconds_total{instance="steady"}', values: 10+1x8}
      - {series: 'shmwarden_leaked_bytes_total{instance="steady",user="once"}', values: _ _ 300x6}
      - {series: 'shmwarden_leaked_bytes_total{instance="steady",user="twice"}', values: _ 100 100 118x5}
      - {series: 'shmwarden_leaked_bytes_total{instance="steady",user="before the rules"}', values: 900x3 905x4}

      - {series: 'up{instance="restarted"}', values: 1x8}
      - {series: 'shmwarden_agent_cpu_seconds_total{instance="restarted"}', values: 10+1x3 1+1x4}
      - {series: 'shmwarden_leaked_bytes_total{instance="restarted",user="less"}', values: _ 50x2 20x4}
      - {series: 'shmwarden_leaked_bytes_total{instance="restarted",user="the same"}', values: _ 50x7}
      - {series: 'shmwarden_leaked_bytes_total{instance="restarted",user="more"}', values: _ 50x2 80x4}
      - {series: 'shmwarden_leaked_bytes_total{instance="restarted",user="later"}', values: _ 50x2 stale _ 60x2}
    promql_expr_test:
      - expr: sum by (user) (sum_over_time(owner:shmwarden_leaked_bytes:delta[1h]))
        eval_time: 4m
        exp_samples:
          - {labels: '{user="once"}', value: 300}
          - {labels: '{user="twice"}', value: 118}
          - {labels: '{user="before the rules"}', value: 5}
          - {labels: '{user="less"}', value: 70}
          - {labels: '{user="the same"}', value: 100}
          - {labels: '{user="more"}', value: 130}
          - {labels: '{user="later"}', value: 110}
      - expr: sum by (user) (sum_over_time(owner:shmwarden_leaked_bytes:delta{instance="steady"}[165s]))
        eval_time: 4m
        exp_samples:
          - {labels: '{user="twice"}', value: 18}
          - {labels: '{user="before the rules"}', value: 5}

  - name: failed scrapes neither lose nor repeat a leak
    interval: 30s
    input_series:
      - {series: 'up{instance="a"}', values: 1 1 0x39 1 1}
      - {series: 'shmwarden_agent_cpu_seconds_total{instance="a"}', values: 1 2 stale _x39 50 51}
      - {series: 'shmwarden_leaked_bytes_total{instance="a",user="ada"}', values: _ 100 stale _x39 130 130}
    promql_expr_test:
      - expr: sum(sum_over_time(owner:shmwarden_leaked_bytes:delta[1h]))
        eval_time: 22m
        exp_samples: [{value: 130}]

  - name: limits rank by danger, and distant forecasts are left out
    interval: 30s
    input_series:
      - {series: 'shmwarden_limit_peak_usage_ratio{mount="full"}', values: 1}
      - {series: 'shmwarden_limit_culprit_info{mount="full",culprit_user="ada"}', values: 1}
      - {series: 'shmwarden_limit_peak_usage_ratio{mount="store"}', values: 0.95}
      - {series: 'shmwarden_limit_peak_usage_ratio{mount="half"}', values: 0.6}
      - {series: 'shmwarden_limit_peak_usage_ratio{mount="idle"}', values: 0.1}
      - {series: 'shmwarden_limit_peak_usage_ratio{mount="fast leak"}', values: 0.3}
      - {series: 'shmwarden_limit_exhaustion_seconds{mount="fast leak"}', values: 100}
      - {series: 'shmwarden_limit_leaking{mount="fast leak"}', values: 1}
      - {series: 'shmwarden_limit_peak_usage_ratio{mount="leak"}', values: 0.3}
      - {series: 'shmwarden_limit_exhaustion_seconds{mount="leak"}', values: 1800}
      - {series: 'shmwarden_limit_peak_usage_ratio{mount="slow leak"}', values: 0.3}
      - {series: 'shmwarden_limit_exhaustion_seconds{mount="slow leak"}', values: 9000}
      - {series: 'shmwarden_limit_peak_usage_ratio{mount="slow leak near the limit"}', values: 0.95}
      - {series: 'shmwarden_limit_exhaustion_seconds{mount="slow leak near the limit"}', values: 9000}
      - {series: 'shmwarden_limit_peak_usage_ratio{mount="distant"}', values: 0.006}
      - {series: 'shmwarden_limit_exhaustion_seconds{mount="distant"}', values: 65000}
      - {series: 'shmwarden_limit_culprit_info{mount="distant",culprit_user="ada"}', values: 1}
      - {series: 'shmwarden_limit_peak_usage_ratio{mount="staging"}', values: 0.6}
      - {series: 'shmwarden_limit_exhaustion_seconds{mount="staging"}', values: 100}
      - {series: 'shmwarden_limit_leaking{mount="staging"}', values: 0}
      - {series: 'shmwarden_limit_peak_usage_ratio{mount="overfilling"}', values: 0.93}
      - {series: 'shmwarden_limit_exhaustion_seconds{mount="overfilling"}', values: 20}
      - {series: 'shmwarden_limit_leaking{mount="overfilling"}', values: 0}
    promql_expr_test:
      - expr: floor(limit_at_risk:shmwarden_limit:rank_with_culprit)
        exp_samples:
          - {labels: '{mount="full",culprit_user="ada"}', value: 0}
          - {labels: '{mount="overfilling"}', value: 1}
          - {labels: '{mount="fast leak"}', value: 1}
          - {labels: '{mount="leak"}', value: 2}
          - {labels: '{mount="slow leak near the limit"}', value: 2}
          - {labels: '{mount="store"}', value: 3}
          - {labels: '{mount="slow leak"}', value: 4}
          - {labels: '{mount="staging"}', value: 5}
          - {labels: '{mount="half"}', value: 6}
      - expr: count(limit_at_risk:shmwarden_limit_exhaustion_seconds:with_culprit{mount="distant",culprit_user="ada"})
        exp_samples: [{value: 1}]

  - name: a workload is at risk through its own limit or a shared one
    interval: 30s
    input_series:
      - {series: 'shmwarden_limit_peak_usage_ratio{workload="own"}', values: 0.6}
      - {series: 'shmwarden_limit_peak_usage_ratio{mount="shared"}', values: 0.7}
      - {series: 'shmwarden_limit_culprit_info{mount="shared",culprit_workload="culprit"}', values: 1}
      - {series: 'shmwarden_limit_peak_usage_ratio{workload="distant"}', values: 0.006}
      - {series: 'shmwarden_limit_exhaustion_seconds{workload="distant"}', values: 65000}
    promql_expr_test:
      - expr: sum by (workload) (workload_at_risk:shmwarden_limit_peak_usage_ratio:max)
        exp_samples:
          - {labels: '{workload="own"}', value: 0.6}
          - {labels: '{workload="culprit"}', value: 0.7}
