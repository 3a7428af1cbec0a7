apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "caserver.metadata" . | nindent 2 }}
spec:
  maxUnavailable: 1
  # An outage of Postgres must not hold up the draining of nodes.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "caserver.selector" . | nindent 6 }}
