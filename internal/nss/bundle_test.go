package nss

import (
	"crypto/ed25519"
	"crypto/x509"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"pluto-supervisor/internal/nss/nsstest"
)

// writeSource leaves out a file without content.
func writeSource(t *testing.T, dir, cert, key, ca string) string {
	t.Helper()
	for name, content := range map[string]string{certFile: cert, keyFile: key, caFile: ca} {
		if content == "" {
			continue
		}
		if err := os.WriteFile(filepath.Join(dir, name), []byte(content), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	return dir
}

func names(certificates []*x509.Certificate) (list []string) {
	for _, c := range certificates {
		list = append(list, c.Subject.CommonName)
	}
	return list
}

func TestOnlyTheCAFileIsTrusted(t *testing.T) {
	ours := nsstest.Issue(t, nsstest.Request{Name: "our-root", CA: true})
	theirs := nsstest.Issue(t, nsstest.Request{Name: "their-root", CA: true})
	middle := nsstest.Issue(t, nsstest.Request{Name: "middle", CA: true, Issuer: ours})
	own := nsstest.Issue(t, nsstest.Request{Name: "own", Issuer: middle})
	dir := writeSource(t, t.TempDir(), own.Cert+middle.Cert+ours.Cert, own.Key, "# a comment\n"+theirs.Cert+middle.Cert+theirs.Cert)
	b, err := readBundle(dir, time.Now())
	if err != nil {
		t.Fatal(err)
	}
	have := [][]string{{b.own.Subject.CommonName}, names(b.intermediates), names(b.roots)}
	if diff := cmp.Diff([][]string{{"own"}, {"middle"}, {"their-root"}}, have); diff != "" {
		t.Error(diff)
	}
}

func TestUnfitFilesAreRefused(t *testing.T) {
	root := nsstest.Issue(t, nsstest.Request{Name: "root", CA: true})
	middle := nsstest.Issue(t, nsstest.Request{Name: "middle", CA: true, Issuer: root})
	own := nsstest.Issue(t, nsstest.Request{Name: "own", Issuer: root})
	issue := func(r nsstest.Request) string {
		r.Name, r.Issuer = "own", root
		return nsstest.Issue(t, r).Cert
	}
	for name, c := range map[string]struct{ cert, key, ca, want string }{
		"no key":         {own.Cert, "", root.Cert, "tls.key: no such file"},
		"no CA":          {own.Cert, own.Key, "", "ca.crt: no such file"},
		"no PEM":         {"hello", own.Key, root.Cert, "tls.crt has no certificate"},
		"swapped":        {own.Key, own.Cert, root.Cert, "tls.crt has no certificate"},
		"cut short":      {own.Cert, own.Key, root.Cert + middle.Cert[:200], "ca.crt has a certificate that is damaged"},
		"damaged leaf":   {strings.Replace(own.Cert, "MII", "M!I", 1) + middle.Cert, own.Key, root.Cert, "tls.crt has a certificate that is damaged"},
		"no root":        {own.Cert + root.Cert, own.Key, middle.Cert, "no self-signed CA"},
		"expired":        {issue(nsstest.Request{Shift: -25 * time.Hour}), own.Key, root.Cert, "expired at"},
		"not yet valid":  {issue(nsstest.Request{Shift: 25 * time.Hour}), own.Key, root.Cert, "not valid until"},
		"an Ed25519 key": {issue(nsstest.Request{Signer: ed25519.NewKeyFromSeed(make([]byte, ed25519.SeedSize))}), own.Key, root.Cert, "RSA or ECDSA"},
	} {
		if _, err := readBundle(writeSource(t, t.TempDir(), c.cert, c.key, c.ca), time.Now()); err == nil || !strings.Contains(err.Error(), c.want) {
			t.Errorf("%s: want %q, have %v", name, c.want, err)
		}
	}
}
