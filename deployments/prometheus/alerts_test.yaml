# Run with: promtool test rules alerts_test.yaml
# Time starts at 0. Instances a and b are two replicas, and every test expects one alert for both.
rule_files: [alerts.yaml]
evaluation_interval: 1m

tests:
  - name: a 24-hour certificate warns with 6 hours left, pages with 2.4, and keeps paging once expired
    interval: 5m
    input_series:
      - {series: 'caserver_certificate_start_timestamp_seconds{instance="a", holder="day"}', values: 0x400}
      - {series: 'caserver_certificate_start_timestamp_seconds{instance="b", holder="day"}', values: 0x400}
      - {series: 'caserver_certificate_expiry_timestamp_seconds{instance="a", holder="day"}', values: 86400x400}
      - {series: 'caserver_certificate_expiry_timestamp_seconds{instance="b", holder="day"}', values: 86400x400}
    promql_expr_test:
      - {eval_time: 17h55m, expr: &certificates 'count by (alertname, holder) (ALERTS{alertname=~"CaserverCertificate.*", alertstate="firing"})'}
      - {eval_time: 18h5m, expr: *certificates, exp_samples: [{labels: '{alertname="CaserverCertificateDue", holder="day"}', value: 1}]}
      - {eval_time: 21h40m, expr: *certificates, exp_samples: [{labels: '{alertname="CaserverCertificateExpiring", holder="day"}', value: 1}]}
      - {eval_time: 24h, expr: *certificates, exp_samples: [{labels: '{alertname="CaserverCertificateExpired", holder="day"}', value: 1}]}
      - {eval_time: 30h, expr: *certificates, exp_samples: [{labels: '{alertname="CaserverCertificateExpired", holder="day"}', value: 1}]}

  - name: a one-year certificate warns with 30 days left and pages with 7
    interval: 1m
    input_series:
      - {series: 'caserver_certificate_start_timestamp_seconds{holder="31-days-left"}', values: "-28857600"}
      - {series: 'caserver_certificate_expiry_timestamp_seconds{holder="31-days-left"}', values: "2678400"}
      - {series: 'caserver_certificate_start_timestamp_seconds{holder="29-days-left"}', values: "-29030400"}
      - {series: 'caserver_certificate_expiry_timestamp_seconds{holder="29-days-left"}', values: "2505600"}
      - {series: 'caserver_certificate_start_timestamp_seconds{holder="8-days-left"}', values: "-30844800"}
      - {series: 'caserver_certificate_expiry_timestamp_seconds{holder="8-days-left"}', values: "691200"}
      - {series: 'caserver_certificate_start_timestamp_seconds{holder="6-days-left"}', values: "-31017600"}
      - {series: 'caserver_certificate_expiry_timestamp_seconds{holder="6-days-left"}', values: "518400"}
    promql_expr_test:
      - eval_time: 1m
        expr: *certificates
        exp_samples:
          - {labels: '{alertname="CaserverCertificateDue", holder="29-days-left"}', value: 1}
          - {labels: '{alertname="CaserverCertificateDue", holder="8-days-left"}', value: 1}
          - {labels: '{alertname="CaserverCertificateExpiring", holder="6-days-left"}', value: 1}

  - name: a kubelet's 90-day certificate is quiet for as long as the kubelet may still rotate it
    interval: 1m
    input_series:
      - {series: 'caserver_certificate_start_timestamp_seconds{profile="kubelet", holder="10-days-left"}', values: "-6912000"}
      - {series: 'caserver_certificate_expiry_timestamp_seconds{profile="kubelet", holder="10-days-left"}', values: "864000"}
      - {series: 'caserver_certificate_start_timestamp_seconds{profile="kubelet", holder="8-days-left"}', values: "-7084800"}
      - {series: 'caserver_certificate_expiry_timestamp_seconds{profile="kubelet", holder="8-days-left"}', values: "691200"}
    promql_expr_test:
      - {eval_time: 1m, expr: *certificates, exp_samples: [{labels: '{alertname="CaserverCertificateDue", holder="8-days-left"}', value: 1}]}

  - name: renewing clears the alert, and so does a series that ends
    interval: 1m
    input_series:
      - {series: 'caserver_certificate_start_timestamp_seconds{holder="renewed"}', values: -72000x4 300x5}
      - {series: 'caserver_certificate_expiry_timestamp_seconds{holder="renewed"}', values: 14400x4 86700x5}
      - {series: 'caserver_certificate_start_timestamp_seconds{holder="revoked"}', values: -72000x4 stale}
      - {series: 'caserver_certificate_expiry_timestamp_seconds{holder="revoked"}', values: 14400x4 stale}
    promql_expr_test:
      - eval_time: 4m
        expr: *certificates
        exp_samples:
          - {labels: '{alertname="CaserverCertificateDue", holder="renewed"}', value: 1}
          - {labels: '{alertname="CaserverCertificateDue", holder="revoked"}', value: 1}
      - {eval_time: 5m, expr: *certificates}

  - name: the cap on series alerts only when it hides a certificate that is due
    interval: 1m
    input_series:
      - {series: 'caserver_certificate_expiry_timestamp_seconds{instance="a", holder="shown"}', values: 86400x5}
      - {series: 'caserver_certificate_expiry_timestamp_seconds{instance="b", holder="shown"}', values: 86400x5}
      - {series: 'caserver_certificates{instance="a", status="ok"}', values: 9000x5}
      - {series: 'caserver_certificates{instance="a", status="due"}', values: 1 1 2}
      - {series: 'caserver_certificates{instance="b", status="due"}', values: 1 1 2}
    promql_expr_test:
      - {eval_time: 1m, expr: &others 'count by (alertname) (ALERTS{alertname!="CaserverDown", alertstate="firing"})'}
      - {eval_time: 2m, expr: *others, exp_samples: [{labels: '{alertname="CaserverDueCertificatesHidden"}', value: 1}]}

  - name: a ten-year CA warns with a year left and pages with 30 days, and a new one-year CA is quiet
    interval: 1m
    input_series:
      - {series: 'caserver_ca_start_timestamp_seconds{ca="400-days-left"}', values: "-280800000"}
      - {series: 'caserver_ca_expiry_timestamp_seconds{ca="400-days-left"}', values: "34560000"}
      - {series: 'caserver_ca_start_timestamp_seconds{instance="a", ca="300-days-left"}', values: "-289440000"}
      - {series: 'caserver_ca_expiry_timestamp_seconds{instance="a", ca="300-days-left"}', values: "25920000"}
      - {series: 'caserver_ca_start_timestamp_seconds{instance="b", ca="300-days-left"}', values: "-289440000"}
      - {series: 'caserver_ca_expiry_timestamp_seconds{instance="b", ca="300-days-left"}', values: "25920000"}
      - {series: 'caserver_ca_start_timestamp_seconds{ca="20-days-left"}', values: "-313632000"}
      - {series: 'caserver_ca_expiry_timestamp_seconds{ca="20-days-left"}', values: "1728000"}
      - {series: 'caserver_ca_start_timestamp_seconds{ca="expired"}', values: "-315446400"}
      - {series: 'caserver_ca_expiry_timestamp_seconds{ca="expired"}', values: "-86400"}
      - {series: 'caserver_ca_start_timestamp_seconds{ca="new"}', values: "0"}
      - {series: 'caserver_ca_expiry_timestamp_seconds{ca="new"}', values: "31536000"}
    promql_expr_test:
      - eval_time: 1m
        expr: &authorities count by (alertname, ca) (ALERTS{ca!="", alertstate="firing"})
        exp_samples:
          - {labels: '{alertname="CaserverCADue", ca="300-days-left"}', value: 1}
          - {labels: '{alertname="CaserverCAExpiring", ca="20-days-left"}', value: 1}
          - {labels: '{alertname="CaserverCAExpiring", ca="expired"}', value: 1}

  - name: a CRL that missed a rebuild and a rotation that stands for a day alert
    interval: 1m
    input_series:
      - {series: 'caserver_crl_update_timestamp_seconds{ca="fresh"}', values: -90000x20}
      - {series: 'caserver_crl_update_timestamp_seconds{instance="a", ca="stale"}', values: -180000x20}
      - {series: 'caserver_crl_update_timestamp_seconds{instance="b", ca="stale"}', values: -180000x20}
      - {series: 'caserver_rotation_phase_timestamp_seconds{ca="moving", phase="staged"}', values: -3600x20}
      - {series: 'caserver_rotation_phase_timestamp_seconds{ca="service-account", phase="active"}', values: -900000x20}
      - {series: 'caserver_rotation_phase_timestamp_seconds{instance="a", ca="stuck", phase="active"}', values: -90000x20}
      - {series: 'caserver_rotation_phase_timestamp_seconds{instance="b", ca="stuck", phase="active"}', values: -90000x20}
    promql_expr_test:
      - eval_time: 16m
        expr: *authorities
        exp_samples:
          - {labels: '{alertname="CaserverCRLStale", ca="stale"}', value: 1}
          - {labels: '{alertname="CaserverRotationStalled", ca="stuck"}', value: 1}

  - name: waiting requests and troubled agents alert once they last
    interval: 1m
    input_series:
      - {series: 'caserver_requests_pending{instance="a", cluster="prod"}', values: 2x20}
      - {series: 'caserver_requests_pending{instance="b", cluster="prod"}', values: 2x20}
      - {series: 'caserver_requests_oldest_timestamp_seconds{instance="a", cluster="prod"}', values: 0x20}
      - {series: 'caserver_requests_oldest_timestamp_seconds{instance="b", cluster="prod"}', values: 0x20}
      - {series: 'caserver_agents{instance="a", cluster="prod", status="silent"}', values: 1x20}
      - {series: 'caserver_agents{instance="b", cluster="prod", status="silent"}', values: 1x20}
      - {series: 'caserver_agents{instance="a", cluster="prod", status="failing"}', values: 1x20}
      - {series: 'caserver_agents{instance="b", cluster="prod", status="failing"}', values: 1x20}
      - {series: 'caserver_requests_pending{cluster="quiet"}', values: 0x20}
      - {series: 'caserver_requests_oldest_timestamp_seconds{cluster="quiet"}', values: 0x20}
      - {series: 'caserver_agents{cluster="quiet", status="ok"}', values: 9x20}
      - {series: 'caserver_agents{cluster="quiet", status="silent"}', values: 0x20}
    promql_expr_test:
      - {eval_time: 4m, expr: *others}
      - eval_time: 16m
        expr: *others
        exp_samples:
          - {labels: '{alertname="CaserverRequestsWaiting"}', value: 1}
          - {labels: '{alertname="CaserverAgentsSilent"}', value: 1}
          - {labels: '{alertname="CaserverAgentsFailing"}', value: 1}

  - name: one replica down warns; no database or no replica pages once
    interval: 1m
    input_series:
      - {series: 'up{job="caserver", instance="a"}', values: 1x29 0x10}
      - {series: 'up{job="caserver", instance="b"}', values: 1x9 0x9 1x9 0x10}
      - {series: 'caserver_database_up{job="caserver", instance="a"}', values: 1x19 0x9 stale}
      - {series: 'caserver_database_up{job="caserver", instance="b"}', values: 1x9 stale _x9 0x9 stale}
    promql_expr_test:
      - {eval_time: 9m, expr: &all 'count by (alertname) (ALERTS{alertstate="firing"})'}
      - {eval_time: 19m, expr: *all, exp_samples: [{labels: '{alertname="CaserverReplicaDown"}', value: 1}]}
      - {eval_time: 29m, expr: *all, exp_samples: [{labels: '{alertname="CaserverDatabaseDown"}', value: 1}]}
      - {eval_time: 39m, expr: *all, exp_samples: [{labels: '{alertname="CaserverDown"}', value: 1}]}

  - name: a job that was never configured pages
    interval: 1m
    promql_expr_test:
      - {eval_time: 3m, expr: *all, exp_samples: [{labels: '{alertname="CaserverDown"}', value: 1}]}

  - name: server errors and slow commits alert; refusals and probes do not
    interval: 1m
    input_series:
      - {series: 'caserver_http_request_duration_seconds_count{route="/v1/tokens", status="403"}', values: 0+100x50}
      - {series: 'caserver_http_request_duration_seconds_count{route="/readyz", status="503"}', values: 0+100x50}
      - {series: 'caserver_http_request_duration_seconds_count{route="/v1/tokens", status="500"}', values: 0x20 20+20x30}
      - {series: 'caserver_commit_duration_seconds_bucket{le="0.1"}', values: 0+100x20 2000x30}
      - {series: 'caserver_commit_duration_seconds_bucket{le="1"}', values: 0+100x50}
      - {series: 'caserver_commit_duration_seconds_bucket{le="+Inf"}', values: 0+100x50}
    promql_expr_test:
      - {eval_time: 20m, expr: *others}
      - eval_time: 45m
        expr: *others
        exp_samples:
          - {labels: '{alertname="CaserverRequestsFailing"}', value: 1}
          - {labels: '{alertname="CaserverCommitsSlow"}', value: 1}

  - name: kube-signer alerts once no copy is ready
    interval: 1m
    input_series:
      - {series: 'caserver_kube_signer_ready{instance="a"}', values: 0x30}
      - {series: 'caserver_kube_signer_ready{instance="b"}', values: 1x15 0x15}
    promql_expr_test:
      - {eval_time: 15m, expr: *others}
      - {eval_time: 30m, expr: *others, exp_samples: [{labels: '{alertname="CaserverKubeSignerNotReady"}', value: 1}]}

  - name: a 90-day HTTPS certificate pages with 14 days left
    interval: 1m
    input_series:
      - {series: 'caserver_https_start_timestamp_seconds{instance="a"}', values: -6566280x5}
      - {series: 'caserver_https_start_timestamp_seconds{instance="b"}', values: -6566280x5}
      - {series: 'caserver_https_expiry_timestamp_seconds{instance="a"}', values: 1209720x5}
      - {series: 'caserver_https_expiry_timestamp_seconds{instance="b"}', values: 1209720x5}
    promql_expr_test:
      - {eval_time: 1m, expr: *others}
      - {eval_time: 3m, expr: *others, exp_samples: [{labels: '{alertname="CaserverHTTPSCertificateDue"}', value: 1}]}
