# The alerts about a tunnel have the labels "connection" and "reason", and "pluto-supervisor status NAME" says what to do.
# They go by the supervisor's own timestamps or by an offset instead of a long "for", which would begin again whenever the reason changed.
groups:
  - name: pluto-supervisor
    rules:
      - alert: PlutoTunnelDown
        expr: |
          max without (state, traffic) (pluto_supervisor_connection_info)
          and ignoring (reason) (
            pluto_supervisor_connection_up == 0
            and pluto_supervisor_connection_wanted == 1
            and time() - pluto_supervisor_connection_last_change_timestamp_seconds > 120
          )
        labels: {severity: critical}
        annotations:
          summary: 'Tunnel {{ $labels.connection }} on {{ $labels.instance }} is down. Reason: {{ $labels.reason }}.'
      # Only its peer or its traffic starts such a tunnel, so it is no fault that it is down until somebody tries.
      - alert: PlutoTunnelFailing
        expr: |
          max without (state, traffic) (pluto_supervisor_connection_info)
          and ignoring (reason) (
            min_over_time(pluto_supervisor_connection_failing[2m]) == 1
            and pluto_supervisor_connection_failing offset 2m == 1
            and pluto_supervisor_connection_wanted == 0
          )
        labels: {severity: warning}
        annotations:
          summary: 'Tunnel {{ $labels.connection }} on {{ $labels.instance }} has been tried, and fails. Reason: {{ $labels.reason }}.'
      - alert: PlutoCertificateExpiring
        expr: pluto_supervisor_certificate_renew_by_timestamp_seconds < time() and pluto_supervisor_certificate_expiry_timestamp_seconds > time()
        labels: {severity: warning}
        annotations:
          summary: 'The certificate or CRL {{ $labels.name }} ({{ $labels.kind }}) on {{ $labels.instance }} expires soon.'
      - alert: PlutoCertificateExpired
        expr: pluto_supervisor_certificate_expiry_timestamp_seconds <= time()
        labels: {severity: critical}
        annotations:
          summary: 'The certificate or CRL {{ $labels.name }} ({{ $labels.kind }}) on {{ $labels.instance }} has expired.'
      - alert: PlutoPoolNearlyFull
        expr: pluto_supervisor_pool_addresses{state="free"} < ignoring (state) pluto_supervisor_pool_addresses{state="used"} / 9
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: 'Less than a tenth of the pool {{ $labels.pool }} on {{ $labels.instance }} is free.'
      - alert: PlutoTrafficInTheClear
        expr: |
          max without (state, traffic) (pluto_supervisor_connection_info)
          and ignoring (reason) (min_over_time(pluto_supervisor_connection_leaking[1m]) == 1 and pluto_supervisor_connection_leaking offset 1m == 1)
        labels: {severity: critical}
        annotations:
          summary: 'The packets of {{ $labels.connection }} on {{ $labels.instance }} leave unprotected. Reason: {{ $labels.reason }}.'
      - alert: PlutoTrafficLeftClosed
        expr: pluto_supervisor_closed_selectors > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: An edit of the config has taken subnets from their tunnel, and they are blocked. The status says how to open them.
      - alert: PlutoTrafficStillBridged
        expr: |
          max without (state, traffic) (pluto_supervisor_connection_info{state="bridged"})
          and ignoring (reason) (
            max without (state, traffic, reason) (pluto_supervisor_connection_info{state="bridged"} offset 30m)
            and pluto_supervisor_connection_wanted == 1
          )
          unless ignoring (reason) max without (state, traffic, reason) (max_over_time(pluto_supervisor_connection_info{state="up"}[30m]))
        labels: {severity: warning}
        annotations:
          summary: 'Tunnel {{ $labels.connection }} on {{ $labels.instance }} depends on old SAs that no pluto can rekey. Reason: {{ $labels.reason }}.'
      - alert: PlutoConnectionStuck
        expr: max without (traffic) (pluto_supervisor_connection_info{state="stuck"})
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: 'Connection {{ $labels.connection }} on {{ $labels.instance }} is wedged, set aside, not loaded or not routed. Reason: {{ $labels.reason }}.'
      # A gateway that is retired on purpose fires this for a day, unless you silence it.
      - alert: PlutoSupervisorMissing
        expr: |
          max by (job, instance) (max_over_time(pluto_supervisor_live[1d])) unless max by (job, instance) (pluto_supervisor_live)
          or absent_over_time(pluto_supervisor_live[1d])
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: 'No supervisor answers on {{ or $labels.instance "any host" }}, so nothing rekeys its tunnels.'
      - alert: PlutoNotReady
        expr: pluto_supervisor_ready == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Pluto is not running or not answering, so no tunnel can be made or rekeyed.
      - alert: PlutoRestartingOften
        expr: sum without (cause) (increase(pluto_supervisor_restarts_total{cause!~"operator|certificate|reload|peer_moved"}[30m])) > 3
        labels: {severity: warning}
        annotations:
          summary: Pluto keeps crashing or hanging. The status has the evidence.
      - alert: PlutoNotConverged
        expr: pluto_supervisor_in_order == 0 and pluto_supervisor_ready == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A connection that should be loaded, routed or up is not.
      - alert: PlutoKernelDrift
        expr: pluto_supervisor_drift > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The kernel lacks SAs or policies that pluto believes in. Traffic may be lost.
      - alert: PlutoSupervisorDegraded
        expr: pluto_supervisor_problem{code!="certificate_expiry"} == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A mechanism of the supervisor doesn't work. The status says why.
