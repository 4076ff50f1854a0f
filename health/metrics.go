package health

import (
	"cmp"
	"regexp"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"

	"pluto-supervisor/internal/status"
	"pluto-supervisor/internal/whack"
	"pluto-supervisor/internal/xfrm"
)

const prefix = "pluto_supervisor_"

// The live heap shows a leak, where the resident size mostly shows the collector's rhythm.
var liveHeap = collectors.GoRuntimeMetricsRule{Matcher: regexp.MustCompile(`^/gc/heap/live:bytes$`)}

// Metrics counts events. All else that Prometheus sees is read off the board.
type Metrics struct {
	Registry *prometheus.Registry
	// XFRMErrors reads the kernel's counters.
	XFRMErrors func() map[string]uint64

	restarts, repairs, failures, reasons *prometheus.CounterVec
	requests, recoveries                 *prometheus.HistogramVec
	probes                               prometheus.Histogram
	vetoes                               prometheus.Counter
}

func newMetrics(board *Board) *Metrics {
	histogram := func(name, help string, smallest float64) prometheus.HistogramOpts {
		return prometheus.HistogramOpts{Name: prefix + name, Help: help, Buckets: prometheus.ExponentialBuckets(smallest, 4, 9)}
	}
	counter := func(name, help string) prometheus.CounterOpts {
		return prometheus.CounterOpts{Name: prefix + name, Help: help}
	}
	m := &Metrics{
		Registry: prometheus.NewRegistry(), XFRMErrors: xfrm.ErrorCounters,
		restarts: prometheus.NewCounterVec(counter("restarts_total", "Times that pluto was replaced."), []string{"cause"}),
		repairs:  prometheus.NewCounterVec(counter("repairs_total", "Things done unasked to a running pluto, outside a recovery."), []string{"action"}),
		failures: prometheus.NewCounterVec(counter("request_failures_total", "Clients' requests that the gate could not get answered."), []string{"operation"}),
		reasons:  prometheus.NewCounterVec(counter("connection_failures_total", "Times that a connection has failed, by the reason in its last_error."), []string{"reason"}),
		vetoes:   prometheus.NewCounter(counter("vetoed_flushes_total", "Flushes of SAs or policies that pluto was kept from.")),
		probes:   prometheus.NewHistogram(histogram("probe_duration_seconds", "Time that pluto took to answer a probe.", 0.001)),
		requests: prometheus.NewHistogramVec(histogram("request_duration_seconds", "Time from a client's request to the end of its answer.", 0.001), []string{"operation"}),
		recoveries: prometheus.NewHistogramVec(
			histogram("recovery_duration_seconds", "Time from the end of one pluto until the next was ready, or converged.", 0.025), []string{"until"}),
	}
	// A series that is there from the start lets increase() see its first event.
	for _, cause := range status.RestartCauses {
		m.restarts.WithLabelValues(string(cause))
	}
	for _, action := range status.Actions {
		m.repairs.WithLabelValues(string(action))
	}
	for _, reason := range whack.Reasons {
		m.reasons.WithLabelValues(string(reason))
	}
	m.recoveries.WithLabelValues("ready")
	m.recoveries.WithLabelValues("converged")
	m.Registry.MustRegister(m.restarts, m.repairs, m.failures, m.reasons, m.vetoes, m.probes, m.requests, m.recoveries, boardCollector{board},
		collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}),
		collectors.NewGoCollector(collectors.WithGoCollectorRuntimeMetrics(liveHeap)))
	return m
}

// Probed counts an answered probe.
func (m *Metrics) Probed(took time.Duration) { m.probes.Observe(took.Seconds()) }

// Vetoed counts a flush that was stopped.
func (m *Metrics) Vetoed() { m.vetoes.Inc() }

// Repaired counts a repair.
func (m *Metrics) Repaired(action status.Action) { m.repairs.WithLabelValues(string(action)).Inc() }

// Failed counts a connection's failure.
func (m *Metrics) Failed(reason whack.Reason) { m.reasons.WithLabelValues(string(reason)).Inc() }

// Requested counts a client's request.
func (m *Metrics) Requested(op whack.Op, took time.Duration, failed bool) {
	m.requests.WithLabelValues(op.String()).Observe(took.Seconds())
	m.failures.WithLabelValues(op.String()).Add(truth(failed))
}

func describe(name, help string, labels ...string) *prometheus.Desc {
	return prometheus.NewDesc(prefix+name, help, labels, nil)
}

