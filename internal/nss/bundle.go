package nss

import (
	"bytes"
	"crypto/sha256"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"time"

	"pluto-supervisor/internal/bounded"
)

// The files are named as in a Kubernetes Secret of the type kubernetes.io/tls.
const (
	certFile = "tls.crt"
	keyFile  = "tls.key"
	caFile   = "ca.crt"
)

// A bundle is what a source directory holds.
type bundle struct {
	own *x509.Certificate
	key []byte
	// roots are what peers' certificates must lead to, and intermediates only help to get there.
	roots, intermediates []*x509.Certificate
	// digest is that of the three files.
	digest string
}

// readBundle refuses what pluto would fail on only later, when the last good certificate has gone.
func readBundle(dir string, now time.Time) (bundle, error) {
	sum := sha256.New()
	chain, chainErr := bounded.Certificate.Read(filepath.Join(dir, certFile))
	key, keyErr := bounded.Certificate.Read(filepath.Join(dir, keyFile))
	authorities, caErr := bounded.Certificate.Read(filepath.Join(dir, caFile))
	if err := errors.Join(chainErr, keyErr, caErr); err != nil {
		return bundle{}, err
	}
	for _, text := range [][]byte{chain, key, authorities} {
		sum.Write(text)
		sum.Write([]byte{0})
	}
	ours, chainErr := parseCertificates(certFile, chain)
	theirs, caErr := parseCertificates(caFile, authorities)
	if err := errors.Join(chainErr, caErr); err != nil {
		return bundle{}, err
	}
	b := bundle{own: ours[0], key: key, digest: fmt.Sprintf("%x", sum.Sum(nil))}
	// Pluto trusts every root in its database, whatever its trust flags. So one that merely ends our own chain stays out.
	for _, c := range slices.Concat(slices.DeleteFunc(ours[1:], isRoot), theirs) {
		switch {
		case slices.ContainsFunc(slices.Concat(b.roots, b.intermediates), c.Equal):
		case isRoot(c):
			b.roots = append(b.roots, c)
		default:
			b.intermediates = append(b.intermediates, c)
		}
	}
	return b, b.check(now)
}

func (b bundle) check(now time.Time) error {
	switch algorithm := b.own.PublicKeyAlgorithm; {
	case algorithm != x509.RSA && algorithm != x509.ECDSA:
		return fmt.Errorf("%s has a key of the type %v: issue one with RSA or ECDSA", certFile, algorithm)
	case now.Before(b.own.NotBefore):
		return fmt.Errorf("%s is not valid until %s", certFile, b.own.NotBefore.Format(time.RFC3339))
	case now.After(b.own.NotAfter):
		return fmt.Errorf("%s expired at %s: renew it", certFile, b.own.NotAfter.Format(time.RFC3339))
	case len(b.roots) == 0:
		return fmt.Errorf("%s has no self-signed CA, and pluto trusts no other: add the root", caFile)
	}
	return nil
}

func isRoot(c *x509.Certificate) bool { return c.IsCA && bytes.Equal(c.RawSubject, c.RawIssuer) }

// parseCertificates returns at least one, or an error.
func parseCertificates(file string, text []byte) (certificates []*x509.Certificate, err error) {
	for block, rest := pem.Decode(text); block != nil; block, rest = pem.Decode(rest) {
		if block.Type != "CERTIFICATE" {
			continue
		}
		c, err := x509.ParseCertificate(block.Bytes)
		if err != nil {
			return nil, fmt.Errorf("%s: %w", file, err)
		}
		certificates = append(certificates, c)
	}
	// The decoder passes over a damaged block, which would make the next one ours, or drop a CA.
	if len(certificates) != bytes.Count(text, []byte("-----BEGIN CERTIFICATE-----")) {
		return nil, fmt.Errorf("%s has a certificate that is damaged or cut short", file)
	}
	if len(certificates) == 0 {
		return nil, fmt.Errorf("%s has no certificate in PEM", file)
	}
	return certificates, nil
}

func encode(c *x509.Certificate) []byte {
	return pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: c.Raw})
}
