package whack

import (
	"fmt"
	"strings"
	"testing"
	"time"
)

// The scenario TestEachFailureGivesItsReason has real pluto's words for each reason. These are about the order of lines.
func TestTheLineThatTellsTheMostCounts(t *testing.T) {
	const (
		initiating = `"c" #1: initiating IKEv2 connection`
		rejected   = `"c" #1: ignoring IKE_SA_INIT response containing NO_PROPOSAL_CHOSEN notification`
		waiting    = `"c" #1: IKE_SA_INIT_I: retransmission; will wait 4 seconds for response`
		timeout    = `"c" #1: IKE_SA_INIT_I: 60 second timeout exceeded after 7 retransmits.`
		later      = ""
	)
	for name, tt := range map[string]struct {
		lines []string
		want  string
	}{
		"a lost packet":          {[]string{`"c" #1: retransmitting IKE_SA_INIT request; will wait 0.5 seconds for response`}, ""},
		"silence, once":          {[]string{waiting, later, waiting, later, timeout}, "c no_answer;"},
		"silence, twice":         {[]string{waiting, strings.Replace(waiting, "#1", "#2", 1)}, "c no_answer;c no_answer;"},
		"explained silence":      {[]string{rejected, later, waiting, later, timeout}, "c proposals;"},
		"a late explanation":     {[]string{waiting, rejected}, "c no_answer;c proposals;"},
		"the next attempt":       {[]string{rejected, initiating, waiting}, "c proposals;c no_answer;"},
		"a certificate":          {[]string{`"t"[1] 2001:db8::2 #5: NSS: ERROR: IPsec certificate CN=a invalid`, `"t"[1] 2001:db8::2 #5: authentication failed: x`}, "t certificate;"},
		"the kernel":             {[]string{`ERROR: "c/1x2" #2: netlink response for Add SA esp.1@192.0.2.2: Protocol not supported`}, "c/1x2 kernel_refused;"},
		"the peer's kernel":      {[]string{`"c" #5: IKE_AUTH response missing v2SA, v2TSi or v2TSr: not attempting to setup CHILD SA`}, "c peer_refused;"},
		"a peer blames another":  {[]string{`"c" #1: authentication failed: no PSK found for '@x" #2: y'`}, "c authentication;"},
		"a peer's odd identity":  {[]string{`"c" #1: responder established IKE SA; authenticated peer '@NO_PROPOSAL_CHOSEN'`}, ""},
		"a peer picks a reason":  {[]string{`"c" #1: authentication failed: no PSK found for '@name lookup failed, established'`}, "c authentication;"},
		"a quote of the config":  {[]string{`"c": failed to add connection: left certificate 'none' not found in the NSS database`}, "c certificate;"},
		"a certificate's dates":  {[]string{`"c": failed to add connection: left certificate 'gateway' is expired or not yet valid`}, "c certificate;"},
		"about no connection":    {[]string{`packet from 192.0.2.1:500: sending notification NO_PROPOSAL_CHOSEN`}, ""},
		"an echo of the addconn": {[]string{`addconn: "c": failed to add connection: x`}, ""},
	} {
		var failures Failures
		now, have := time.Now(), ""
		for _, line := range tt.lines {
			if line == later {
				now = now.Add(5 * time.Second)
			}
			if f, failed := failures.Read(line, now); failed {
				have += fmt.Sprintf("%s %s;", f.Name, f.Reason)
			}
		}
		if have != tt.want {
			t.Errorf("%s: have %q; want %q", name, have, tt.want)
		}
	}
}

func TestThePortTellsWhatSilenceMeans(t *testing.T) {
	for given, want := range map[[2]string]Reason{
		{"IKE_AUTH_I", "4500"}: NoAnswerOn4500, {"IKE_AUTH_I", "500"}: NoAnswer, {"IKE_SA_INIT_I", "4500"}: NoAnswer,
		{"STATE_MAIN_I3", "4500"}: NoAnswerOn4500, {"STATE_MAIN_I3", "500"}: Authentication,
	} {
		f, _ := new(Failures).Read(`"c" #7: `+given[0]+": retransmission; will wait 8 seconds for response", time.Now())
		listing := ParseListing(Reply(`#7: "c":` + given[1] + " " + given[0] + " (sent); RETRANSMIT in 3s; idle;\n"))
		if have := f.With(listing.States).Reason; have != want {
			t.Errorf("%v: have %q; want %q", given, have, want)
		}
	}
}
