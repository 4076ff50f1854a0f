package lab

import (
	"flag"
	"fmt"
	"go/ast"
	"go/parser"
	"go/token"
	"path/filepath"
	"slices"
	"strings"
	"time"
)

var split = flag.Bool("split", false, "run the scenarios that declare "+declaration+" natively, if this machine can, and the others in the guest")

const (
	// declaration is the function that a scenario calls to be run natively.
	declaration = "withoutESP"
	// trial is the scenario that uses all that the native ones need of a kernel.
	trial = "TestHostsHaveWhatNativeScenariosNeed"
	// Native scenarios do little but wait.
	nativeParallel = "-test.parallel=16"
)

// inTwoPasses runs each scenario once: natively if it says so and the trial passes there, and otherwise in the guest.
func (r runner) inTwoPasses() (int, error) {
	native, others, err := sortScenarios(".")
	if err != nil {
		return 0, err
	}
	if !slices.Contains(native, trial) {
		return 0, fmt.Errorf("-split needs a scenario %s that calls %s", trial, declaration)
	}
	cmd, err := r.nativeCommand("-test.run=^"+trial+"$", "-test.skip=", "-test.v=false", "-test.count=1", "-patience=30s", "-log-lines=10")
	if err != nil {
		return 0, err
	}
	if said, err := cmd.CombinedOutput(); err != nil {
		// The margin keeps the trial's failure from being read as that of a scenario.
		margin := strings.ReplaceAll("\n"+strings.TrimSpace(string(said)), "\n", "\n| ")
		fmt.Printf("lab: this machine can't run scenarios natively (%v), so all run in the guest:%s\n", err, margin)
		return r.inGuest()
	}
	began := time.Now()
	nativeCode, err := r.natively(alsoSkip(others), nativeParallel)
	if err != nil {
		return 0, err
	}
	fmt.Println("lab: the native pass took", time.Since(began).Round(time.Second))
	guestCode, err := r.inGuest(alsoSkip(native))
	if nativeCode != 0 {
		fmt.Println("lab: the native pass has failed")
		return nativeCode, err
	}
	return guestCode, err
}

// alsoSkip is a flag that adds those tests to what -skip leaves out.
func alsoSkip(tests []string) string {
	pattern := "^(" + strings.Join(tests, "|") + ")$"
	if given := flag.Lookup("test.skip").Value.String(); given != "" {
		pattern += "|" + given
	}
	return "-test.skip=" + pattern
}

// sortScenarios lists the tests in dir that call the declaration, and those that don't.
func sortScenarios(dir string) (native, others []string, err error) {
	paths, err := filepath.Glob(filepath.Join(dir, "*_test.go"))
	if err != nil {
		return nil, nil, err
	}
	for _, path := range paths {
		file, err := parser.ParseFile(token.NewFileSet(), path, nil, parser.SkipObjectResolution)
		if err != nil {
			return nil, nil, err
		}
		for _, decl := range file.Decls {
			f, ok := decl.(*ast.FuncDecl)
			if !ok || f.Recv != nil || !strings.HasPrefix(f.Name.Name, "Test") {
				continue
			}
			if calls(f, declaration) {
				native = append(native, f.Name.Name)
			} else {
				others = append(others, f.Name.Name)
			}
		}
	}
	return native, others, nil
}

func calls(f *ast.FuncDecl, name string) bool {
	for node := range ast.Preorder(f) {
		if call, ok := node.(*ast.CallExpr); ok {
			if callee, ok := call.Fun.(*ast.Ident); ok && callee.Name == name {
				return true
			}
		}
	}
	return false
}
