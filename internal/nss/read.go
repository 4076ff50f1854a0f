package nss

import (
	"cmp"
	"context"
	"crypto/sha256"
	"crypto/x509"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"time"

	"pluto-supervisor/internal/proc"
	"pluto-supervisor/internal/status"
)

// This file reads from any NSS database when its certificates and CRLs end.

// mostRead bounds the programs that one reading runs. Ours and the trusted come first, so what is left out are peers' certificates.
const mostRead = 64

// An Item is a certificate that we have the key of, a CA's, or a CRL.
type Item struct {
	status.Certificate
	// Sum tells a certificate from the next under the same nickname.
	Sum [sha256.Size]byte
}

var (
	// rowPattern is a nickname and its trust flags. Those have a u if there is a private key.
	rowPattern     = regexp.MustCompile(`(?m)^(\S.*?) +([a-zA-Z]*,[a-zA-Z]*,[a-zA-Z]*) *$`)
	crlRowPattern  = regexp.MustCompile(`(?m)^(\S.*?) +CRL *$`)
	updatesPattern = regexp.MustCompile(`This Update: (.*)\n\s*Next Update: (.*)\n`)
)

// Read changes nothing in the database, and needs no password.
func Read(ctx context.Context, reaper *proc.Reaper, dir string) ([]Item, error) {
	list := func(program string, args ...string) (string, error) {
		path, err := proc.Find(program)
		if err != nil {
			return "", err
		}
		return reaper.Output(ctx, path, append([]string{"-L", "-d", "sql:" + strings.TrimPrefix(dir, "sql:")}, args...)...)
	}
	table, err := list("certutil")
	if err != nil {
		return nil, fmt.Errorf("listing the certificates in %s: %w", dir, err)
	}
	rows := rowPattern.FindAllStringSubmatch(table, -1)
	slices.SortStableFunc(rows, func(a, b []string) int { return cmp.Compare(rankOf(a[2]), rankOf(b[2])) })

	var items []Item
	read := map[string]bool{}
	for _, row := range rows {
		nickname, flags := row[1], row[2]
		if read[nickname] || len(read) >= mostRead {
			continue
		}
		read[nickname] = true
		text, err := list("certutil", "-a", "-n", nickname)
		if err != nil {
			return nil, fmt.Errorf("reading the certificate %q: %w", nickname, err)
		}
		if item, matters := itemOf(nickname, strings.Contains(flags, "u"), text); matters {
			items = append(items, item)
		}
	}

	table, _ = list("crlutil") // it fails for a database without any
	for _, row := range crlRowPattern.FindAllStringSubmatch(table, mostRead) {
		text, _ := list("crlutil", "-n", row[1]) // and so it does for one whose CA has gone
		if item, ends := crlOf(row[1], text); ends && !slices.Contains(items, item) {
			items = append(items, item)
		}
	}
	return items, ctx.Err()
}

func rankOf(flags string) int {
	return slices.Index([]bool{strings.Contains(flags, "u"), flags != ",,", true}, true)
}

// itemOf goes by the certificate that lasts longest, since a renewal may leave the old one under the same nickname.
func itemOf(nickname string, hasKey bool, text string) (_ Item, matters bool) {
	certificates, err := parseCertificates(nickname, []byte(text))
	if err != nil { // NSS takes some that Go doesn't
		return Item{}, false
	}
	c := slices.MaxFunc(certificates, func(a, b *x509.Certificate) int { return a.NotAfter.Compare(b.NotAfter) })
	kind := status.OwnCertificate
	if c.IsCA {
		kind = status.CACertificate
	}
	return Item{status.NewCertificate(kind, nickname, c.NotBefore, c.NotAfter), sha256.Sum256(c.Raw)}, hasKey || c.IsCA
}

func crlOf(nickname, text string) (_ Item, ends bool) {
	const layout = "Mon Jan 02 15:04:05 2006"
	updates := updatesPattern.FindStringSubmatch(text)
	if updates == nil {
		return Item{}, false
	}
	from, fromErr := time.Parse(layout, strings.TrimSpace(updates[1]))
	until, untilErr := time.Parse(layout, strings.TrimSpace(updates[2]))
	return Item{Certificate: status.NewCertificate(status.CRL, nickname, from, until)}, fromErr == nil && untilErr == nil
}
