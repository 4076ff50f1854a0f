// Package nss makes pluto's NSS database from a directory with a key, a certificate and CAs in PEM.
//
// A database is never edited. Each is built beside the one in use, and takes its place between two plutos. So bad files cost
// nothing, and no old key or withdrawn CA stays behind.
package nss

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"pluto-supervisor/internal/bounded"
	"pluto-supervisor/internal/proc"
	"pluto-supervisor/internal/watch"
)

// Nickname is that of the certificate, for leftcert=.
const Nickname = "gateway"

// digestFile says from which files a database was made. It is written last, so it also shows that the database is whole.
const digestFile = "source.sha256"

// A Database is a directory for pluto's --nssdir, kept like its source. Any goroutine may call it.
type Database struct {
	Source, Dir string
	// Run runs openssl, certutil or pk12util.
	Run func(ctx context.Context, program string, args ...string) error

	mu sync.Mutex
}

// RunWith returns the Run that finds the programs on this host.
func RunWith(reaper *proc.Reaper) func(context.Context, string, ...string) error {
	return func(ctx context.Context, program string, args ...string) error {
		path, err := proc.Find(program)
		if err == nil {
			_, err = reaper.Run(ctx, path, args...)
		}
		return err
	}
}

// Paths lists the source's files.
func (d *Database) Paths() []string {
	return []string{filepath.Join(d.Source, certFile), filepath.Join(d.Source, keyFile), filepath.Join(d.Source, caFile)}
}

// Stamp changes when any of them does.
func (d *Database) Stamp() string { return watch.Stamp(d.Paths()) }

func next(dir string) string { return dir + ".next" }

func digestOf(dir string) string {
	digest, _ := bounded.Note.Read(filepath.Join(dir, digestFile)) // none matches no source
	return string(digest)
}

// Stage builds the next database if the source differs from the one in use, and reports whether one waits for Install.
func (d *Database) Stage(ctx context.Context) (waiting bool, err error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	b, err := readBundle(d.Source, time.Now())
	defer clear(b.key)
	if err == nil && b.digest != digestOf(d.Dir) {
		if b.digest != digestOf(next(d.Dir)) {
			err = d.build(ctx, next(d.Dir), b)
		}
		if err == nil {
			return true, nil
		}
	}
	return false, errors.Join(err, os.RemoveAll(next(d.Dir)))
}

// Install puts the database that waits in place, and reports whether there was one. No pluto may be running.
// If there is none at all, it makes an empty one, so that pluto can start and serve the connections that need no certificate.
func (d *Database) Install(ctx context.Context) (replaced bool, err error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if digestOf(next(d.Dir)) != "" {
		if err := os.RemoveAll(d.Dir); err != nil {
			return false, err
		}
		return true, os.Rename(next(d.Dir), d.Dir)
	}
	if digestOf(d.Dir) != "" {
		return false, nil
	}
	// Left to "ipsec checknss", it might move a database here from Libreswan's old place, and that may hold the only copy of a key.
	return false, d.create(ctx, d.Dir)
}

// Remove deletes the databases that were made for dir, and with them the copies of the key.
func Remove(dir string) error { return errors.Join(os.RemoveAll(next(dir)), os.RemoveAll(dir)) }

func (d *Database) create(ctx context.Context, dir string) error {
	if err := errors.Join(os.RemoveAll(dir), os.Mkdir(dir, 0o700)); err != nil {
		return err
	}
	return d.Run(ctx, "certutil", "-N", "-d", "sql:"+dir, "--empty-password")
}

func (d *Database) build(ctx context.Context, dir string, b bundle) error {
	if err := d.create(ctx, dir); err != nil {
		return err
	}
	// The programs get copies of what was checked, since the source may change under them.
	scratch := filepath.Join(dir, "scratch")
	cert, key, archive := filepath.Join(scratch, certFile), filepath.Join(scratch, keyFile), filepath.Join(scratch, "tls.p12")
	if err := errors.Join(os.Mkdir(scratch, 0o700), os.WriteFile(cert, encode(b.own), 0o600), os.WriteFile(key, b.key, 0o600)); err != nil {
		return err
	}
	// NSS takes a private key only as PKCS #12, which must have a password. It is the directory's mode that protects the key.
	const password = "import"
	if err := d.Run(ctx, "openssl", "pkcs12", "-export", "-in", cert, "-inkey", key, "-passin", "pass:", "-name", Nickname, "-out", archive, "-passout", "pass:"+password); err != nil {
		return fmt.Errorf("pairing %s with %s: %w", keyFile, certFile, err)
	}
	if err := d.Run(ctx, "pk12util", "-i", archive, "-d", "sql:"+dir, "-W", password, "-K", ""); err != nil {
		return err
	}
	for i, authority := range slices.Concat(b.roots, b.intermediates) {
		trust := ",,"
		if isRoot(authority) {
			trust = "CT,,"
		}
		if err := os.WriteFile(cert, encode(authority), 0o600); err != nil {
			return err
		}
		if err := d.Run(ctx, "certutil", "-A", "-d", "sql:"+dir, "-n", fmt.Sprint("ca-", i+1), "-t", trust, "-a", "-i", cert); err != nil {
			return fmt.Errorf("adding the CA %q: %w", authority.Subject.CommonName, err)
		}
	}
	if err := os.RemoveAll(scratch); err != nil {
		return err
	}
	return os.WriteFile(filepath.Join(dir, digestFile), []byte(b.digest), 0o600)
}
