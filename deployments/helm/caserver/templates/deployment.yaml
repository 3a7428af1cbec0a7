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
      automountServiceAccountToken: false
      # A Service named caserver would otherwise set CASERVER_* variables.
      enableServiceLinks: false
      imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
      priorityClassName: {{ .Values.priorityClassName | quote }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "caserver.selector" . | nindent 14 }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: caserver
          image: {{ printf "%s:%s" .Values.image.repository (default .Chart.AppVersion .Values.image.tag) | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args: [serve]
          # Variables rather than flags, so that commands run with kubectl exec find the database too.
          env:
            - {name: CASERVER_NO_PRIVATE_DATABASE, value: "true"}
            - {name: CASERVER_LISTEN, value: ":8443"}
            - {name: CASERVER_DATA_DIR, value: /var/lib/caserver}
            - {name: CASERVER_LOG_LEVEL, value: {{ .Values.logLevel }}}
            - {name: CASERVER_MASTER_KEY_FILE, value: /etc/caserver/secret/master.key}
            - name: CASERVER_DATABASE_URL
              valueFrom:
                secretKeyRef: {name: {{ .Values.secretName | quote }}, key: database-url}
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
          resources: {{ toJson .Values.resources }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: state, mountPath: /var/lib/caserver}
            - {name: secret, mountPath: /etc/caserver/secret, readOnly: true}
            {{- if .Values.tls.secretName }}
            - {name: tls, mountPath: /etc/caserver/tls, readOnly: true}
            {{- end }}
            {{- with .Values.extraVolumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        # In memory, since the first start writes an admin token here.
        - name: state
          emptyDir: {medium: Memory, sizeLimit: 4Mi}
        - name: secret
          secret:
            secretName: {{ .Values.secretName | quote }}
            defaultMode: 0440
            items: [{key: master.key, path: master.key}]
        {{- with .Values.tls.secretName }}
        - name: tls
          secret: {secretName: {{ quote . }}, defaultMode: 0440}
        {{- end }}
        {{- with .Values.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
