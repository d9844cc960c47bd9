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
          summary: "GPU {{ $labels.gpu }} on {{ $labels.instance }} is short of memory, and no model may go"
          description: "`vrammon status` says who holds it, and why each model stays."

      - alert: VrammonEvictionsNotWorking
        expr: increase(vrammon_evictions_total{outcome=~"failed|no_effect"}[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "An eviction from {{ $labels.server }} on {{ $labels.instance }} ended as {{ $labels.outcome }}"
          description: "`vrammon history` has its receipt."

      - alert: VrammonGpuUnreadable
        expr: vrammon_gpu_state{state="unreadable"} == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "GPU {{ $labels.gpu }} on {{ $labels.instance }} cannot be read"
          description: "`vrammon doctor` gives the cause."

      - alert: VrammonServerDown
        expr: vrammon_server_up == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Server {{ $labels.server }} on {{ $labels.instance }} is down, so its models cannot be evicted"
          description: "`vrammon status` gives the cause."

      - alert: VrammonStalled
        # Compared with its own past, so that clocks which disagree raise nothing. `interval` is at most 5 minutes.
        expr: vrammon_last_sample_timestamp_seconds == vrammon_last_sample_timestamp_seconds offset 1m
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "vrammon on {{ $labels.instance }} answers, but has stopped reading its GPUs"
          description: "See `journalctl -u vrammon`."

      - alert: VrammonDown
        expr: up{job="vrammon"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "vrammon on {{ $labels.instance }} does not answer"
          description: "See `systemctl status vrammon`."
