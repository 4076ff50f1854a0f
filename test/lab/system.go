package lab

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"syscall"

	"golang.org/x/sys/unix"
)

// A System is a root file system that hosts can be made from.
type System struct {
	Name string
	root string
}

// The systems of the guest. Those with a Libreswan are named for its version.
var (
	Debian4 = System{"4.10", "/lab/roots/bookworm"}
	Debian5 = System{"5.2", "/"}

	StrongSwan6 = System{"strongSwan-6.0", "/lab/roots/strongswan"}
	StrongSwan5 = System{"strongSwan-5.9", "/lab/roots/strongswan5"}

	// Trees are the builds that treesVariable names.
	Trees = mountTrees()

	// V4 and V5 are the versions that scenarios run on: a tree with that major version, or else Debian's build.
	V4       = treeOr(Debian4, `^4\.`)
	V5       = treeOr(Debian5, `^[5-9]\.`)
	Versions = []System{V4, V5}
)

const (
	// treesVariable lists directories, with colons between them, that each hold the result of "make install PREFIX=/usr DESTDIR=...".
	treesVariable = "LAB_LIBRESWAN"

	packedTrees = "trees"
	plutoPath   = "/usr/libexec/ipsec/pluto"
)

func treeOr(debian System, versionPattern string) System {
	for _, tree := range Trees {
		if regexp.MustCompile(versionPattern).MatchString(tree.Name) {
			return tree
		}
	}
	return debian
}

// packTrees copies the trees to where the guest finds them.
func packTrees(files string) error {
	for i, tree := range filepath.SplitList(os.Getenv(treesVariable)) {
		if _, err := os.Stat(tree + plutoPath); err != nil {
			return fmt.Errorf("%s: %w: install Libreswan there with PREFIX=/usr", treesVariable, err)
		}
		packed := filepath.Join(files, packedTrees, strconv.Itoa(i))
		if err := os.MkdirAll(packed, 0o755); err != nil {
			return err
		}
		if err := loud(exec.Command("cp", "-a", tree+"/.", packed)).Run(); err != nil {
			return err
		}
	}
	return nil
}

// mountTrees runs before the tests' own variables are set, since those name systems. It ends the program if a tree is of no use.
func mountTrees() (systems []System) {
	if os.Getenv(insideVariable) == "" {
		return nil
	}
	trees, _ := filepath.Glob(filepath.Join(Files, packedTrees, "*")) // the pattern is well formed
	for _, tree := range trees {
		// A build needs the libraries of the Debian that it was made on.
		system, err := mountTree(tree, Debian4)
		if err != nil {
			var laterErr error
			if system, laterErr = mountTree(tree, Debian5); laterErr != nil {
				fmt.Printf("lab: a pluto of %s runs on neither Debian 12 nor 13: %v\n", treesVariable, errors.Join(err, laterErr))
				os.Exit(1)
			}
		}
		systems = append(systems, system)
	}
	return systems
}

// mountTree makes a copy of base in which the tree has taken the place of Libreswan's package.
func mountTree(tree string, base System) (System, error) {
	dir, err := os.MkdirTemp("/lab/hosts", "tree")
	if err != nil {
		return System{}, err
	}
	root, err := mountOverlay(base.root, dir)
	if err != nil {
		return System{}, err
	}
	// In Debian /lib is a link, which a directory of that name in the tree must not replace.
	const install = `rm -r "$2/usr/libexec/ipsec" && tar -c -C "$1" --exclude=./run --exclude=./var . | tar -x --keep-directory-symlink --no-overwrite-dir -C "$2"`
	if said, err := exec.Command("sh", "-c", install, "sh", tree, root).CombinedOutput(); err != nil {
		return System{}, fmt.Errorf("%w: %s", err, said)
	}
	ask := &exec.Cmd{Path: plutoPath, Args: []string{plutoPath, "--version"}, Dir: "/", SysProcAttr: &syscall.SysProcAttr{Chroot: root}}
	said, err := ask.CombinedOutput()
	version := regexp.MustCompile(`\d+\.\d+\S*`).Find(said)
	if err != nil || version == nil {
		return System{}, errors.Join(fmt.Errorf("pluto --version says %q", said), err)
	}
	return System{string(version), root}, nil
}

// mountOverlay makes a writable copy of lower below dir, and returns its path.
func mountOverlay(lower, dir string) (string, error) {
	for _, name := range []string{"upper", "work", "root"} {
		if err := os.MkdirAll(filepath.Join(dir, name), 0o755); err != nil {
			return "", err
		}
	}
	root := filepath.Join(dir, "root")
	return root, unix.Mount("overlay", root, "overlay", 0, fmt.Sprintf("lowerdir=%s,upperdir=%s/upper,workdir=%[2]s/work", lower, dir))
}
