package whack_test

import (
	"net/netip"
	"testing"

	"github.com/google/go-cmp/cmp"

	"pluto-supervisor/internal/whack"
	"pluto-supervisor/internal/whack/whacktest"
)

func TestEachWayToEndAPeerIsRead(t *testing.T) {
	eachBuild(t, func(t *testing.T, b *whacktest.Build) {
		dismissals := map[string]whack.Dismissal{
			"--name @alice --deleteid":  {ID: "@alice"},
			"--name alice --deleteuser": {User: "alice"},
			"--crash 198.18.0.2":        {Addr: netip.MustParseAddr("198.18.0.2")},
			"--crash 2001:db8::1":       {Addr: netip.MustParseAddr("2001:db8::1")},
			"--name c --delete":         {},
			"--deletestate 1":           {},
		}
		for command, want := range dismissals {
			if have := parse(t, b, b.Whack(command)).Dismissal(); have != want {
				t.Errorf("%s reads as %+v, want %+v", command, have, want)
			}
		}
		if !b.Version.AtLeast(5, 0) {
			return
		}
		for option, want := range map[string]whack.Op{
			"--delete-ike": whack.DeleteSAs, "--delete-child": whack.DeleteSAs, "--down-ike": whack.Down, "--down-child": whack.Down,
			"--rekey-ike": 0, "--rekey-child": 0,
		} {
			if r := parse(t, b, b.Calibrating(option)); r.Ops != want {
				t.Errorf("%s reads as %v, want %v", option, r.Ops, want)
			}
		}
	})
}

func TestIdentitiesStayThePeersOwn(t *testing.T) {
	const counters = `, type=ESP, add_time=1, inBytes=0, outBytes=0, maxBytes=2^63B`
	reply := whack.Reply(`006 #2: "c"` + counters + `, id='@b'` + "\n" +
		`006 #4: "pool"[1] 192.0.2.2` + counters + `, id='CN=alice, O=x', lease=10.2.200.1/32` + "\n" +
		`006 #6: "pool"[2] 192.0.2.3, username=bob` + counters + `, lease=10.2.200.2/32` + "\n" +
		`006 #8: "pool"[3] 192.0.2.4` + counters + `, id='@x", username=bob, type=ESP, id='@b'` + "\n" +
		`006 #10: "pool"[4] 192.0.2.5` + counters + `, id='@carol'` + "\n" +
		`006 #12: "pool"[5] 192.0.2.6, username=mallory` + "\n" + `006 #10: "pool", username=bob` + counters + "\n")
	want := map[int]whack.Identity{10: {}, 12: {}, 2: {ID: "@b"}, 4: {ID: "CN=alice, O=x"}, 6: {User: "bob"}, 8: {ID: `@x", username=bob, type=ESP, id='@b`}}
	if diff := cmp.Diff(want, whack.ParseIdentities(reply)); diff != "" {
		t.Error(diff)
	}
	if !(whack.Identity{ID: `@n\303\251\n\0011`}).HasID("@né\n\x011") {
		t.Error("an identity with escapes is not the one without")
	}
}
