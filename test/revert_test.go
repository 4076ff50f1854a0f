package test

import (
	"slices"
	"testing"
	"time"

	"pluto-supervisor/internal/status"
	"pluto-supervisor/test/lab"
)

// These scenarios wait for a reload's tunnels, and take back the edits that the peer doesn't agree to.

func TestAnEditThatFailsItsWaitIsTakenBackOnlyIfThatIsAskedFor(t *testing.T) {
	eachVersion(t, func(t *testing.T, v lab.System) {
		p := newPair(t, v)
		config := func(good, bad string) string { return p.apart("good", 0, "esp="+good) + p.apart("bad", 1, "esp="+bad) }
		p.b.Write(configPath, config("aes_gcm256,aes_gcm128", "aes_gcm256"))
		p.a.Write(configPath, started(config("aes_gcm256", "aes_gcm256")))
		p.start("--claim-timeout", "20s")
		flows := []*lab.Flow{p.flow(0), p.flow(1)}
		p.a.settled()

		edited := started(config("aes_gcm128", "aes_gcm128"))
		p.a.Write(configPath, edited)
		// The long wait outlasts the claim timeout.
		result, code := p.a.tryReload("--revert", "--wait", sized(12*time.Second, 25*time.Second).String())
		if code != 1 || len(result.Failed) != 1 || result.Failed[0].Name != "bad" || !slices.Equal(result.Reverted, []string{"bad"}) {
			t.Fatalf("have exit code %d and %+v", code, result)
		}
		wantText(t, result.Failed[0].Message, "no common proposal")
		for _, then := range []func(){func() {}, p.a.crash} {
			then()
			p.a.awaitRest()
			p.a.awaitPending("bad", "taken back")
			listed := p.a.whack("--status")
			wantText(t, listed, `"good":   ESP algorithms: AES_GCM_16_128`, `"bad":   ESP algorithms: AES_GCM_16_256`)
			survived(t, flows...)
		}
		if p.a.Read(configPath) != edited {
			t.Error("the file has been changed")
		}
		if !*long {
			return
		}

		wantFailure(t, p.a.Try("pluto-supervisor", "reload", "--wait", "5s"), "failed   bad")
		wantText(t, p.a.whack("--status"), `"bad":   ESP algorithms: AES_GCM_16_128`)
		p.a.Write(configPath, started(config("aes_gcm128", "aes_gcm256")))
		p.a.Run("pluto-supervisor", "reload", "--wait", "60s", "--revert")
		if c := connection(p.a.status(), "bad"); c.State != status.Up {
			t.Errorf("the wait has ended with %+v", c)
		}
		survived(t, flows...)
	})
}

func TestARevertBringsBackASubnetAndAName(t *testing.T) {
	longOnly(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		p := newPair(t, v)
		config := p.apart("mistyped", 0) + p.apart("old-name", 1, "esp=aes_gcm256")
		p.b.Write(configPath, config)
		p.a.Write(configPath, started(config))
		p.start()
		interrupted, carried := p.flow(0), p.flow(1)
		before := p.a.settled()

		p.a.Write(configPath, started(p.apart("mistyped", 0, "rightsubnet=10.99.0.0/24")+p.apart("new-name", 1, "esp=aes_gcm128")))
		result, code := p.a.tryReload("--revert", "--wait", "10s")
		if code != 1 || !slices.Equal(result.Reverted, []string{"mistyped", "new-name", "old-name"}) || len(result.Lost) > 0 {
			t.Fatalf("have exit code %d and %+v", code, result)
		}
		p.a.handedOver(before)
		survived(t, carried)
		sealed(t, interrupted)
		interrupted.Begin()
		if closed := p.a.status().Closed; len(closed) > 0 {
			t.Errorf("the edit has left closed %v", closed)
		}
	})
}
