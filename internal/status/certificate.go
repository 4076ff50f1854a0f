package status

import (
	"errors"
	"fmt"
	"time"
)

// A Certificate is one of ours, a CA's or a CRL, in pluto's NSS database.
type Certificate struct {
	Kind CertificateKind `json:"kind"`
	// Name is the nickname: for a CRL, that of its CA.
	Name    string    `json:"name"`
	Expires time.Time `json:"expires"`
	// RenewBy is 30 days before that, or a fifth of its lifetime if that is less.
	RenewBy time.Time `json:"renew_by"`
}

// A CertificateKind is what a Certificate is for.
type CertificateKind string

// The kinds.
const (
	OwnCertificate CertificateKind = "own"
	CACertificate  CertificateKind = "ca"
	CRL            CertificateKind = "crl"
)

// NewCertificate takes the period of its validity.
func NewCertificate(kind CertificateKind, name string, from, until time.Time) Certificate {
	const month = 30 * 24 * time.Hour
	return Certificate{kind, Text(name), until, until.Add(-min(month, until.Sub(from)/5))}
}

var certificateWords = map[CertificateKind]struct{ noun, remedy string }{
	OwnCertificate: {"our certificate", "renew it"},
	CACertificate:  {"the CA", "import its successor, or remove it if nobody needs it"},
	CRL:            {"the CRL of", "import or fetch a newer one"},
}

// Expiring describes those that are past their RenewBy, and is nil if there are none.
func Expiring(certificates []Certificate, now time.Time) (err error) {
	for _, c := range certificates {
		if words, ends := certificateWords[c.Kind], "expires"; now.After(c.RenewBy) {
			if now.After(c.Expires) {
				ends = "has expired"
			}
			err = errors.Join(err, fmt.Errorf("%s %q %s on %s: %s", words.noun, c.Name, ends, c.Expires.UTC().Format("2006-01-02 at 15:04 MST"), words.remedy))
		}
	}
	return err
}
