{{- if .Values.monitoring.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "caserver.metadata" . | nindent 2 }}
    {{- with .Values.monitoring.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  # The rules look for job="caserver", whatever the release is called.
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels:
      {{- include "caserver.selector" . | nindent 6 }}
  endpoints:
    - port: https
      scheme: https
      interval: {{ .Values.monitoring.interval | quote }}
      authorization:
        credentials: {name: {{ .Values.monitoring.secretName | quote }}, key: token}
      tlsConfig:
        serverName: {{ default (include "caserver.host" .) .Values.monitoring.serverName | quote }}
        ca:
          secret: {name: {{ .Values.monitoring.secretName | quote }}, key: trust.pem}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "caserver.metadata" . | nindent 2 }}
    {{- with .Values.monitoring.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  {{- .Files.Get "files/alerts.yaml" | required "files/alerts.yaml is a link into deployments/prometheus; keep both folders, or use helm package" | nindent 2 }}
{{- end }}
