package whack

import (
	"cmp"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"
)

// A Reason is why a connection has failed. The values are an interface: the status and the metrics have them.
type Reason string

// The reasons.
const (
	Authentication  Reason = "authentication"
	Proposals       Reason = "proposals"
	Selectors       Reason = "selectors"
	Certificate     Reason = "certificate"
	NoAnswer        Reason = "no_answer"
	NoAnswerOn4500  Reason = "no_answer_on_4500"
	NoLocalAddress  Reason = "no_local_address"
	NameNotResolved Reason = "name_not_resolved"
	RejectedAtLoad  Reason = "rejected_at_load"
	KernelRefused   Reason = "kernel_refused"
	PeerRefused     Reason = "peer_refused"
)

// Reasons lists them.
var Reasons = []Reason{
	Authentication, Proposals, Selectors, Certificate, NoAnswer, NoAnswerOn4500, NoLocalAddress, NameNotResolved, RejectedAtLoad, KernelRefused, PeerRefused,
}

// A Failure is a line of pluto's log that says why a connection doesn't work.
type Failure struct {
	Name   string
	Reason Reason
	Line   string
	Time   time.Time

	// serial is that of the state which the line is about, or zero.
	serial int
	// onPort500 is set if the request that has no answer is the first encrypted one, with which a NAT moves the exchange to port 4500.
	// It is the reason if that has not happened.
	onPort500 Reason
}

// IsRefusedByPeer reports whether the peer has answered our IKE_AUTH with AUTHENTICATION_FAILED. StrongSwan with unique=keep does that
// to the right key too, for as long as it has another IKE SA with our identity.
func (f Failure) IsRefusedByPeer() bool {
	_, message := splitSubject(f.Line)
	return strings.HasPrefix(message, "IKE SA authentication request rejected by peer: AUTHENTICATION_FAILED")
}

// IsOfAnotherID reports whether the peer may have sent an identity that the connection doesn't have.
// 5.2 logs a cause before each of its refusals but that one, so there the refusal itself is the failure's line.
func (f Failure) IsOfAnotherID() bool {
	_, message := splitSubject(f.Line)
	isBareRefusal := strings.HasPrefix(message, "responding to IKE_AUTH message") && strings.HasSuffix(message, "AUTHENTICATION_FAILED")
	return isBareRefusal || strings.Contains(message, "mismatched on first found connection")
}

// IsOfALaterChild reports whether it is that of a CREATE_CHILD_SA exchange. Unlike a first Child SA, that has a key exchange to agree on,
// and a peer looks at that before the subnets.
func (f Failure) IsOfALaterChild() bool {
	_, message := splitSubject(f.Line)
	return strings.HasPrefix(message, "CREATE_CHILD_SA ")
}

// NeedsStates reports whether the reason depends on the exchange's port, which 4.x doesn't log.
func (f Failure) NeedsStates() bool { return f.onPort500 != "" }

// With gives the failure its final reason, by a listing from after its time.
func (f Failure) With(states []State) Failure {
	const natTPort = 4500
	if !f.NeedsStates() {
		return f
	}
	f.Reason, f.onPort500 = f.onPort500, ""
	if slices.ContainsFunc(states, func(s State) bool { return s.Serial == f.serial && s.Port == natTPort }) {
		f.Reason = NoAnswerOn4500
	}
	return f
}

// tellingWords are the parts of pluto's messages that give a reason away, in IKEv2 and IKEv1 of Libreswan 4.6 to 5.4. The first that fits counts.
var tellingWords = []struct {
	reason Reason
	words  []string
}{
	{NameNotResolved, []string{"name lookup failed", "without resolved dynamic peer"}},
	{Certificate, []string{"not found in the NSS database", "is expired or not yet valid", "IPsec certificate", "certificate payload rejected",
		"CERT payload bogus", "no certificate matched", "X509: authentication failed"}},
	{RejectedAtLoad, []string{"failed to add connection", "failed to load connection"}},
	{NoLocalAddress, []string{"cannot identify ourselves"}},
	{Authentication, []string{"authentication failed", "AUTHENTICATION_FAILED", "probable authentication failure", "does not match expected '", "Can't authenticate",
		"mismatched on first found connection"}},
	{Proposals, []string{"NO_PROPOSAL_CHOSEN", "no local proposal matches", "no acceptable Oakley Transform", "no acceptable Proposal", "we require PFS"}},
	{Selectors, []string{"TS_UNACCEPTABLE", "compatible Traffic Selectors", "INVALID_ID_INFORMATION", "no connection is known for"}},
	{KernelRefused, []string{"netlink response for Add SA", "Add SA esp", "cannot install kernel policy", "cannot install eroute", "route already in use"}},
	{PeerRefused, []string{"response missing v2SA", "response missing at least one of the Child SA payloads"}},
}

