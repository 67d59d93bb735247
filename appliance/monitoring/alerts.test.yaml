# promtool test rules alerts.test.yaml. Each case names all that fires at a time, so a rule that fires too much fails too.
rule_files: [alerts.yaml]
tests:
  - name: a healthy cluster, with an election that passes
    interval: 1m
    input_series:
      - { series: 'weft_appliances{job="weft",instance="a"}', values: 3x30 }
      - { series: 'weft_healthy_appliances{job="weft",instance="a"}', values: 3x9 0 3x19 }
      - { series: 'weft_leader{job="weft",instance="a"}', values: 1x9 0 1x19 }
      - { series: 'weft_view_age_seconds{job="weft",instance="a"}', values: 0x9 20 0x19 }
      - { series: 'weft_jwks_age_seconds{job="weft",instance="a"}', values: 299x30 }
      - { series: 'weft_jwks_max_age_seconds{job="weft",instance="a"}', values: 604800x30 }
      - { series: 'weft_certificate_expiry_timestamp_seconds{job="weft",instance="a"}', values: 2592000x30 }
      - { series: 'weft_own_certificate_expiry_timestamp_seconds{job="weft",instance="a"}', values: 2592000x30 }
      - { series: 'weft_node_certificate_expiry_timestamp_seconds{job="hosts",instance="h"}', values: 2592000x30 }
      - { series: 'weft_hosts{job="weft",instance="a",phase="Ready"}', values: 9x30 }
      - { series: 'weft_placement_wait_seconds{job="weft",instance="a"}', values: 0+60x14 0x15 }
      - { series: 'weft_store_bytes{job="weft",instance="a"}', values: 70x30 }
      - { series: 'weft_store_limit_bytes{job="weft",instance="a"}', values: 100x30 }
      - { series: 'weft_etcd_used_bytes{job="weft",instance="a"}', values: 200x30 }
      - { series: 'weft_etcd_limit_bytes{job="weft",instance="a"}', values: 400x30 }
    promql_expr_test:
      - { eval_time: 30m, expr: 'count_over_time(ALERTS{alertstate="firing"}[30m])', exp_samples: [] }

  - name: nothing is scraped
    interval: 1m
    input_series:
      - { series: 'weft_appliances{job="weft",instance="a"}', values: 3 stale }
    promql_expr_test:
      - eval_time: 5m
        expr: &firing count by (alertname, job, instance) (ALERTS{alertstate="firing"})
        exp_samples: [{ labels: '{alertname="WeftNotScraped"}', value: 1 }]

  - name: one cluster of two loses its quorum
    interval: 1m
    input_series:
      - { series: 'weft_appliances{job="weft",instance="a"}', values: 3x10 }
      - { series: 'weft_healthy_appliances{job="weft",instance="a"}', values: 3 0x9 }
      - { series: 'weft_leader{job="weft",instance="a"}', values: 1 0x9 }
      - { series: 'weft_view_age_seconds{job="weft",instance="a"}', values: 0+60x10 }
      - { series: 'weft_appliances{job="other",instance="x"}', values: 1x10 }
      - { series: 'weft_healthy_appliances{job="other",instance="x"}', values: 1x10 }
      - { series: 'weft_leader{job="other",instance="x"}', values: 1x10 }
    promql_expr_test:
      - eval_time: 10m
        expr: *firing
        exp_samples:
          - { labels: '{alertname="WeftQuorumLost",job="weft"}', value: 1 }
          - { labels: '{alertname="WeftViewStale",job="weft",instance="a"}', value: 1 }

  - name: there is a quorum, but no leader
    interval: 1m
    input_series:
      - { series: 'weft_appliances{job="weft",instance="b"}', values: 3x10 }
      - { series: 'weft_healthy_appliances{job="weft",instance="b"}', values: 3x10 }
      - { series: 'weft_leader{job="weft",instance="b"}', values: 0x10 }
    promql_expr_test:
      - { eval_time: 10m, expr: *firing, exp_samples: [{ labels: '{alertname="WeftNoLeader",job="weft"}', value: 1 }] }

  - name: one DC is cut off, and what it last knew is not believed
    interval: 1m
    input_series:
      - { series: 'weft_appliances{job="weft",instance="a"}', values: 3x10 }
      - { series: 'weft_healthy_appliances{job="weft",instance="a"}', values: 2x10 }
      - { series: 'weft_leader{job="weft",instance="a"}', values: 1x10 }
      - { series: 'weft_healthy_appliances{job="weft",instance="c"}', values: 0x10 }
      - { series: 'weft_leader{job="weft",instance="c"}', values: 0x10 }
      - { series: 'weft_view_age_seconds{job="weft",instance="c"}', values: 60+60x10 }
      - { series: 'weft_hosts{job="weft",instance="c",phase="Unknown"}', values: 1x10 }
      - { series: 'weft_placement_wait_seconds{job="weft",instance="c"}', values: 900+60x10 }
    promql_expr_test:
      - eval_time: 10m
        expr: *firing
        exp_samples:
          - { labels: '{alertname="WeftApplianceLost",job="weft"}', value: 1 }
          - { labels: '{alertname="WeftViewStale",job="weft",instance="c"}', value: 1 }

  - name: the issuer is away, from one appliance for long, and from one since its start
    interval: 1m
    input_series:
      - { series: 'weft_appliances{job="weft",instance="a"}', values: 3x10 }
      - { series: 'weft_jwks_age_seconds{job="weft",instance="a"}', values: 3600+60x10 }
      - { series: 'weft_jwks_age_seconds{job="weft",instance="b"}', values: 500000+60x10 }
      - { series: 'weft_jwks_age_seconds{job="weft",instance="c"}', values: Inf Inf Inf Inf Inf Inf Inf }
      - { series: 'weft_jwks_max_age_seconds{job="weft",instance="a"}', values: 604800x10 }
      - { series: 'weft_jwks_max_age_seconds{job="weft",instance="b"}', values: 604800x10 }
      - { series: 'weft_jwks_max_age_seconds{job="weft",instance="c"}', values: 604800x10 }
    promql_expr_test:
      - eval_time: 7m
        expr: *firing
        exp_samples:
          - { labels: '{alertname="WeftIssuerKeysOld",job="weft",instance="a"}', value: 1 }
          - { labels: '{alertname="WeftIssuerKeysOld",job="weft",instance="b"}', value: 1 }
          - { labels: '{alertname="WeftIssuerKeysOld",job="weft",instance="c"}', value: 1 }
          - { labels: '{alertname="WeftIssuerKeysExpiring",job="weft",instance="b"}', value: 1 }
          - { labels: '{alertname="WeftIssuerKeysExpiring",job="weft",instance="c"}', value: 1 }

  - name: certificates near their ends
    interval: 1m
    input_series:
      - { series: 'weft_appliances{job="weft",instance="a"}', values: 3x20 }
      - { series: 'weft_certificate_expiry_timestamp_seconds{job="weft",instance="a"}', values: 500000x20 }
      - { series: 'weft_certificate_expiry_timestamp_seconds{job="weft",instance="b"}', values: 1000000x20 }
      - { series: 'weft_own_certificate_expiry_timestamp_seconds{job="weft",instance="a"}', values: 1000000x20 }
      - { series: 'weft_node_certificate_expiry_timestamp_seconds{job="hosts",instance="h"}', values: 500000x20 }
    promql_expr_test:
      - eval_time: 20m
        expr: *firing
        exp_samples:
          - { labels: '{alertname="WeftCertificateExpiring",job="weft",instance="a"}', value: 1 }
          - { labels: '{alertname="WeftOwnCertificateExpiring",job="weft",instance="a"}', value: 1 }
          - { labels: '{alertname="WeftHostCertificateExpiring",job="hosts",instance="h"}', value: 1 }

  - name: hosts are lost and a microVM waits, which all appliances report
    interval: 1m
    input_series:
      - { series: 'weft_appliances{job="weft",instance="a"}', values: 3x20 }
      - { series: 'weft_view_age_seconds{job="weft",instance="a"}', values: 0x20 }
      - { series: 'weft_view_age_seconds{job="weft",instance="b"}', values: 0x20 }
      - { series: 'weft_hosts{job="weft",instance="a",phase="Unknown"}', values: 2x20 }
      - { series: 'weft_hosts{job="weft",instance="b",phase="Unknown"}', values: 2x20 }
      - { series: 'weft_placement_wait_seconds{job="weft",instance="a"}', values: 0+60x20 }
      - { series: 'weft_placement_wait_seconds{job="weft",instance="b"}', values: 0+60x20 }
    promql_expr_test:
      - eval_time: 20m
        expr: *firing
        exp_samples:
          - { labels: '{alertname="WeftHostLost",job="weft"}', value: 1 }
          - { labels: '{alertname="WeftPlacementStuck",job="weft"}', value: 1 }
    alert_rule_test:
      - eval_time: 5m
        alertname: WeftHostLost
        exp_alerts:
          - exp_labels: { job: weft, severity: warning }
            exp_annotations:
              { summary: "Silent hosts in weft: 2", description: '"weft host ls" shows them as Unknown.' }

  - name: space runs out
    interval: 1m
    input_series:
      - { series: 'weft_appliances{job="weft",instance="a"}', values: 3x10 }
      - { series: 'weft_store_bytes{job="weft",instance="a"}', values: 85x10 }
      - { series: 'weft_store_limit_bytes{job="weft",instance="a"}', values: 100x10 }
      - { series: 'weft_etcd_used_bytes{job="weft",instance="a"}', values: 360x10 }
      - { series: 'weft_etcd_limit_bytes{job="weft",instance="a"}', values: 400x10 }
    promql_expr_test:
      - eval_time: 10m
        expr: *firing
        exp_samples:
          - { labels: '{alertname="WeftStoreNearlyFull",job="weft"}', value: 1 }
          - { labels: '{alertname="WeftEtcdNearlyFull",job="weft",instance="a"}', value: 1 }
