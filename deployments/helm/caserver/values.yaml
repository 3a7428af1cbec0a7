image:
  # Build deployments/Dockerfile and push it where this cluster can pull it.
  repository: caserver
  # Default: the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

replicas: 2

# A Secret of yours with the keys database-url and master.key. The chart never makes a master key:
# one that a release owned would be deleted with it, and every CA key would be lost.
# It must exist before the install. The database is verified by TLS unless the URL has another sslmode.
secretName: caserver

init:
  # Run caserver init at helm install, and never at an upgrade. It leaves a database that has a CA as it is.
  # Turn it off if a backup is yet to be restored. With helm template or Argo CD, to which every run is an
  # install, turn it off after the first.
  enabled: true

tls:
  # The names and addresses by which nodes reach the service. The Service's own names are added.
  names: []
  # Your own HTTPS certificate instead: a Secret with tls.crt, tls.key and ca.crt.
  secretName: ""

logLevel: info

service:
  # A LoadBalancer must pass TCP through, since nodes log in with client certificates.
  type: ClusterIP
  port: 8443
  annotations: {}
  # While Postgres is down no replica is ready. With this they still get requests, and serve bundles and
  # revocation lists from memory; so does a replica that is only starting, which refuses the connection.
  publishNotReadyAddresses: false

# An Ingress for tls.names. Its controller must have TLS passthrough switched on.
ingress:
  enabled: false
  className: ""
  annotations:
    haproxy.org/ssl-passthrough: "true"
    nginx.ingress.kubernetes.io/ssl-passthrough: "true"

# A ServiceMonitor and the alerting rules, for the Prometheus Operator.
monitoring:
  enabled: false
  # A Secret of yours with the keys token (of role viewer) and trust.pem.
  secretName: caserver-monitoring
  # The name to expect in the HTTPS certificate. Default: the Service's.
  serverName: ""
  interval: 30s
  # The labels by which your Prometheus selects both objects.
  labels: {}

resources:
  requests: {cpu: 100m, memory: 128Mi}
  limits: {memory: 512Mi}

priorityClassName: ""
nodeSelector: {}
tolerations: []
podAnnotations: {}
# For such things as the CA of the database. The init Job gets them too.
#   extraEnv: [{name: PGSSLROOTCERT, value: /etc/postgres/ca.crt}]
#   extraVolumes: [{name: postgres, configMap: {name: postgres-ca}}]
#   extraVolumeMounts: [{name: postgres, mountPath: /etc/postgres}]
extraEnv: []
extraVolumes: []
extraVolumeMounts: []
