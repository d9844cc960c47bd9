# `make config/kubernetes/monitoring/rules.yaml` copies the rules from config/prometheus/alerts.yml. Edit them there.
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: vrammon
  namespace: vrammon
spec:
  # No rule looks at pressure alone: a full GPU is healthy until something else wants its memory.
  groups:
    - name: vrammon
      rules:
        - alert: VrammonNothingToEvict
          expr: vrammon_gpu_contended == 1 and vrammon_evictable_bytes == 0
          # A GPU that an unlisted program has filled counts as contended until it has been steady for five minutes.
          for: 10m
          labels: {severity: critical}
          annotations:
            summary: "GPU {{ $labels.gpu }} on {{ $labels.instance }} is short of memory, and no model may be evicted"
            description: "`vrammon status` says who holds the memory, and why each model stays."

        - alert: VrammonEvictionsNotWorking
          expr: increase(vrammon_evictions_total{outcome=~"failed|no_effect"}[15m]) > 0
          labels: {severity: warning}
          annotations:
            summary: "An eviction from {{ $labels.server }} on {{ $labels.instance }} ended as {{ $labels.outcome }}"
            description: "`vrammon history` has its receipt."

        - alert: VrammonGpuUnreadable
          expr: vrammon_gpu_state{state="unreadable"} == 1 unless ignoring (state) vrammon_gpu_lost == 1
          for: 2m
          labels: {severity: critical}
          annotations:
            summary: "GPU {{ $labels.gpu }} on {{ $labels.instance }} cannot be read"
            description: "`vrammon doctor` gives the cause."

        - alert: VrammonGpuLost
          expr: vrammon_gpu_lost == 1
          # A driver that is being rebound is back sooner.
          for: 1m
          labels: {severity: critical}
          annotations:
            summary: "GPU {{ $labels.gpu }} on {{ $labels.instance }} has disappeared"
            description: "See `vrammon doctor` and `dmesg`. If it was taken out on purpose, reload vrammon."

        - alert: VrammonModelSpilled
          expr: vrammon_spilled_bytes > 0
          # By then, one that could have been healed has been.
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: "{{ $labels.server }} on {{ $labels.instance }} has {{ $value | humanize1024 }}B of models on the CPU"
            description: "They answer slowly. `vrammon status` says who holds the GPU."

        - alert: VrammonLoadsFailing
          expr: increase(vrammon_load_failures_total[15m]) > 0
          labels: {severity: warning}
          annotations:
            summary: "A load or a job failed in {{ $labels.server }} on {{ $labels.instance }}"
            description: "`vrammon history --all` names it."

        - alert: VrammonLoadsFallingShort
          expr: sum without (gated) (increase(vrammon_loads_total{outcome=~"spilled|failed"}[15m])) > 0
          labels: {severity: warning}
          annotations:
            summary: "A load in {{ $labels.server }} on {{ $labels.instance }} ended as {{ $labels.outcome }}"
            description: "`vrammon history --all` names it, and says whether it came through a gate."

        - alert: VrammonGateDown
          expr: vrammon_gate_up == 0
          for: 2m
          labels: {severity: critical}
          annotations:
            summary: "The gate of {{ $labels.server }} on {{ $labels.instance }} is not listening"
            description: "Its clients cannot reach the server. `vrammon status` gives the cause."

        - alert: VrammonGateRefusing
          expr: increase(vrammon_gate_requests_total{outcome="expired"}[15m]) > 0
          labels: {severity: warning}
          annotations:
            summary: "Requests for {{ $labels.server }} on {{ $labels.instance }} timed out while waiting for a GPU"
            description: "`vrammon history --all` says who held the GPU."

        - alert: VrammonServerDown
          expr: vrammon_server_up == 0
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: "Server {{ $labels.server }} on {{ $labels.instance }} is down, so its models cannot be evicted"
            description: "`vrammon status` gives the cause."

        - alert: VrammonConfigRefused
          expr: vrammon_config_last_reload_successful == 0
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: "vrammon on {{ $labels.instance }} refused its new configuration, and runs with the old one"
            description: "The daemon will not restart with that file. `vrammon check-config` names the fault."

        - alert: VrammonPolicyFault
          expr: increase(vrammon_policy_faults_total[15m]) > 0
          labels: {severity: warning}
          annotations:
            summary: "vrammon on {{ $labels.instance }} had an internal error, and continued from its saved state"
            description: "This is a bug in vrammon. Its log has the traceback."

        - alert: VrammonStalled
          # Compared with its own past, so that clocks which disagree raise nothing. `interval` is at most 5 minutes.
          expr: vrammon_last_sample_timestamp_seconds == vrammon_last_sample_timestamp_seconds offset 1m
          for: 5m
          labels: {severity: critical}
          annotations:
            summary: "vrammon on {{ $labels.instance }} answers, but has stopped reading its GPUs"
            description: "See its log: `journalctl -u vrammon`, or its pod's."

        - alert: VrammonDown
          expr: up{job="vrammon"} == 0
          for: 2m
          labels: {severity: critical}
          annotations:
            summary: "vrammon on {{ $labels.instance }} does not answer"
            description: "Its gates are down too. See `systemctl status vrammon`, or its pod."
