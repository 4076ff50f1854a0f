package whack

import "testing"

func TestOnlyPlutosOwnWordsGiveALineItsSeverity(t *testing.T) {
	const login = `"t"[1] 192.0.2.2 #5: responder established IKE SA; authenticated peer using authby=secret and ID_FQDN `
	for line, want := range map[string]Severity{
		"| a key":                                        Debugging,
		"Mar  3 10:11:12.123456: | a key":                Debugging,
		"2031-03-03T10:11:12Z: | a key":                  Debugging,
		`addconn: | "c" #1: a key`:                       Debugging,
		`"c" #1: | a key`:                                Debugging,
		`FATAL ERROR: "c" #1: audit log failed`:          Error,
		`FATAL: ASSERTION FAILED: "c" #1: x`:             Error,
		`ABORT: ASSERTION FAILED: x`:                     Error,
		`/usr/libexec/ipsec/pluto: FATAL ERROR: NSS`:     Error,
		`"FATAL" #1: initiating IKEv2 connection`:        Notable,
		login + `'@a: | b'`:                              Notable,
		login + `'@FATAL ERROR: warning: x'`:             Notable,
		`"c" #1: Peer ID '@ SA proposals (' is unknown`:  Notable,
		`packet from 192.0.2.9:500: no match for a: | b`: Notable,
	} {
		if have := (&Severities{started: true}).Of(line); have != want || IsFatal(line) != (want == Error) {
			t.Errorf("%s: have %d, fatal: %v; want %d", line, have, IsFatal(line), want)
		}
	}
}

func TestAPeerCannotPassItsLineOffAsASecret(t *testing.T) {
	const ofPeer = `"c" #1: Peer ID '@" line 1: x' mismatched` + "\n"
	const want = ofPeer + `"/etc/it's.secrets" line 2: (left out, since it may quote a secret)`
	if have := WithoutSecrets(ofPeer + `"/etc/it's.secrets" line 2: bad key " line 3: sesame`); have != want {
		t.Errorf("have %s", have)
	}
}
