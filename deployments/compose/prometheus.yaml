global:
  scrape_interval: 30s
  evaluation_interval: 30s
rule_files: [alerts.yaml]
scrape_configs:
  - job_name: caserver
    scheme: https
    authorization: {credentials_file: /run/secrets/viewer.token}
    tls_config: {ca_file: /run/secrets/trust.pem}
    static_configs:
      - targets: ["caserver:8443"]
