apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "caserver.metadata" . | nindent 2 }}
spec:
  replicas: {{ .Values.replicas }}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels:
      {{- include "caserver.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "caserver.selector" . | nindent 8 }}
      annotations: {{ toJson .Values.podAnnotations }}
    spec:
      {{- include "caserver.pod" . | nindent 6 }}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "caserver.selector" . | nindent 14 }}
      containers:
        - name: caserver
          {{- include "caserver.container" . | nindent 10 }}
          args: [serve]
          # Variables rather than flags, so that commands run with kubectl exec find the database too.
          env:
            {{- include "caserver.storageEnv" . | nindent 12 }}
            - {name: CASERVER_LISTEN, value: ":8443"}
            - {name: CASERVER_LOG_LEVEL, value: {{ .Values.logLevel }}}
            {{- if .Values.tls.secretName }}
            - {name: CASERVER_TLS_CERT_FILE, value: /etc/caserver/tls/tls.crt}
            - {name: CASERVER_TLS_KEY_FILE, value: /etc/caserver/tls/tls.key}
            - {name: CASERVER_TLS_TRUST_FILE, value: /etc/caserver/tls/ca.crt}
            {{- end }}
            - name: CASERVER_TLS_NAME
              value: {{ append .Values.tls.names (include "caserver.host" .) | join "," | quote }}
            {{- with .Values.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - {name: https, containerPort: 8443}
          # A start may wait for another replica's migration.
          startupProbe:
            httpGet: {path: /healthz, port: https, scheme: HTTPS}
            periodSeconds: 2
            failureThreshold: 150
          livenessProbe:
            httpGet: {path: /healthz, port: https, scheme: HTTPS}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: https, scheme: HTTPS}
            periodSeconds: 5
            timeoutSeconds: 5
          lifecycle:
            # Connections keep coming until every proxy has learnt that the pod is going.
            preStop:
              sleep: {seconds: 5}
          volumeMounts:
            {{- include "caserver.mounts" . | nindent 12 }}
            {{- if .Values.tls.secretName }}
            - {name: tls, mountPath: /etc/caserver/tls, readOnly: true}
            {{- end }}
      volumes:
        {{- include "caserver.volumes" . | nindent 8 }}
        {{- with .Values.tls.secretName }}
        - name: tls
          secret: {secretName: {{ quote . }}, defaultMode: 0440}
        {{- end }}
