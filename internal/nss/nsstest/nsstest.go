// Package nsstest issues certificates for tests.
package nsstest

import (
	"crypto"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"testing"
	"time"
)

// An Identity is a certificate and its key, both in PEM.
type Identity struct {
	Cert, Key string

	parsed *x509.Certificate
	signer crypto.Signer
}

// A Request says what to issue. Without an Issuer it is self-signed, and without a Signer it gets a new ECDSA key.
type Request struct {
	Name   string
	Issuer *Identity
	CA     bool
	Signer crypto.Signer
	// Shift moves its validity, which is otherwise from a day ago until in a day.
	Shift time.Duration
}

// Issue makes a certificate whose common name and DNS name are the request's Name.
func Issue(t testing.TB, r Request) *Identity {
	t.Helper()
	must := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	id := &Identity{signer: r.Signer}
	if id.signer == nil {
		key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
		must(err)
		id.signer = key
	}
	middle := time.Now().Add(r.Shift)
	template := &x509.Certificate{
		Subject: pkix.Name{CommonName: r.Name}, DNSNames: []string{r.Name}, NotBefore: middle.Add(-24 * time.Hour), NotAfter: middle.Add(24 * time.Hour),
		BasicConstraintsValid: true, IsCA: r.CA, KeyUsage: x509.KeyUsageDigitalSignature,
	}
	if r.CA {
		template.KeyUsage = x509.KeyUsageCertSign
	}
	issuer := r.Issuer
	if issuer == nil {
		issuer = &Identity{parsed: template, signer: id.signer}
	}
	cert, err := x509.CreateCertificate(rand.Reader, template, issuer.parsed, id.signer.Public(), issuer.signer)
	must(err)
	id.parsed, err = x509.ParseCertificate(cert)
	must(err)
	key, err := x509.MarshalPKCS8PrivateKey(id.signer)
	must(err)
	id.Cert = string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: cert}))
	id.Key = string(pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: key}))
	return id
}
