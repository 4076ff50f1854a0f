package nss

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"testing"

	"pluto-supervisor/internal/nss/nsstest"
)

// A bench is a Database whose programs are only counted. TestCertDirReachesPlutoAndItsPeer runs the real ones.
type bench struct {
	*Database
	t       *testing.T
	root    *nsstest.Identity
	runs    int
	failing string
}

func newBench(t *testing.T) *bench {
	b := &bench{t: t, root: nsstest.Issue(t, nsstest.Request{Name: "root", CA: true})}
	b.Database = &Database{Source: t.TempDir(), Dir: filepath.Join(t.TempDir(), "nss"), Run: func(_ context.Context, program string, _ ...string) error {
		b.runs++
		if program == b.failing {
			return errors.New("it fails")
		}
		return nil
	}}
	return b
}

func (b *bench) rotate() {
	own := nsstest.Issue(b.t, nsstest.Request{Name: "own", Issuer: b.root})
	writeSource(b.t, b.Source, own.Cert, own.Key, b.root.Cert)
}

// start does what comes before a pluto, and returns the digest of the database that it would get.
func (b *bench) start(wantStageError, wantReplaced bool) string {
	b.t.Helper()
	if _, err := b.Stage(b.t.Context()); (err != nil) != wantStageError {
		b.t.Fatalf("staging: %v", err)
	}
	if replaced, err := b.Install(b.t.Context()); err != nil || replaced != wantReplaced {
		b.t.Fatalf("installing: %v, %v", replaced, err)
	}
	return digestOf(b.Dir)
}

func TestARecoveryWithTheSameFilesRunsNoProgram(t *testing.T) {
	b := newBench(t)
	b.rotate()
	first := b.start(false, true)
	b.runs = 0
	if b.start(false, false) != first || b.runs > 0 {
		t.Errorf("the database has changed, or %d programs ran", b.runs)
	}
	if entries, err := os.ReadDir(b.Dir); err != nil || len(entries) != 1 {
		t.Errorf("want no scratch files, have %v, %v", entries, err)
	}
}

func TestStagingLeavesTheDatabaseInUseAlone(t *testing.T) {
	b := newBench(t)
	b.rotate()
	first := b.start(false, true)
	b.rotate()
	if waiting, err := b.Stage(t.Context()); !waiting || err != nil || digestOf(b.Dir) != first {
		t.Fatalf("waiting: %v, %v; or the database in use has changed", waiting, err)
	}
	b.runs = 0
	if b.start(false, true) == first || b.runs > 0 {
		t.Errorf("the staged database was not used; %d programs ran", b.runs)
	}
}

func TestAFailedImportKeepsTheLastDatabase(t *testing.T) {
	for _, program := range []string{"certutil", "openssl", "pk12util"} {
		b := newBench(t)
		b.rotate()
		first := b.start(false, true)
		b.rotate()
		b.failing = program
		if b.start(true, false) != first {
			t.Errorf("a failure of %s has cost the database", program)
		}
		if _, err := os.Stat(next(b.Dir)); err == nil {
			t.Errorf("a failure of %s has left a copy of the key", program)
		}
	}
}

func TestWithoutFilesPlutoGetsAnEmptyDatabase(t *testing.T) {
	b := newBench(t)
	b.start(true, false)
	if info, err := os.Stat(b.Dir); err != nil || info.Mode().Perm() != 0o700 || b.runs != 1 {
		t.Errorf("want a private directory and one certutil, have %v, %v and %d programs", info, err, b.runs)
	}
	b.rotate()
	b.start(false, true)
}
