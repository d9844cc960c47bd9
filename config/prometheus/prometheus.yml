# A whole configuration for Prometheus; or copy these two entries into your own.
rule_files:
  - alerts.yml

scrape_configs:
  - job_name: vrammon
    scrape_interval: 15s
    static_configs:
      # For other machines, set `listen: 0.0.0.0:10486` on each, and list them here.
      - targets: ["127.0.0.1:10486"]
