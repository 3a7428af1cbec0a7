{{- if .Values.ingress.enabled }}
{{- $hosts := list }}
{{- range .Values.tls.names }}
{{- if not (regexMatch "^[0-9.]+$|:" .) }}
{{- $hosts = append $hosts (lower .) }}
{{- end }}
{{- end }}
{{- if not $hosts }}
{{- fail "an Ingress routes by DNS name; add one to tls.names" }}
{{- end }}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  {{- include "caserver.metadata" . | nindent 2 }}
  annotations: {{ toJson .Values.ingress.annotations }}
spec:
  {{- with .Values.ingress.className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  rules:
    {{- range $hosts }}
    - host: {{ quote . }}
      http:
        paths:
          - path: /
            pathType: Prefix
            backend:
              service: {name: {{ include "caserver.name" $ }}, port: {name: https}}
    {{- end }}
{{- end }}
