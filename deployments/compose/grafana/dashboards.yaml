apiVersion: 1
providers:
  - {name: caserver, type: file, options: {path: /etc/grafana/dashboards}}
