# Paths are relative to this file. docs/monitoring.md says how to make viewer.token and trust.pem.
global:
  scrape_interval: 30s
  evaluation_interval: 30s

rule_files:
  - alerts.yaml

scrape_configs:
  # The alerts and the dashboard select this job name.
  - job_name: caserver
    scheme: https
    authorization:
      credentials_file: viewer.token
    tls_config:
      ca_file: trust.pem
    static_configs:
      # List every replica, not their load balancer: the counters belong to one process each.
      - targets: ["127.0.0.1:8443"]
