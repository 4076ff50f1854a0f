groups:
  - name: pluto-supervisor
    rules:
      - alert: PlutoNotReady
        expr: pluto_supervisor_ready == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Pluto is not running or not answering, so no tunnel can be made or rekeyed.
      - alert: PlutoRestartingOften
        expr: sum without (cause) (increase(pluto_supervisor_restarts_total{cause!="operator"}[30m])) > 3
        labels: {severity: warning}
        annotations:
          summary: Pluto keeps crashing or hanging. The status has the evidence.
      - alert: PlutoNotConverged
        expr: pluto_supervisor_converged == 0 and pluto_supervisor_ready == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A connection that should be loaded, routed or up is not.
      - alert: PlutoTrafficStillBridged
        expr: pluto_supervisor_bridged_sas > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Traffic depends on SAs that no pluto can rekey.
      - alert: PlutoConnectionStuck
        expr: pluto_supervisor_connections{state="stuck"} > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A connection is wedged, set aside, not loaded or not routed.
      - alert: PlutoKernelDrift
        expr: pluto_supervisor_drift > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The kernel lacks SAs or policies that pluto believes in. Traffic may be lost or unprotected.
      - alert: PlutoSupervisorDegraded
        expr: pluto_supervisor_problem == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A mechanism of the supervisor doesn't work. The status says why.
