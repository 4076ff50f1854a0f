# Each alert stays quiet at the first time and fires at the second.
rule_files: [alerts.yml]
tests:
  - input_series:
      - {series: 'pluto_supervisor_ready', values: '1 0 1 0x10'}
    alert_rule_test:
      - {alertname: PlutoNotReady, eval_time: 4m}
      - alertname: PlutoNotReady
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: Pluto is not running or not answering, so no tunnel can be made or rekeyed.
  - input_series:
      - {series: 'pluto_supervisor_restarts_total{cause="crash"}', values: '0 1x30 2+1x5'}
      - {series: 'pluto_supervisor_restarts_total{cause="operator"}', values: '0+1x40'}
      - {series: 'pluto_supervisor_restarts_total{cause="certificate"}', values: '0+1x40'}
      - {series: 'pluto_supervisor_restarts_total{cause="reload"}', values: '0+1x40'}
    alert_rule_test:
      - {alertname: PlutoRestartingOften, eval_time: 30m}
      - alertname: PlutoRestartingOften
        eval_time: 36m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: Pluto keeps crashing or hanging. The status has the evidence.
  - input_series:
      - {series: 'pluto_supervisor_in_order', values: '0x30'}
      - {series: 'pluto_supervisor_ready', values: '0x11 1x20'}
    alert_rule_test:
      - {alertname: PlutoNotConverged, eval_time: 15m}
      - alertname: PlutoNotConverged
        eval_time: 23m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: A connection that should be loaded, routed or up is not.
  # The reason changes just before the alert is due. The road warrior has left, which is no fault.
  - input_series:
      - {series: 'pluto_supervisor_connection_info{instance="gw",connection="paris",state="negotiating",traffic="blocked",reason="no_answer"}', values: '1x6 stale'}
      - {series: 'pluto_supervisor_connection_info{instance="gw",connection="paris",state="loaded",traffic="blocked",reason="authentication"}', values: '_x7 1x5'}
      - {series: 'pluto_supervisor_connection_up{instance="gw",connection="paris"}', values: '1x4 0x8'}
      - {series: 'pluto_supervisor_connection_wanted{instance="gw",connection="paris"}', values: '1x12'}
      - {series: 'pluto_supervisor_connection_last_change_timestamp_seconds{instance="gw",connection="paris"}', values: '0x4 290x8'}
      - {series: 'pluto_supervisor_connection_info{instance="gw",connection="roamers",state="bridged",traffic="protected",reason="no_answer"}', values: '1x12'}
      - {series: 'pluto_supervisor_connection_up{instance="gw",connection="roamers"}', values: '0x12'}
      - {series: 'pluto_supervisor_connection_wanted{instance="gw",connection="roamers"}', values: '0x12'}
      - {series: 'pluto_supervisor_connection_last_change_timestamp_seconds{instance="gw",connection="roamers"}', values: '0x12'}
    alert_rule_test:
      - {alertname: PlutoTunnelDown, eval_time: 6m}
      - alertname: PlutoTunnelDown
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: critical, instance: gw, connection: paris, reason: authentication}
            exp_annotations:
              summary: 'Tunnel paris on gw is down. Reason: authentication.'
  - input_series:
      - {series: 'pluto_supervisor_connection_info{instance="gw",connection="paris",state="loaded",traffic="cleartext",reason="proposals"}', values: '1x9'}
      - {series: 'pluto_supervisor_connection_leaking{instance="gw",connection="paris"}', values: '1 0 0 1x5'}
    alert_rule_test:
      - {alertname: PlutoTrafficInTheClear, eval_time: 3m}
      - alertname: PlutoTrafficInTheClear
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical, instance: gw, connection: paris, reason: proposals}
            exp_annotations:
              summary: 'The packets of paris on gw leave unprotected. Reason: proposals.'
  # Neither a road warrior on its bridge counts, nor a tunnel that was up between two crashes.
  - input_series:
      - {series: 'pluto_supervisor_connection_info{instance="gw",connection="paris",state="bridged",traffic="protected",reason="proposals"}', values: '_x2 1x40'}
      - {series: 'pluto_supervisor_connection_wanted{instance="gw",connection="paris"}', values: '1x42'}
      - {series: 'pluto_supervisor_connection_info{instance="gw",connection="roamers",state="bridged",traffic="protected",reason="none"}', values: '1x42'}
      - {series: 'pluto_supervisor_connection_wanted{instance="gw",connection="roamers"}', values: '0x42'}
      - {series: 'pluto_supervisor_connection_info{instance="gw",connection="lyon",state="bridged",traffic="protected",reason="none"}', values: '1x9 stale _x9 1x22'}
      - {series: 'pluto_supervisor_connection_info{instance="gw",connection="lyon",state="up",traffic="protected",reason="none"}', values: '_x10 1x9 stale'}
      - {series: 'pluto_supervisor_connection_wanted{instance="gw",connection="lyon"}', values: '1x42'}
    alert_rule_test:
      - {alertname: PlutoTrafficStillBridged, eval_time: 31m}
      - alertname: PlutoTrafficStillBridged
        eval_time: 33m
        exp_alerts:
          - exp_labels: {severity: warning, instance: gw, connection: paris, reason: proposals}
            exp_annotations:
              summary: 'Tunnel paris on gw depends on old SAs that no pluto can rekey. Reason: proposals.'
  - input_series:
      - {series: 'pluto_supervisor_connection_info{instance="gw",connection="paris",state="stuck",traffic="cleartext",reason="rejected_at_load"}', values: '_x2 1x10'}
      - {series: 'pluto_supervisor_connection_info{instance="gw",connection="lyon",state="up",traffic="protected",reason="none"}', values: '1x12'}
    alert_rule_test:
      - {alertname: PlutoConnectionStuck, eval_time: 6m}
      - alertname: PlutoConnectionStuck
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: warning, state: stuck, instance: gw, connection: paris, reason: rejected_at_load}
            exp_annotations:
              summary: 'Connection paris on gw is wedged, set aside, not loaded or not routed. Reason: rejected_at_load.'
  # A new pod on the same node is the same supervisor.
  - input_series:
      - {series: 'pluto_supervisor_live{instance="gw",pod="old"}', values: '1x2 stale'}
      - {series: 'pluto_supervisor_live{instance="gw",pod="new"}', values: '_x4 1x5 stale'}
    alert_rule_test:
      - {alertname: PlutoSupervisorMissing, eval_time: 9m}
      - alertname: PlutoSupervisorMissing
        eval_time: 14m
        exp_alerts:
          - exp_labels: {severity: critical, instance: gw}
            exp_annotations:
              summary: 'No supervisor answers on gw, so nothing rekeys its tunnels.'
  - input_series: []
    alert_rule_test:
      - {alertname: PlutoSupervisorMissing, eval_time: 2m}
      - alertname: PlutoSupervisorMissing
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: 'No supervisor answers on any host, so nothing rekeys its tunnels.'
  - input_series:
      - {series: 'pluto_supervisor_drift{kind="sa"}', values: '0 0 1x5'}
    alert_rule_test:
      - {alertname: PlutoKernelDrift, eval_time: 1m}
      - alertname: PlutoKernelDrift
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: critical, kind: sa}
            exp_annotations:
              summary: The kernel lacks SAs or policies that pluto believes in. Traffic may be lost.
  - input_series:
      - {series: 'pluto_supervisor_problem{code="preserve"}', values: '1x10'}
      - {series: 'pluto_supervisor_problem{code="kernel"}', values: '0x10'}
    alert_rule_test:
      - {alertname: PlutoSupervisorDegraded, eval_time: 4m}
      - alertname: PlutoSupervisorDegraded
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, code: preserve}
            exp_annotations:
              summary: A mechanism of the supervisor doesn't work. The status says why.
  - input_series:
      - {series: 'pluto_supervisor_closed_selectors{instance="gw"}', values: '0 2x20'}
    alert_rule_test:
      - {alertname: PlutoTrafficLeftClosed, eval_time: 15m}
      - alertname: PlutoTrafficLeftClosed
        eval_time: 17m
        exp_alerts:
          - exp_labels: {severity: warning, instance: gw}
            exp_annotations:
              summary: An edit of the config has taken subnets from their tunnel, and they are blocked. The status says how to open them.
  - input_series:
      - {series: 'pluto_supervisor_connection_info{instance="gw",connection="oslo",state="routed",traffic="blocked",reason="authentication"}', values: '1x10'}
      - {series: 'pluto_supervisor_connection_failing{instance="gw",connection="oslo"}', values: '0x2 1x8'}
      - {series: 'pluto_supervisor_connection_wanted{instance="gw",connection="oslo"}', values: '0x10'}
    alert_rule_test:
      - {alertname: PlutoTunnelFailing, eval_time: 4m}
      - alertname: PlutoTunnelFailing
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, instance: gw, connection: oslo, reason: authentication}
            exp_annotations:
              summary: 'Tunnel oslo on gw has been tried, and fails. Reason: authentication.'
  - input_series:
      - {series: 'pluto_supervisor_certificate_renew_by_timestamp_seconds{instance="gw",kind="own",name="gateway"}', values: '120x10'}
      - {series: 'pluto_supervisor_certificate_expiry_timestamp_seconds{instance="gw",kind="own",name="gateway"}', values: '420x10'}
    alert_rule_test:
      - {alertname: PlutoCertificateExpiring, eval_time: 1m}
      - alertname: PlutoCertificateExpiring
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: warning, instance: gw, kind: own, name: gateway}
            exp_annotations:
              summary: The certificate or CRL gateway (own) on gw expires soon.
      - {alertname: PlutoCertificateExpired, eval_time: 6m}
      - alertname: PlutoCertificateExpired
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: critical, instance: gw, kind: own, name: gateway}
            exp_annotations:
              summary: The certificate or CRL gateway (own) on gw has expired.
  - input_series:
      - {series: 'pluto_supervisor_pool_addresses{instance="gw",pool="10.9.0.0/24",state="used"}', values: '200x10 250x20'}
      - {series: 'pluto_supervisor_pool_addresses{instance="gw",pool="10.9.0.0/24",state="free"}', values: '56x10 6x20'}
    alert_rule_test:
      - {alertname: PlutoPoolNearlyFull, eval_time: 20m}
      - alertname: PlutoPoolNearlyFull
        eval_time: 28m
        exp_alerts:
          - exp_labels: {severity: warning, instance: gw, pool: 10.9.0.0/24}
            exp_annotations:
              summary: Less than a tenth of the pool 10.9.0.0/24 on gw is free.
