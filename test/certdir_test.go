package test

import (
	"crypto/rand"
	"crypto/rsa"
	"fmt"
	"strings"
	"testing"

	"pluto-supervisor/internal/nss/nsstest"
	"pluto-supervisor/internal/status"
	"pluto-supervisor/test/lab"
)

// certified are the lines for a tunnel on which that side has the certificate named gateway.
func certified(side string) []string {
	return []string{"authby=ecdsa", side + "cert=gateway", side + "sendcert=always"}
}

// importByHand gives a stock pluto its identity and CAs, as Libreswan's manual says.
func (g *gateway) importByHand(own *nsstest.Identity, authorities ...*nsstest.Identity) {
	g.t.Helper()
	g.Write("/run/own.pem", own.Cert+own.Key)
	g.Shell(`openssl pkcs12 -export -in /run/own.pem -name gateway -passout pass:lab -out /run/own.p12
		pk12util -i /run/own.p12 -d sql:/var/lib/ipsec/nss -W lab`)
	for i, ca := range authorities {
		g.Write("/run/ca.pem", ca.Cert)
		g.Run("certutil", "-A", "-d", "sql:/var/lib/ipsec/nss", "-n", fmt.Sprint("ca", i), "-t", "CT,,", "-a", "-i", "/run/ca.pem")
	}
}

// awaitAuthentication waits until this stock pluto has accepted a peer's certificate from that CA.
func (g *gateway) awaitAuthentication(ca string) {
	g.t.Helper()
	lab.Eventually(g.t, func() error {
		for line := range strings.Lines(g.daemon.Output()) {
			if strings.Contains(line, "authenticated peer") && strings.Contains(line, "CN="+ca) {
				return nil
			}
		}
		return fmt.Errorf("%s has authenticated nobody by the CA %s", g.Name, ca)
	})
}

// The guest has openssl only beside Libreswan 5.
func TestCertDirReachesPlutoAndItsPeer(t *testing.T) {
	withoutESP(t)
	t.Parallel()
	p := newPair(t, lab.Debian5)
	oldCA := nsstest.Issue(t, nsstest.Request{Name: "old-ca", CA: true})
	newCA := nsstest.Issue(t, nsstest.Request{Name: "new-ca", CA: true})
	first := nsstest.Issue(t, nsstest.Request{Name: "a", Issuer: oldCA})
	second := nsstest.Issue(t, nsstest.Request{Name: "a", Issuer: newCA})
	p.b.importByHand(nsstest.Issue(t, nsstest.Request{Name: "b", Issuer: newCA}), oldCA, newCA)
	p.b.Write(configPath, p.section("c", certified("right")...))
	p.a.Write(configPath, p.section("c", append(certified("left"), "auto=start")...))
	hostDatabase := p.a.Read("/var/lib/ipsec/nss/cert9.db")

	p.start("--cert-dir", "/etc/tls")
	p.a.awaitStatus("the missing files named", func(s status.Status) bool { return hasProblem(s, status.ProblemCertificate) })
	p.a.Write("/etc/tls/ca.crt", oldCA.Cert+newCA.Cert)
	p.a.Write("/etc/tls/tls.key", first.Key)
	p.a.Write("/etc/tls/tls.crt", first.Cert)
	p.b.awaitAuthentication("old-ca")
	p.a.awaitLog(p.a.daemon, "authenticated peer")
	p.a.awaitStatus("no problem", func(s status.Status) bool { return s.Ready.OK && !hasProblem(s, status.ProblemCertificate) })

	// A certificate without its key costs nothing, even over a crash.
	pid := p.a.pluto()
	p.a.Write("/etc/tls/tls.crt", second.Cert)
	p.a.awaitLog(p.a.daemon, "pairing tls.key with tls.crt")
	p.a.wantSamePluto(pid)
	p.a.crash()
	wantText(t, p.a.whack("--listcerts"), "CN=old-ca", "has private key")

	p.a.Write("/etc/tls/ca.crt", newCA.Cert)
	p.a.Write("/etc/tls/tls.key", second.Key)
	p.b.awaitAuthentication("new-ca")
	wantNoText(t, p.a.whack("--listcerts")+p.a.whack("--listcacerts"), "old-ca")

	p.a.whack("--shutdown")
	p.a.daemon.Wait()
	if p.a.Exists("/run/pluto/supervisor.nss") || p.a.Read("/var/lib/ipsec/nss/cert9.db") != hostDatabase {
		t.Error("a copy of the key is left, or the host's own database has changed")
	}
}

func TestCertDirTakesRSAFromAnIntermediateCA(t *testing.T) {
	withoutESP(t)
	t.Parallel()
	p := newPair(t, lab.Debian5)
	root := nsstest.Issue(t, nsstest.Request{Name: "root", CA: true})
	middle := nsstest.Issue(t, nsstest.Request{Name: "middle", CA: true, Issuer: root})
	issue := func(name string) *nsstest.Identity {
		key, err := rsa.GenerateKey(rand.Reader, 2048)
		lab.Must(t, err)
		return nsstest.Issue(t, nsstest.Request{Name: name, Issuer: middle, Signer: key})
	}
	own := issue("a")
	p.a.Write("/etc/tls/tls.crt", own.Cert+middle.Cert)
	p.a.Write("/etc/tls/tls.key", own.Key)
	p.a.Write("/etc/tls/ca.crt", root.Cert)
	p.a.Write(configPath, p.section("c", "authby=", "leftcert=gateway", "leftid=%fromcert", "sendca=issuer", "auto=start"))
	// The peer knows only the root, so it depends on our chain.
	p.b.importByHand(issue("b"), root)
	p.b.Write(configPath, p.section("c", "authby=", "rightcert=gateway", "leftid=CN=a"))
	p.start("--cert-dir", "/etc/tls")
	p.b.awaitAuthentication("middle")
	p.a.awaitLog(p.a.daemon, "authenticated peer")
}
