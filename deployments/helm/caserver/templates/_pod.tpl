{{/* What the replicas and the init Job share, so that both reach the same database in the same way. */}}

{{- define "caserver.pod" -}}
automountServiceAccountToken: false
# A Service named caserver would otherwise set CASERVER_* variables.
enableServiceLinks: false
imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
priorityClassName: {{ .Values.priorityClassName | quote }}
nodeSelector: {{ toJson .Values.nodeSelector }}
tolerations: {{ toJson .Values.tolerations }}
securityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  seccompProfile: {type: RuntimeDefault}
{{- end }}

{{- define "caserver.container" -}}
image: {{ printf "%s:%s" .Values.image.repository (default .Chart.AppVersion .Values.image.tag) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
resources: {{ toJson .Values.resources }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{- define "caserver.storageEnv" -}}
- {name: CASERVER_NO_PRIVATE_DATABASE, value: "true"}
- {name: CASERVER_DATA_DIR, value: /var/lib/caserver}
- {name: CASERVER_MASTER_KEY_FILE, value: /etc/caserver/secret/master.key}
- name: CASERVER_DATABASE_URL
  valueFrom:
    secretKeyRef: {name: {{ .Values.secretName | quote }}, key: database-url}
{{- end }}

{{- define "caserver.mounts" -}}
- {name: state, mountPath: /var/lib/caserver}
- {name: secret, mountPath: /etc/caserver/secret, readOnly: true}
{{- with .Values.extraVolumeMounts }}
{{ toYaml . }}
{{- end }}
{{- end }}

{{- define "caserver.volumes" -}}
# In memory, since init and recover-admin write an admin token here.
- name: state
  emptyDir: {medium: Memory, sizeLimit: 4Mi}
- name: secret
  secret:
    secretName: {{ .Values.secretName | quote }}
    defaultMode: 0440
    items: [{key: master.key, path: master.key}]
{{- with .Values.extraVolumes }}
{{ toYaml . }}
{{- end }}
{{- end }}
