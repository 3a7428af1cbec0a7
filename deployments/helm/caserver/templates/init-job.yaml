{{- if and .Values.init.enabled .Release.IsInstall }}
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "caserver.metadata" . | nindent 2 }}
  annotations:
    # Never at an upgrade or rollback: a database that is empty then has lost its CA, and needs a restore.
    helm.sh/hook: pre-install
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  backoffLimit: 3
  # A Job that outlived a failed install could make a CA long after anyone expects one.
  activeDeadlineSeconds: 300
  template:
    metadata:
      # Not the replicas' labels, by which the Service and the disruption budget select.
      labels:
        app.kubernetes.io/name: caserver-init
        app.kubernetes.io/instance: {{ .Release.Name | quote }}
      annotations: {{ toJson .Values.podAnnotations }}
    spec:
      {{- include "caserver.pod" . | nindent 6 }}
      restartPolicy: Never
      containers:
        - name: init
          {{- include "caserver.container" . | nindent 10 }}
          # The output is a log, so the token is not printed, and ends with the pod.
          args: [init, --quiet]
          env:
            {{- include "caserver.storageEnv" . | nindent 12 }}
            {{- with .Values.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          volumeMounts:
            {{- include "caserver.mounts" . | nindent 12 }}
      volumes:
        {{- include "caserver.volumes" . | nindent 8 }}
{{- end }}