var (
	infoDesc        = describe("info", "Versions, and how SAs get past pluto's start. Always 1.", "version", "pluto_version", "preserve")
	stateDesc       = describe("state", "1 for the state that the supervisor is in.", "state")
	liveDesc        = describe("live", "1 unless killing the supervisor could help.")
	readyDesc       = describe("ready", "1 if pluto answers, listens and has everything loaded.")
	convergedDesc   = describe("converged", "1 if all that should be up is up on SAs that pluto manages.")
	connectionsDesc = describe("connections", "Connections in each state.", "state")
	bytesDesc       = describe("connection_bytes_total", "Bytes that a connection's SAs have carried.", "connection", "direction")
	upDesc          = describe("connection_up", "1 if a connection has SAs that work: pluto's, or a bridge's unless that sends and hears nothing.", "connection")
	changeDesc      = describe("connection_last_change_timestamp_seconds", "When connection_up last changed, or was first known.", "connection")
	wantedDesc      = describe("connection_wanted", "1 if a connection should be up, and it is for this end to call the peer.", "connection")
	leakingDesc     = describe("connection_leaking", "1 if a connection is meant to protect its packets, and they leave unprotected.", "connection")
	connectionDesc  = describe("connection_info", "A connection's state and traffic, and the reason of its current error, or none. Always 1.", "connection", "state", "traffic", "reason")
	failedDesc      = describe("connection_failed_total", "Times that a connection has failed, under earlier supervisors too.", "connection")
	failingDesc     = describe("connection_failing", "1 if a connection with one peer has no SAs, and an attempt has failed within ten minutes.", "connection")
	poolDesc        = describe("pool_addresses", "Addresses of a pool that are used, by a tunnel or a bridge, or free.", "pool", "state")
	expiryDesc      = describe("certificate_expiry_timestamp_seconds", "When our certificate, a CA's or a CRL ends. The kind is own, ca or crl.", "kind", "name")
	renewByDesc     = describe("certificate_renew_by_timestamp_seconds", "30 days before that, or a fifth of its lifetime if that is less.", "kind", "name")
	inOrderDesc     = describe("in_order", "1 if it is converged, or would be but for road warriors on their bridges.")
	bridgedDesc     = describe("bridged_sas", "SAs of an earlier pluto that are still in the kernel.")
	closedDesc      = describe("closed_selectors", "Selectors that an edit of the config has left closed, with no connection behind them.")
	driftDesc       = describe("drift", "SAs or policies that pluto believes in and the kernel lacks.", "kind")
	problemDesc     = describe("problem", "1 for a mechanism that doesn't work as it should.", "code")
	xfrmDesc        = describe("xfrm_errors_total", "Packets that the kernel's IPsec has dropped in this network namespace.", "reason")
)

type boardCollector struct{ board *Board }

func (c boardCollector) Describe(out chan<- *prometheus.Desc) {
	for _, desc := range []*prometheus.Desc{
		infoDesc, stateDesc, liveDesc, readyDesc, convergedDesc, connectionsDesc, bytesDesc, bridgedDesc, driftDesc, problemDesc, xfrmDesc,
		upDesc, changeDesc, wantedDesc, leakingDesc, connectionDesc, inOrderDesc, closedDesc, failedDesc, failingDesc, poolDesc, expiryDesc, renewByDesc,
	} {
		out <- desc
	}
}

func (c boardCollector) Collect(out chan<- prometheus.Metric) {
	gauge := func(desc *prometheus.Desc, value float64, labels ...string) {
		out <- prometheus.MustNewConstMetric(desc, prometheus.GaugeValue, value, labels...)
	}
	counter := func(desc *prometheus.Desc, value uint64, labels ...string) {
		out <- prometheus.MustNewConstMetric(desc, prometheus.CounterValue, float64(value), labels...)
	}
	s := c.board.Shared()
	gauge(infoDesc, 1, s.Version, status.Text(s.Pluto.Version), s.Preserve)
	gauge(liveDesc, truth(s.Live.OK))
	gauge(readyDesc, truth(s.Ready.OK))
	gauge(convergedDesc, truth(s.Converged.OK))
	gauge(inOrderDesc, truth(c.board.inOrder()))
	gauge(bridgedDesc, float64(s.BridgedSAs))
	gauge(closedDesc, float64(len(s.Closed)))
	for _, state := range status.States {
		gauge(stateDesc, truth(s.State == state), string(state))
	}
	connections, drift, problems := map[status.ConnectionState]float64{}, map[string]float64{}, map[status.ProblemCode]float64{}
	for _, conn := range s.Connections {
		connections[conn.State]++
		counter(bytesDesc, conn.InBytes, conn.Name, "in")
		counter(bytesDesc, conn.OutBytes, conn.Name, "out")
		gauge(upDesc, truth(conn.Up), conn.Name)
		gauge(changeDesc, float64(conn.UpChanged.Unix()), conn.Name)
		gauge(wantedDesc, truth(conn.Wanted && !conn.AwaitsPeer), conn.Name)
		counter(failedDesc, conn.Failures, conn.Name)
		gauge(failingDesc, truth(!conn.Up && !conn.Template && conn.HasFailedOfLate(time.Now())), conn.Name)
		gauge(leakingDesc, truth(conn.Leaking), conn.Name)
		gauge(connectionDesc, 1, conn.Name, string(conn.State), string(conn.Traffic), string(cmp.Or(conn.Reason(), "none")))
	}
	for _, pool := range s.Pools {
		gauge(poolDesc, float64(pool.Used), pool.Range, "used")
		gauge(poolDesc, float64(pool.Free), pool.Range, "free")
	}
	for _, certificate := range s.Certificates {
		gauge(expiryDesc, float64(certificate.Expires.Unix()), string(certificate.Kind), certificate.Name)
		gauge(renewByDesc, float64(certificate.RenewBy.Unix()), string(certificate.Kind), certificate.Name)
	}
	for _, state := range status.ConnectionStates {
		gauge(connectionsDesc, connections[state], string(state))
	}
	for _, d := range s.Drift {
		drift[d.Kind]++
	}
	gauge(driftDesc, drift["sa"], "sa")
	gauge(driftDesc, drift["policy"], "policy")
	for _, p := range s.Problems {
		problems[p.Code] = 1
	}
	for _, code := range status.ProblemCodes {
		gauge(problemDesc, problems[code], string(code))
	}
	for reason, count := range c.board.Metrics.XFRMErrors() {
		counter(xfrmDesc, count, reason)
	}
}

func truth(b bool) float64 {
	if b {
		return 1
	}
	return 0
}
