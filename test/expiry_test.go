package test

import (
	"slices"
	"syscall"
	"testing"
	"time"

	"pluto-supervisor/internal/nss/nsstest"
	"pluto-supervisor/internal/status"
	"pluto-supervisor/test/lab"
)

// These scenarios have certificates in an ordinary NSS database, which only certutil and its kin change.

// makeCA puts a CA with its key in the gateway's database. Left to itself, certutil takes a serial number from the clock.
const makeCA = `cd /var/lib/ipsec/nss; head -c 64 /dev/urandom >/run/noise
	new() { certutil -S -d sql:. -z /run/noise -k ec -q nistp256 "$@" >/dev/null 2>&1; }
	printf 'y\n\nn\n' | new -n ca -s CN=ca -x -t CT,, -m 1 -v 120 -2
`

func TestCertificatesNearTheirEnd(t *testing.T) {
	withoutESP(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		p := newPair(t, v)
		g := p.a
		g.borrowOpenSSL()
		// Ours has four hours left of its two days. The CRL has ended.
		g.Shell(makeCA + `printf 'update=20200101000000Z\nnextupdate=20200201000000Z\n' | crlutil -G -d sql:. -n ca >/dev/null`)
		g.importByHand(nsstest.Issue(t, nsstest.Request{Name: "a", Shift: -20 * time.Hour}))
		g.Write(configPath, p.section("c", "authby=ecdsa", "leftcert=gateway", "leftid=CN=a"))
		g.supervise()
		s := g.awaitStatus("the problem", func(s status.Status) bool { return hasProblem(s, status.ProblemExpiry) })
		crl := status.Certificate{Kind: status.CRL, Name: "ca", Expires: time.Date(2020, 2, 1, 0, 0, 0, 0, time.UTC)}
		if len(s.Certificates) != 3 || !slices.ContainsFunc(s.Certificates, func(c status.Certificate) bool { return c.Kind == crl.Kind && c.Expires.Equal(crl.Expires) }) {
			t.Errorf("have %+v", s.Certificates)
		}
		for _, text := range []string{g.Run("pluto-supervisor", "status"), g.Try("pluto-supervisor", "doctor").Output} {
			wantText(t, text, `our certificate "gateway" expires`, `the CRL of "ca" has expired`)
			wantNoText(t, text, `the CA "ca"`)
		}
		wantText(t, g.metrics(), `certificate_expiry_timestamp_seconds{kind="own",name="gateway"}`, `certificate_renew_by_timestamp_seconds{kind="ca",name="ca"}`)
	})
}

// Pluto refuses such a connection, and that must not end the alert for its certificate.
func TestACertificatePastItsEnd(t *testing.T) {
	withoutESP(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		p := newPair(t, v)
		g := p.a
		g.borrowOpenSSL()
		g.importByHand(nsstest.Issue(t, nsstest.Request{Name: "a", Shift: -48 * time.Hour}))
		g.Write(configPath, p.section("c", "authby=ecdsa", "leftcert=gateway", "leftid=CN=a"))
		wantAlert := func(flags ...string) {
			g.supervise(flags...)
			g.awaitStatus("the problem", func(s status.Status) bool { return hasProblem(s, status.ProblemExpiry) })
			wantText(t, g.Run("pluto-supervisor", "status"), `our certificate "gateway" has expired`)
			wantText(t, g.metrics(), `certificate_expiry_timestamp_seconds{kind="own",name="gateway"}`)
		}
		wantAlert("--no-repair")
		g.daemon.Stop(syscall.SIGTERM)
		wantAlert()

		g.Run("certutil", "-F", "-d", "sql:/var/lib/ipsec/nss", "-n", "gateway")
		g.importByHand(nsstest.Issue(t, nsstest.Request{Name: "a"}))
		g.Run("pluto-supervisor", "reload")
		g.await("converged")
		g.awaitNoProblem()
		if s := g.status(); s.Restarts != 0 {
			t.Errorf("pluto was restarted %d times for a certificate that it never had", s.Restarts)
		}
	})
}

func TestAReloadTakesAReplacedCertificate(t *testing.T) {
	onVersion(t, lab.V5, func(t *testing.T, v lab.System) {
		p := newPair(t, v)
		p.a.Shell(makeCA + "new -n a -s CN=a -c ca -t u,u,u -m 2 -v 12; new -n b -s CN=b -c ca -t u,u,u -m 3 -v 12")
		for _, file := range []string{"/var/lib/ipsec/nss/cert9.db", "/var/lib/ipsec/nss/key4.db"} {
			p.b.Write(file, p.a.Read(file))
		}
		p.b.Shell("certutil -F -d sql:/var/lib/ipsec/nss -n a")
		lines := p.subnets(0, "authby=ecdsa", "leftid=CN=a", "rightid=CN=b")
		p.b.Write(configPath, p.section("c", append(lines, "rightcert=b")...))
		p.a.Write(configPath, p.section("c", append(lines, "leftcert=a", "auto=start")...))
		p.start().a.awaitStatus("the certificates", func(s status.Status) bool { return len(s.Certificates) == 2 })
		p.survives("a reload", []*lab.Flow{p.flow(0)}, func() {
			p.a.Shell(`cd /var/lib/ipsec/nss; certutil -F -d sql:. -n a
				certutil -S -d sql:. -z /run/noise -k ec -q nistp256 -n a -s CN=a -c ca -t u,u,u -m 4 -v 24 >/dev/null 2>&1`)
			p.a.awaitStatus("the problem", func(s status.Status) bool { return hasProblem(s, status.ProblemReplaced) })
			wantText(t, p.a.Run("pluto-supervisor", "reload", "--wait", "60s"), `the certificate "a" has changed`)
		})
		p.a.awaitNoProblem()
		wantNoText(t, p.a.Run("pluto-supervisor", "reload"), "restarted")
	})
}
