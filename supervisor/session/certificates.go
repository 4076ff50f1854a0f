package session

import (
	"context"
	"crypto/sha256"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"pluto-supervisor/health"
	"pluto-supervisor/internal/nss"
	"pluto-supervisor/internal/status"
	"pluto-supervisor/internal/wait"
	"pluto-supervisor/internal/watch"
	"pluto-supervisor/internal/whack"
)

// This file follows pluto's NSS database: when its certificates end, and whether they are still those that pluto has.
// Pluto holds on to a connection's certificate and to the CAs. Once they are replaced, its next authentication fails.

// certificates is nothing to a pluto whose connections have none. Any goroutine may call it.
type certificates struct {
	changed wait.Nudge

	// inUse has the nicknames of the loaded connections, sorted. It has a lock of its own, since a reading takes long.
	inUse struct {
		sync.Mutex
		nicknames []string
	}

	mu    sync.Mutex
	stamp string
	items []nss.Item
	// loaded has the sums of those that this pluto has, by nickname. It is nil before the first reading.
	loaded map[string][sha256.Size]byte
}

func (c *certificates) noteLoaded(conns *whack.Loaded) {
	var list []string
	for _, conn := range conns.Connections {
		if conn.Certificate != "" {
			list = append(list, conn.Certificate)
		}
	}
	slices.Sort(list)
	list = slices.Compact(list)
	c.inUse.Lock()
	defer c.inUse.Unlock()
	if !slices.Equal(list, c.inUse.nicknames) {
		c.inUse.nicknames = list
		c.changed.Send()
	}
}

// outdatedIn has the nicknames of the certificates for whose dates pluto has refused to load a connection.
// They must stay in view, although no connection uses them.
func outdatedIn(connections []status.Connection) (nicknames []string) {
	for _, c := range connections {
		if !c.LastError.Current || c.LastError.Reason != whack.Certificate {
			continue
		}
		if nickname := whack.OutdatedCertificate(c.LastError.Line); nickname != "" {
			nicknames = append(nicknames, nickname)
		}
	}
	return nicknames
}

// followCertificates returns when ctx ends. The clock alone can end a certificate, so it looks again even if nothing changes.
func (s *Session) followCertificates(ctx context.Context) {
	for ctx.Err() == nil {
		s.lookAtCertificates(ctx)
		select {
		case <-ctx.Done():
		case <-s.certificates.changed:
		case <-time.After(wait.UntilPulse(5 * time.Second)):
		}
	}
}

// ReplacedCertificate names one that is no longer in the NSS database as pluto has it, if there is one.
func (t Turn) ReplacedCertificate(ctx context.Context) string { return t.s.lookAtCertificates(ctx) }

func (s *Session) lookAtCertificates(ctx context.Context) (replaced string) {
	c, dir := &s.certificates, strings.TrimPrefix(s.nssDir, "sql:")
	c.inUse.Lock()
	inUse := c.inUse.nicknames
	c.inUse.Unlock()
	outdated := outdatedIn(s.config.Board.Shared().Connections)
	c.mu.Lock()
	defer c.mu.Unlock()

	var err error
	if len(inUse)+len(outdated) == 0 || s.config.Certificates == nil {
		c.stamp, c.items = "", nil
	} else if stamp := watch.Stamp([]string{filepath.Join(dir, "cert9.db")}); stamp != c.stamp {
		var items []nss.Item
		if items, err = s.config.Certificates(ctx, dir); ctx.Err() != nil {
			return ""
		}
		if err == nil {
			c.stamp, c.items = stamp, items
		}
	}
	if err != nil {
		s.config.Report.Problem(status.ProblemExpiry, fmt.Errorf("can't tell when the certificates expire: %w", err))
		return ""
	}

	shown, replaced := c.compare(inUse, outdated)
	s.config.Board.Update(func(f *health.Facts) { f.Certificates = shown })
	s.config.Report.Problem(status.ProblemExpiry, status.Expiring(shown, time.Now()))
	if replaced != "" {
		err = fmt.Errorf("the certificate %q has changed in %s, and pluto has the old one: run %s", replaced, dir, status.Command("reload", status.OwnUnit()))
	}
	s.config.Report.Problem(status.ProblemReplaced, err)
	return replaced
}

// compare returns those that matter to the connections, and the nickname of one that pluto lacks or has in another version.
func (c *certificates) compare(inUse, outdated []string) (shown []status.Certificate, replaced string) {
	if c.stamp == "" {
		return nil, ""
	}
	isFirst, now := c.loaded == nil, map[string][sha256.Size]byte{}
	if isFirst {
		c.loaded = map[string][sha256.Size]byte{}
	}
	for _, item := range c.items {
		isItem := func(nickname string) bool { return status.Text(nickname) == item.Name }
		if item.Kind == status.OwnCertificate && !slices.ContainsFunc(inUse, isItem) {
			if slices.ContainsFunc(outdated, isItem) {
				shown = append(shown, item.Certificate) // pluto doesn't hold it, so it takes a new one without a restart
			}
			continue
		}
		if shown = append(shown, item.Certificate); item.Kind == status.CRL {
			continue // pluto looks those up each time
		}
		// One of ours is loaded along with its connection, whenever that comes.
		if _, isKnown := c.loaded[item.Name]; isFirst || !isKnown && item.Kind == status.OwnCertificate {
			c.loaded[item.Name] = item.Sum
		}
		if now[item.Name] = item.Sum; c.loaded[item.Name] != item.Sum {
			replaced = item.Name
		}
	}
	for nickname := range c.loaded {
		isStored := slices.ContainsFunc(c.items, func(item nss.Item) bool { return item.Name == nickname && item.Kind != status.CRL })
		if _, matters := now[nickname]; !isStored {
			replaced = nickname
		} else if !matters {
			delete(c.loaded, nickname)
		}
	}
	return shown, replaced
}
