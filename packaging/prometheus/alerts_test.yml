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
    alert_rule_test:
      - {alertname: PlutoRestartingOften, eval_time: 30m}
      - alertname: PlutoRestartingOften
        eval_time: 36m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: Pluto keeps crashing or hanging. The status has the evidence.
  - input_series:
      - {series: 'pluto_supervisor_converged', values: '0x30'}
      - {series: 'pluto_supervisor_ready', values: '0x11 1x20'}
    alert_rule_test:
      - {alertname: PlutoNotConverged, eval_time: 15m}
      - alertname: PlutoNotConverged
        eval_time: 23m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: A connection that should be loaded, routed or up is not.
  - input_series:
      - {series: 'pluto_supervisor_bridged_sas', values: '2 0 2x40'}
    alert_rule_test:
      - {alertname: PlutoTrafficStillBridged, eval_time: 31m}
      - alertname: PlutoTrafficStillBridged
        eval_time: 33m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: Traffic depends on SAs that no pluto can rekey.
  - input_series:
      - {series: 'pluto_supervisor_connections{state="stuck"}', values: '1 0 1x10'}
      - {series: 'pluto_supervisor_connections{state="up"}', values: '5x12'}
    alert_rule_test:
      - {alertname: PlutoConnectionStuck, eval_time: 6m}
      - alertname: PlutoConnectionStuck
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: warning, state: stuck}
            exp_annotations:
              summary: A connection is wedged, set aside, not loaded or not routed.
  - input_series:
      - {series: 'pluto_supervisor_drift{kind="sa"}', values: '0 0 1x5'}
    alert_rule_test:
      - {alertname: PlutoKernelDrift, eval_time: 1m}
      - alertname: PlutoKernelDrift
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: critical, kind: sa}
            exp_annotations:
              summary: The kernel lacks SAs or policies that pluto believes in. Traffic may be lost or unprotected.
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
