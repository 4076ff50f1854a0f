// Package bugreport gathers all that a bug report needs, as far as it can be had, and keeps keys and secrets out of it.
//
// It needs neither pluto nor the supervisor to answer, and changes nothing on the host.
package bugreport

import (
	"archive/tar"
	"compress/gzip"
	"errors"
	"fmt"
	"io"
	"path"
	"strings"
	"time"
)

// A Report is the files of the archive.
type Report struct {
	// Gaps says what could not be had, and why.
	Gaps []string

	files   []file
	secrets *strings.Replacer
}

type file struct{ name, text string }

// add takes whatever text there is, even beside an error.
func (r *Report) add(name, text string, err error) {
	if err != nil {
		r.Gaps = append(r.Gaps, r.secrets.Replace(fmt.Sprintf("%s: %v", name, err)))
	}
	if text != "" {
		r.files = append(r.files, file{name, text})
	}
}

// WriteArchive writes a gzipped tar file, with all in one directory.
func (r *Report) WriteArchive(out io.Writer, directory string) error {
	zipped := gzip.NewWriter(out)
	archive := tar.NewWriter(zipped)
	files := r.files
	if len(r.Gaps) > 0 {
		files = append(files, file{"left-out.txt", strings.Join(r.Gaps, "\n") + "\n"})
	}
	for _, f := range files {
		text := r.secrets.Replace(f.text)
		header := &tar.Header{Name: path.Join(directory, f.name), Size: int64(len(text)), Mode: 0o600, ModTime: time.Now().Truncate(time.Second)}
		if err := archive.WriteHeader(header); err != nil {
			return err
		}
		if _, err := io.WriteString(archive, text); err != nil {
			return err
		}
	}
	return errors.Join(archive.Close(), zipped.Close())
}
