package main

import (
	"bufio"
	"strings"
	"testing"
)

type writes []string

func (w *writes) Write(p []byte) (int, error) {
	*w = append(*w, string(p))
	return len(p), nil
}

func TestLinesAreJoinedAndNeverSplit(t *testing.T) {
	var have writes
	out := wholeLines{bufio.NewWriterSize(&have, 16)}
	for _, line := range []string{"one\n", "two\n", "a third one\n", "one that is too long\n", "last\n"} {
		_, _ = out.Write([]byte(line))
	}
	if _ = out.Flush(); strings.Join(have, "|") != "one\ntwo\n|a third one\n|one that is too long\n|last\n" {
		t.Errorf("have %q", have)
	}
}
