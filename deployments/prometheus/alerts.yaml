# Every replica reports the same inventory, so each rule about it aggregates the instance away.
# Thresholds are a share of the certificate's own lifetime, capped so that long ones do not alert for months.
groups:
  - name: caserver-certificates
    rules:
      # A healthy kubelet rotates its own certificates with as little as a tenth of their lifetime left.
      - alert: CaserverCertificateDue
        expr: |
          min by (cluster, profile, holder) (
            caserver_certificate_expiry_timestamp_seconds - time()
              < clamp_max((caserver_certificate_expiry_timestamp_seconds - caserver_certificate_start_timestamp_seconds) / 4, 30 * 86400)
              >= clamp_max((caserver_certificate_expiry_timestamp_seconds - caserver_certificate_start_timestamp_seconds) / 10, 7 * 86400)
            unless caserver_certificate_expiry_timestamp_seconds{profile=~"kubelet|kubelet-serving"} - time()
              >= (caserver_certificate_expiry_timestamp_seconds - caserver_certificate_start_timestamp_seconds) / 10
          )
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.profile }} certificate of {{ $labels.holder }} in {{ $labels.cluster }} expires in {{ $value | humanizeDuration }}."
          runbook: &renew >-
            An agent would have renewed it by now. Run "caserver expiry" to see whether a newer certificate was issued
            and not installed. On a node, read the agent's log and run "caserver check" on its folder; otherwise sign a new
            CSR for the same holder. If the holder is gone, delete the node or revoke the certificate.

      - alert: CaserverCertificateExpiring
        expr: |
          min by (cluster, profile, holder) (
            caserver_certificate_expiry_timestamp_seconds - time()
              < clamp_max((caserver_certificate_expiry_timestamp_seconds - caserver_certificate_start_timestamp_seconds) / 10, 7 * 86400)
              > 0
          )
        labels: {severity: critical}
        annotations:
          summary: "The {{ $labels.profile }} certificate of {{ $labels.holder }} in {{ $labels.cluster }} expires in {{ $value | humanizeDuration }}."
          runbook: *renew

      - alert: CaserverCertificateExpired
        expr: max by (cluster, profile, holder) (time() - caserver_certificate_expiry_timestamp_seconds >= 0)
        labels: {severity: critical}
        annotations:
          summary: "The {{ $labels.profile }} certificate of {{ $labels.holder }} in {{ $labels.cluster }} expired {{ $value | humanizeDuration }} ago."
          runbook: >-
            Its peers refuse new connections. Sign a new CSR for the same holder. A node whose own "node" certificate has
            expired needs a new enrolment token, and one run of its agent with that token. If the holder is gone, delete
            the node or revoke the certificate.

      - alert: CaserverDueCertificatesHidden
        expr: |
          max(
            sum by (job, instance) (caserver_certificates{status=~"due|expired"})
              - count by (job, instance) (caserver_certificate_expiry_timestamp_seconds)
              > 0
          )
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} due or expired certificates have no alert of their own."
          runbook: >-
            More certificates are due than the service exports series for, so renewal has stopped on a large scale.
            "caserver expiry" lists them all. Look for one cause: agents that cannot reach the service, renewal set to
            manual, or a CA near its end.

  - name: caserver-authorities
    rules:
      - alert: CaserverCADue
        expr: |
          min by (cluster, ca, generation) (
            caserver_ca_expiry_timestamp_seconds - time()
              < clamp_max((caserver_ca_expiry_timestamp_seconds - caserver_ca_start_timestamp_seconds) / 4, 365 * 86400)
              >= clamp_max((caserver_ca_expiry_timestamp_seconds - caserver_ca_start_timestamp_seconds) / 10, 30 * 86400)
          )
        labels: {severity: warning}
        annotations:
          summary: "Generation {{ $labels.generation }} of the {{ $labels.ca }} CA of {{ $labels.cluster }} expires in {{ $value | humanizeDuration }}."
          runbook: &rotate >-
            No certificate outlives its CA, so all of this CA's certificates end with it, and then it signs no more.
            Rotate it while it can still cross-sign its successor. The alert clears when this generation is retired.

      - alert: CaserverCAExpiring
        expr: |
          min by (cluster, ca, generation) (
            caserver_ca_expiry_timestamp_seconds - time()
              < clamp_max((caserver_ca_expiry_timestamp_seconds - caserver_ca_start_timestamp_seconds) / 10, 30 * 86400)
          )
        labels: {severity: critical}
        annotations:
          summary: "Generation {{ $labels.generation }} of the {{ $labels.ca }} CA of {{ $labels.cluster }} has {{ $value | humanizeDuration }} left."
          runbook: *rotate

      - alert: CaserverCRLStale
        expr: max by (cluster, ca) (time() - caserver_crl_update_timestamp_seconds > 2 * 86400)
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The revocation list of the {{ $labels.ca }} CA of {{ $labels.cluster }} is {{ $value | humanizeDuration }} old."
          runbook: >-
            CRLs are rebuilt daily and last seven days, after which clients that check their dates refuse every
            certificate. Fetch the CA's crl.pem, which rebuilds it or gives the reason, and read the service's log.

      # The old service-account key stays by design, for as long as its tokens may live.
      - alert: CaserverRotationStalled
        expr: |
          max by (cluster, ca, phase) (time() - caserver_rotation_phase_timestamp_seconds > 86400)
            unless on (cluster, ca, phase) caserver_rotation_phase_timestamp_seconds{ca="service-account", phase="active"}
        labels: {severity: warning}
        annotations:
          summary: "The rotation of the {{ $labels.ca }} CA of {{ $labels.cluster }} has been {{ $labels.phase }} for {{ $value | humanizeDuration }}."
          runbook: >-
            Nothing breaks while it waits. The rotation's status names the nodes that block the step, or says that it
            waits for you. Bring those nodes' agents back, delete nodes that no longer exist, or take the manual step.

  - name: caserver-nodes
    rules:
      - alert: CaserverRequestsWaiting
        expr: |
          max by (cluster) (
            caserver_requests_pending > 0 and time() - caserver_requests_oldest_timestamp_seconds > 15 * 60
          )
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} signing requests in {{ $labels.cluster }} wait for approval, the oldest for over 15 minutes."
          runbook: >-
            A node cannot join or renew until someone decides. List the cluster's requests; each shows who asked, why it
            waits and what would be issued. Approve those that you expect and deny the others.

      - alert: CaserverAgentsSilent
        expr: max by (cluster) (caserver_agents{status="silent"} > 0)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} agents in {{ $labels.cluster }} have stopped reporting."
          runbook: >-
            Their certificates are not being renewed, and they will block a rotation. The node list shows when each last
            reported. Start the agent or restore its path to the service; delete a node that is gone for good.

      - alert: CaserverAgentsFailing
        expr: max by (cluster) (caserver_agents{status="failing"} > 0)
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} agents in {{ $labels.cluster }} report problems."
          runbook: >-
            The node's last report lists what its agent could not do, such as write a file or restart a program.
            Remove the cause on the node; the agent tries again by itself.

  - name: caserver-service
    rules:
      - alert: CaserverDown
        expr: absent(up{job="caserver"} == 1)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No caserver can be scraped, so no expiry alert can fire.
          runbook: >-
            Running clusters are unaffected until their certificates expire. Prometheus's Targets page gives the cause:
            a refused connection means that the service is down, 401 that the viewer token has ended, and a
            certificate error that trust.pem is from before a rotation of the service's own CA.

      - alert: CaserverDatabaseDown
        expr: max(caserver_database_up) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No caserver can read its database, so nothing is signed and no expiry alert can fire.
          runbook: >-
            The service's log has the database's error, and a private Postgres writes postgres.log in the data
            directory. Check that Postgres runs and that its disk has room. The service reconnects by itself.

      - alert: CaserverReplicaDown
        expr: |
          max by (instance) (up{job="caserver"} == 0 or caserver_database_up == 0)
            and on () max(caserver_database_up) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Replica {{ $labels.instance }} is down or cannot read the database; another one serves."
          runbook: >-
            Ask that replica for /readyz and read its log. Replicas keep no state, so it is safe to restart or replace it.

      - alert: CaserverHTTPSCertificateDue
        expr: |
          min(
            caserver_https_expiry_timestamp_seconds - time()
              < clamp_max((caserver_https_expiry_timestamp_seconds - caserver_https_start_timestamp_seconds) / 4, 14 * 86400)
          )
        labels: {severity: critical}
        annotations:
          summary: "The service's HTTPS certificate expires in {{ $value | humanizeDuration }}."
          runbook: >-
            After that no agent can renew. Replace the files of --tls-cert-file and --tls-key-file on each replica; they
            are read again without a restart. Without those flags the service renews its own, and its log says why it cannot.

      - alert: CaserverRequestsFailing
        expr: |
          sum(rate(caserver_http_request_duration_seconds_count{status=~"5..", route=~"/v1/.*"}[5m]))
            / sum(rate(caserver_http_request_duration_seconds_count{route=~"/v1/.*"}[5m]))
            > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of API requests end in a server error."
          runbook: >-
            The service's log gives the cause of each. Status 503 with a long commit queue means that requests arrive
            faster than Postgres stores them; agents try again by themselves.

      - alert: CaserverCommitsSlow
        expr: histogram_quantile(0.9, sum by (le) (rate(caserver_commit_duration_seconds_bucket[5m]))) > 0.5
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "One commit in ten takes over {{ $value | humanizeDuration }}."
          runbook: >-
            Every certificate waits for its commit. Look at the latency of Postgres's disk, at a synchronous standby
            that lags, and at long transactions in pg_stat_activity.

      - alert: CaserverKubeSignerNotReady
        expr: max without (instance, pod) (caserver_kube_signer_ready) == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: No copy of kube-signer is ready, so kubelets get no certificates through Kubernetes.
          runbook: >-
            Its /readyz and its log say whether it cannot reach the API server or the service. If its token has
            ended, create a new kube-signer token. Requests that wait are handled once it is back.
