package intent

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"hash/crc32"
	"io/fs"
	"os"

	"pluto-supervisor/internal/bounded"
	"pluto-supervisor/internal/jsontext"
	"pluto-supervisor/internal/rundir"
	"pluto-supervisor/state/guard"
)

// The ledger's file is a header line, then one line for each change: a CRC-32 in hex, a space, and JSON.
// The checksum covers the epoch too, so that a line proves by itself that it is of this boot and namespace.
// Nothing is synced, since the page cache outlives any process and the file is void after a reboot.
const (
	ledgerVersion = 2
	headerFormat  = "pluto-supervisor ledger %d %s\n"
)

// A record is one change, which is in the file whole or not at all.
type record struct {
	Drop    []string       `json:"drop,omitempty"`
	Put     []Entry        `json:"put,omitempty"`
	Unset   []uint64       `json:"unset,omitempty"`
	Set     []Setting      `json:"set,omitempty"`
	Globals *storedGlobals `json:"globals,omitempty"`

	Sections []storedSection `json:"sections,omitempty"`
	// Closed replaces all that is left closed under each of its names.
	Closed []storedClosed `json:"closed,omitempty"`
}

type storedSection struct {
	Name     string `json:"name"`
	Settings string `json:"settings,omitempty"`
	Gone     bool   `json:"gone,omitempty"`
}

type storedClosed struct {
	Name    string          `json:"name"`
	Traffic []guard.Traffic `json:"traffic,omitempty"`
}

type storedGlobals struct {
	Globals
	// Settings is for format 1, which stored them all again with each change.
	Settings []Setting `json:"settings,omitempty"`
}

// withFormat1Settings adds a record for the settings that the last of format 1's globals had.
func withFormat1Settings(records []record) []record {
	var last []Setting
	for _, r := range records {
		if r.Globals != nil {
			last = r.Globals.Settings
		}
	}
	if len(last) == 0 {
		return records
	}
	for i := range last {
		last[i].Serial = uint64(i) + 1
	}
	return append(records, record{Set: last})
}

type journal struct {
	path, epoch string
	file        *os.File
	weight      int // of what the file holds, in entries, settings and sections
	// size is the file's, and wholeSize what that was when it was last written whole.
	size, wholeSize int64
	room            room
}

// bloated reports whether the file is mostly what later lines have replaced, given how many of those are in force.
// Bytes count too, since one entry can be far larger than the rest, as that of a template with thousands of peers is.
func (j *journal) bloated(inForce int) bool {
	const slack, slackBytes = 64, 256 << 10
	return j.weight > 2*inForce+slack || j.size > 4*j.wholeSize+slackBytes
}

// disturbed reports whether the file at the path is no longer the one that we wrote, as we wrote it.
func (j *journal) disturbed() bool {
	if j.file == nil {
		return false
	}
	ours, oursErr := j.file.Stat()
	there, thereErr := os.Stat(j.path)
	return oursErr != nil || thereErr != nil || !os.SameFile(ours, there) || there.Size() != j.size
}

func (j *journal) checksum(body []byte) []byte {
	return fmt.Appendf(nil, "%08x", crc32.Update(crc32.ChecksumIEEE([]byte(j.epoch)), crc32.IEEETable, body))
}

func (j *journal) encode(r record) ([]byte, error) {
	body, err := json.Marshal(r.mapText(jsontext.Escape))
	return fmt.Appendf(nil, "%s %s\n", j.checksum(body), body), err
}