func tellsOfSuccess(message string) bool { return strings.Contains(ownWords(message), "established") }

// reasonIn is empty for a message that gives none.
func reasonIn(message string) Reason {
	if tellsOfSuccess(message) {
		return ""
	}
	for _, telling := range tellingWords {
		if slices.ContainsFunc(telling.words, func(words string) bool { return strings.Contains(message, words) }) {
			return telling.reason
		}
	}
	return ""
}

// ReasonForRefusal sorts pluto's answer to an add that it has rejected.
func ReasonForRefusal(answer string) Reason {
	if reason := reasonIn(answer); reason == Certificate || reason == NameNotResolved {
		return reason
	}
	return RejectedAtLoad
}

var retransmissionPattern = regexp.MustCompile(`retransmi.*; will wait (\d+)`)

// tellsOfSilence doesn't wait for pluto to give up, which takes a minute. Each wait is as long as all before it together.
func tellsOfSilence(message string) bool {
	const enoughSeconds = 4
	if !strings.Contains(message, "retransmi") {
		return false
	}
	if m := retransmissionPattern.FindStringSubmatch(message); m != nil {
		seconds, _ := strconv.Atoi(m[1])
		return seconds >= enoughSeconds
	}
	return strings.Contains(message, "timeout exceeded")
}

// Failures finds the failures in one pluto's log. Pluto says several things about each, of which the first tells the most:
// a certificate that is not trusted goes on as a failed authentication, and a rejected proposal as a request without an answer.
// Its zero value is for a new pluto.
type Failures struct {
	// last has the latest failure of each connection's present attempt.
	last map[string]Failure
}

// Read takes the next line of the log, and reports whether that tells of a new failure.
func (fs *Failures) Read(line string, now time.Time) (Failure, bool) {
	const sameBreath = time.Second
	about, message := splitSubject(line)
	name, serial := about.name, about.serial
	if name == "" {
		return Failure{}, false
	}
	if strings.HasPrefix(message, "initiating ") || tellsOfSuccess(message) {
		delete(fs.last, name)
		return Failure{}, false
	}
	last, failed := fs.last[name]
	f := Failure{Name: name, Reason: reasonIn(message), Line: line, Time: now, serial: serial}
	if serial != 0 { // what such a line quotes is the peer's, and counts only if pluto's words before it tell nothing
		f.Reason = cmp.Or(reasonIn(ownWords(message)), f.Reason)
	}
	switch {
	case f.Reason != "":
		if failed && last.Reason != NoAnswer && now.Sub(last.Time) < sameBreath {
			return Failure{}, false
		}
	case !tellsOfSilence(ownWords(message)), failed && (last.Reason != NoAnswer || last.serial == serial):
		return Failure{}, false
	case strings.Contains(message, "PARENT_I2"), strings.Contains(message, "IKE_AUTH"):
		f.Reason, f.onPort500 = NoAnswer, NoAnswer
	case strings.Contains(message, "MAIN_I3"):
		// In IKEv1 a peer with another pre-shared key can't read that request, and so has nothing to answer.
		f.Reason, f.onPort500 = NoAnswer, Authentication
	default:
		f.Reason = NoAnswer
	}
	fs.note(f)
	return f, true
}

func (fs *Failures) note(f Failure) {
	// Connections that are deleted say nothing more. To forget the others as well costs one repeated failure each.
	const most = 1 << 15
	if fs.last == nil || len(fs.last) > most {
		fs.last = map[string]Failure{}
	}
	fs.last[strings.Clone(f.Name)] = Failure{Reason: f.Reason, Time: f.Time, serial: f.serial}
}
