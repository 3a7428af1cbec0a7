{{- define "caserver.name" -}}
{{ ternary .Release.Name (printf "%s-caserver" .Release.Name) (contains "caserver" .Release.Name) }}
{{- end }}

{{- define "caserver.host" -}}
{{ include "caserver.name" . }}.{{ .Release.Namespace }}.svc
{{- end }}

{{- define "caserver.selector" -}}
app.kubernetes.io/name: caserver
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* It ends in the labels, so that a template can add to them. */}}
{{- define "caserver.metadata" -}}
name: {{ include "caserver.name" . }}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "caserver.selector" . | nindent 2 }}
  app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}
