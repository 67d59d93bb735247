# Every appliance reports the whole cluster. So a fact of the cluster is taken once for each job, from the views that are fresh.
groups:
  - name: weft
    rules:
      - alert: WeftNotScraped
        expr: absent(weft_appliances)
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: No appliance gives metrics
          description: All are down, or Prometheus cannot reach their port 7490.

      - alert: WeftQuorumLost
        expr: max by (job) (weft_leader) == 0 and max by (job) (weft_healthy_appliances) <= max by (job) (weft_appliances) / 2
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.job }} has no quorum, and refuses writes"
          description: See "A lost quorum" in docs/recovery.md.

      - alert: WeftNoLeader
        expr: max by (job) (weft_leader) == 0 and max by (job) (weft_healthy_appliances) > max by (job) (weft_appliances) / 2
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: No agent of {{ $labels.job }} says that it leads, though there is a quorum
          description: Either none can take office, and their logs have the cause, or Prometheus cannot reach the one that has.

      - alert: WeftApplianceLost
        expr: max by (job) (weft_appliances) - max by (job) (weft_healthy_appliances) == 1 and max by (job) (weft_appliances) > 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.job }} has lost an appliance, and a second would cost its quorum"
          description: '"weft status" names it. See "A lost DC" in docs/recovery.md.'

      - alert: WeftViewStale
        expr: weft_view_age_seconds > 15
        for: 1m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} answers from a stale view"
          description: It is cut off from the other DCs, or its etcd is down.

      - alert: WeftIssuerKeysOld
        expr: weft_jwks_age_seconds > 3600
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} has not fetched the issuer's keys for an hour"
          description: It knows of no new or withdrawn key. Its log has the cause.

      - alert: WeftIssuerKeysExpiring
        expr: weft_jwks_age_seconds > 0.75 * weft_jwks_max_age_seconds
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} refuses the issuer's tokens, or soon will"
          description: Its keys have passed three quarters of oidc.maxKeyAge. API keys and "weft cluster token" go on working.

      - alert: WeftCertificateExpiring
        expr: weft_certificate_expiry_timestamp_seconds - time() < 7 * 86400
        for: 15m
        labels: { severity: critical }
        annotations:
          summary: The certificate of the appliance {{ $labels.instance }} ends within 7 days
          description: It should have renewed itself. Its log has the cause.

      - alert: WeftHostCertificateExpiring
        expr: weft_node_certificate_expiry_timestamp_seconds - time() < 7 * 86400
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: The certificate of the host {{ $labels.instance }} ends within 7 days
          description: To renew it, the host needs a gateway with a quorum, and a clock within five minutes of that gateway's.

      - alert: WeftOwnCertificateExpiring
        expr: weft_own_certificate_expiry_timestamp_seconds - time() < 14 * 86400
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: Your own certificate on {{ $labels.instance }} ends within 14 days
          description: Weft cannot renew it. Replace tls.certFile, and run "weft cluster apply".

      - alert: WeftHostLost
        expr: max by (job) (weft_hosts{phase="Unknown"} and on (job, instance) weft_view_age_seconds < 15) > 0
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "Silent hosts in {{ $labels.job }}: {{ $value }}"
          description: '"weft host ls" shows them as Unknown.'

      - alert: WeftPlacementStuck
        expr: max by (job) (weft_placement_wait_seconds and on (job, instance) weft_view_age_seconds < 15) > 900
        for: 1m
        labels: { severity: warning }
        annotations:
          summary: A microVM in {{ $labels.job }} has waited for room for over 15 minutes
          description: '"weft events -A microvm" shows it as Pending, with the reason.'

      - alert: WeftStoreNearlyFull
        expr: max by (job) (weft_store_bytes / weft_store_limit_bytes) > 0.8
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.job }} has used {{ $value | humanizePercentage }} of etcd.quota"
          description: At the quota, changes get 507. See "Space" in docs/operating.md.

      - alert: WeftEtcdNearlyFull
        expr: weft_etcd_used_bytes / weft_etcd_limit_bytes > 0.8
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: The etcd file of {{ $labels.instance }} is {{ $value | humanizePercentage }} full
          description: Compaction does not keep up, and a full file stops all writes. See "Space" in docs/operating.md.