// read returns what is readable. If something isn't, it sets the file aside and says so.
// A sound file of our own format stays open for more lines, in case there is no room for another.
func (j *journal) read() ([]record, error) {
	text, err := bounded.State.Read(j.path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	var records []record
	if err == nil {
		records, err = j.parse(text)
	}
	if err == nil && bytes.HasPrefix(text, j.header()) && bytes.HasSuffix(text, []byte("\n")) {
		_ = j.open(len(records), len(text)) // the rewrite that follows says what is wrong
	}
	if err != nil {
		aside := j.path + ".damaged"
		err = errors.Join(fmt.Errorf("the ledger is damaged, and set aside as %s: %w; declare again any connection that is missing", aside, err),
			os.RemoveAll(aside), os.Rename(j.path, aside))
	}
	return withFormat1Settings(records), err
}

func (j *journal) parse(text []byte) ([]record, error) {
	var version int
	var epoch string
	header, _, _ := bytes.Cut(text, []byte("\n"))
	_, headerErr := fmt.Sscanf(string(header)+"\n", headerFormat, &version, &epoch)
	if headerErr == nil && version > ledgerVersion {
		return nil, fmt.Errorf("its format is version %d, and this release reads up to %d", version, ledgerVersion)
	}
	var records []record
	unreadable := 0
	for line := range bytes.Lines(text) {
		line, whole := bytes.CutSuffix(line, []byte("\n"))
		sum, body, _ := bytes.Cut(line, []byte(" "))
		var r record
		switch {
		case bytes.Equal(sum, j.checksum(body)) && json.Unmarshal(body, &r) == nil:
			records = append(records, r.mapText(jsontext.Unescape))
		case headerErr == nil && (bytes.Equal(line, header) || !whole):
			// A last line without its end is a write that was cut short, and that no client was told about.
		default:
			unreadable++
		}
	}
	if unreadable == 0 || headerErr == nil && epoch != j.epoch && len(records) == 0 {
		return records, nil
	}
	return records, fmt.Errorf("%d lines are unreadable, and the other %d are in use", unreadable, len(records))
}

func (j *journal) append(r record) error {
	line, err := j.encode(r)
	if err == nil {
		_, err = j.file.Write(line)
	}
	j.weight += max(1, len(r.Put)+len(r.Set)+len(r.Sections)+len(r.Closed))
	j.size += int64(len(line))
	if err != nil {
		j.closeFile() // it may end in half a line, so only a rewrite will do now
		return err
	}
	j.reserve()
	return nil
}

// rewrite replaces the file with one line for each of records, so that damage to a line loses no more than that.
// If it can't, a file that was open stays so.
func (j *journal) rewrite(records []record) error {
	text, err := j.encodeAll(records)
	if err != nil {
		return err
	}
	j.room.dropBallast()
	if err := rundir.WriteFile(j.path, text, 0o600); err != nil {
		return err
	}
	return j.open(len(records), len(text))
}

// encodeAll gives a whole file.
func (j *journal) encodeAll(records []record) ([]byte, error) {
	text := j.header()
	for _, r := range records {
		line, err := j.encode(r)
		if err != nil {
			return nil, err
		}
		text = append(text, line...)
	}
	return text, nil
}

func (j *journal) header() []byte { return fmt.Appendf(nil, headerFormat, ledgerVersion, j.epoch) }

// open goes on with the file at the path, which has that weight and size.
func (j *journal) open(weight, size int) (err error) {
	j.closeFile()
	if j.file, err = os.OpenFile(j.path, os.O_WRONLY|os.O_APPEND, 0); err != nil {
		return err
	}
	j.weight, j.size, j.wholeSize, j.room.ahead = weight, int64(size), int64(size), 0
	j.reserve()
	return nil
}

func (j *journal) close() {
	j.closeFile()
	j.room.dropBallast()
}

func (j *journal) closeFile() {
	if j.file != nil {
		j.file.Close()
		j.file = nil
	}
}

// mapText returns a copy with f applied to all the text that users chose.
func (r record) mapText(f func(string) string) record {
	each := func(texts []string) (mapped []string) {
		for _, text := range texts {
			mapped = append(mapped, f(text))
		}
		return mapped
	}
	settings := func(all []Setting) (mapped []Setting) {
		for _, s := range all {
			s.Group, s.Args = f(s.Group), each(s.Args)
			mapped = append(mapped, s)
		}
		return mapped
	}
	mapped := record{Drop: each(r.Drop), Unset: r.Unset, Set: settings(r.Set)}
	for _, e := range r.Put {
		e.Name, e.Config, e.Args, e.Aliases = f(e.Name), f(e.Config), each(e.Args), each(e.Aliases)
		mapped.Put = append(mapped.Put, e)
	}
	for _, s := range r.Sections {
		mapped.Sections = append(mapped.Sections, storedSection{f(s.Name), f(s.Settings), s.Gone})
	}
	for _, c := range r.Closed {
		mapped.Closed = append(mapped.Closed, storedClosed{f(c.Name), c.Traffic})
	}
	if r.Globals != nil {
		mapped.Globals = &storedGlobals{r.Globals.Globals, settings(r.Globals.Settings)}
	}
	return mapped
}
