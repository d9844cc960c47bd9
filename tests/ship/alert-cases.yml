# For `promtool test rules`. The series are simulated.
rule_files: [../../config/prometheus/alerts.yml]
evaluation_interval: 1m

tests:
  - name: a healthy full GPU, a sleeping one, a good eviction and a clock that is years out page nobody
    interval: 1m
    input_series:
      - {series: 'up{job="vrammon", instance="a"}', values: 1x60}
      - {series: 'vrammon_pressure_ratio{instance="a", gpu="0"}', values: 0.97x60}
      - {series: 'vrammon_pressure_level{instance="a", gpu="0", level="critical"}', values: 1x60}
      - {series: 'vrammon_gpu_contended{instance="a", gpu="0"}', values: 0x60}
      - {series: 'vrammon_evictable_bytes{instance="a", gpu="0"}', values: 0x60}
      - {series: 'vrammon_gpu_state{instance="a", gpu="1", state="asleep"}', values: 1x60}
      - {series: 'vrammon_gpu_state{instance="a", gpu="1", state="unreadable"}', values: 0x60}
      - {series: 'vrammon_evictions_total{instance="a", gpu="0", server="s", outcome="freed"}', values: 0+1x60}
      - {series: 'vrammon_evictions_total{instance="a", gpu="0", server="s", outcome="failed"}', values: 3x60}
      - {series: 'vrammon_server_up{instance="a", server="s"}', values: 1x60}
      - {series: 'vrammon_last_sample_timestamp_seconds{instance="a"}', values: 900000000+60x60}
    promql_expr_test:
      - &nobody_was_paged {expr: 'count_over_time(ALERTS{alertstate="firing"}[1h])', eval_time: 60m, exp_samples: []}

  - name: a GPU that an unlisted program has just filled pages nobody
    interval: 1m
    input_series:
      - {series: 'vrammon_gpu_contended{instance="a", gpu="0"}', values: 0 1x7 0x51}
      - {series: 'vrammon_evictable_bytes{instance="a", gpu="0"}', values: 0x60}
    promql_expr_test: [*nobody_was_paged]

  - name: a busy gate, clients that leave, old failures, a healed spill and a rebound driver page nobody
    interval: 1m
    input_series:
      - {series: 'vrammon_gate_up{instance="a", server="s"}', values: 1x9 0 1x49}
      - {series: 'vrammon_gate_waiting{instance="a", server="s"}', values: 5x60}
      - {series: 'vrammon_loads_total{instance="a", server="s", outcome="whole", gated="true"}', values: 0+2x60}
      - {series: 'vrammon_loads_total{instance="a", server="s", outcome="cpu", gated="true"}', values: 0+1x60}
      - {series: 'vrammon_loads_total{instance="a", server="s", outcome="unknown", gated="false"}', values: 0+1x60}
      - {series: 'vrammon_loads_total{instance="a", server="s", outcome="failed", gated="true"}', values: 2x60}
      - {series: 'vrammon_policy_faults_total{instance="a"}', values: 1x60}
      - {series: 'vrammon_gate_requests_total{instance="a", server="s", outcome="waited"}', values: 0+9x60}
      - {series: 'vrammon_gate_requests_total{instance="a", server="s", outcome="abandoned"}', values: 0+1x60}
      - {series: 'vrammon_gate_requests_total{instance="a", server="s", outcome="expired"}', values: 4x29 0x30}
      - {series: 'vrammon_load_failures_total{instance="a", server="s"}', values: 2x60}
      - {series: 'vrammon_spilled_bytes{instance="a", server="s"}', values: 0 3000000000x9 0x49}
      - {series: 'vrammon_gpu_lost{instance="a", gpu="0"}', values: 0x9 1 0x49}
      - {series: 'vrammon_config_last_reload_successful{instance="a"}', values: 1 0x2 1x56}
    promql_expr_test: [*nobody_was_paged]

  - name: the longest interval is no stall
    interval: 1m
    input_series:
      - {series: 'vrammon_last_sample_timestamp_seconds{instance="a"}', values: 0x4 300x4 600x4 900x4 _x40}
    promql_expr_test:
      - {expr: 'count_over_time(ALERTS{alertstate="firing"}[19m])', eval_time: 19m, exp_samples: []}

  - name: each fault fires its own alert
    interval: 1m
    input_series:
      - {series: 'vrammon_gpu_contended{instance="a", gpu="0"}', values: 1x20}
      - {series: 'vrammon_evictable_bytes{instance="a", gpu="0"}', values: 0x20}
      - {series: 'vrammon_gpu_contended{instance="a", gpu="1"}', values: 1x20}
      - {series: 'vrammon_evictable_bytes{instance="a", gpu="1"}', values: 4000000000x20}
      - {series: 'vrammon_evictions_total{instance="a", gpu="0", server="s", outcome="no_effect"}', values: 0x9 1x10}
      - {series: 'vrammon_evictions_total{instance="a", gpu="0", server="t", outcome="failed"}', values: 0x9 1x10}
      - {series: 'vrammon_gpu_state{instance="a", gpu="2", state="unreadable"}', values: 1x20}
      - {series: 'vrammon_gpu_lost{instance="a", gpu="2"}', values: 0x20}
      - {series: 'vrammon_gpu_state{instance="a", gpu="3", state="unreadable"}', values: 1x20}
      - {series: 'vrammon_gpu_lost{instance="a", gpu="3"}', values: 1x20}
      - {series: 'vrammon_spilled_bytes{instance="a", server="s"}', values: 3221225472x20}
      - {series: 'vrammon_load_failures_total{instance="a", server="u"}', values: 0x9 1x10}
      - {series: 'vrammon_loads_total{instance="a", server="x", outcome="spilled", gated="false"}', values: 0x9 1x10}
      - {series: 'vrammon_loads_total{instance="a", server="x", outcome="spilled", gated="true"}', values: 0x9 1x10}
      - {series: 'vrammon_loads_total{instance="a", server="y", outcome="failed", gated="true"}', values: 0x9 1x10}
      - {series: 'vrammon_policy_faults_total{instance="a"}', values: 0x9 1x10}
      - {series: 'vrammon_gate_up{instance="a", server="v"}', values: 0x20}
      - {series: 'vrammon_gate_requests_total{instance="a", server="w", outcome="expired"}', values: 0x9 1x10}
      - {series: 'vrammon_config_last_reload_successful{instance="a"}', values: 0x20}
      - {series: 'vrammon_server_up{instance="a", server="t"}', values: 0x20}
      - {series: 'vrammon_last_sample_timestamp_seconds{instance="b"}', values: 5x20}
      - {series: 'up{job="vrammon", instance="c"}', values: 0x20}
      - {series: 'up{job="node", instance="d"}', values: 0x20}
    promql_expr_test:
      - expr: count by (alertname, instance, gpu, server) (ALERTS{alertstate="firing"})
        eval_time: 15m
        exp_samples:
          - {labels: '{alertname="VrammonNothingToEvict", instance="a", gpu="0"}', value: 1}
          - {labels: '{alertname="VrammonEvictionsNotWorking", instance="a", gpu="0", server="s"}', value: 1}
          - {labels: '{alertname="VrammonEvictionsNotWorking", instance="a", gpu="0", server="t"}', value: 1}
          - {labels: '{alertname="VrammonGpuUnreadable", instance="a", gpu="2"}', value: 1}
          - {labels: '{alertname="VrammonGpuLost", instance="a", gpu="3"}', value: 1}
          - {labels: '{alertname="VrammonModelSpilled", instance="a", server="s"}', value: 1}
          - {labels: '{alertname="VrammonLoadsFailing", instance="a", server="u"}', value: 1}
          - {labels: '{alertname="VrammonLoadsFallingShort", instance="a", server="x"}', value: 1}
          - {labels: '{alertname="VrammonLoadsFallingShort", instance="a", server="y"}', value: 1}
          - {labels: '{alertname="VrammonPolicyFault", instance="a"}', value: 1}
          - {labels: '{alertname="VrammonGateDown", instance="a", server="v"}', value: 1}
          - {labels: '{alertname="VrammonGateRefusing", instance="a", server="w"}', value: 1}
          - {labels: '{alertname="VrammonConfigRefused", instance="a"}', value: 1}
          - {labels: '{alertname="VrammonServerDown", instance="a", server="t"}', value: 1}
          - {labels: '{alertname="VrammonStalled", instance="b"}', value: 1}
          - {labels: '{alertname="VrammonDown", instance="c"}', value: 1}
    alert_rule_test:
      - alertname: VrammonNothingToEvict
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, gpu: "0"}
            exp_annotations:
              summary: GPU 0 on a is short of memory, and no model may be evicted
              description: "`vrammon status` says who holds the memory, and why each model stays."
      - alertname: VrammonModelSpilled
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, server: s}
            exp_annotations:
              summary: s on a has 3GiB of models on the CPU
              description: "They answer slowly. `vrammon status` says who holds the GPU."
