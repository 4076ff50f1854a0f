package lab

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/google/go-cmp/cmp"
)

func TestScenariosAreSortedByTheirOwnDeclaration(t *testing.T) {
	const source = `package test
		func TestAtTheTop(t *testing.T)   { withoutESP(t); story(t) }
		func TestInAClosure(t *testing.T) { eachVersion(t, func(t *testing.T, v lab.System) { withoutESP(t) }) }
		func TestInAComment(t *testing.T) { /* withoutESP(t) */ }
		func TestInAHelper(t *testing.T)  { helper(t) }
		func helper(t *testing.T)         { withoutESP(t) }`
	dir := t.TempDir()
	Must(t, os.WriteFile(filepath.Join(dir, "some_test.go"), []byte(source), 0o644))
	native, others, err := sortScenarios(dir)
	Must(t, err)
	want := [][]string{{"TestAtTheTop", "TestInAClosure"}, {"TestInAComment", "TestInAHelper"}}
	if diff := cmp.Diff(want, [][]string{native, others}); diff != "" {
		t.Error(diff)
	}
}
