package whack

import "testing"

func TestOnlyANameOfThePeerIsItsName(t *testing.T) {
	for topology, want := range map[string]string{
		"10.1.0.0/24===192.0.2.1[@a]...192.0.2.2<b.example.test>[@b]===10.2.0.0/24; unrouted;": "b.example.test",
		"192.0.2.1<a.example.test>...192.0.2.2; unrouted;":                                     "",
		"192.0.2.1<192.0.2.1>...192.0.2.2<192.0.2.2>; unrouted;":                               "",
		"192.0.2.1...192.0.2.2<%defaultroute>; unrouted;":                                      "",
		"192.0.2.1...192.0.2.2[CN=<b.example.test>]; unrouted; my_ip=<none>":                   "",
	} {
		var c Connection
		if c.parseTopology(topology); c.Remote.Name != want {
			t.Errorf("%s: have %q", topology, c.Remote.Name)
		}
	}
}
