package pluto

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"pluto-supervisor/internal/bounded"
	"pluto-supervisor/internal/libreswan"
	"pluto-supervisor/internal/status"
)

// ReviewFile rehearses the config that pluto's arguments name, or a file in the place that it is to have. It needs only the
// installation's programs, arguments and directory.
//
// With as, the file stands for the one at that path, among the config's or the secrets. Without, one that the config includes stands
// for itself, and any other for the whole config.
func ReviewFile(ctx context.Context, config Config, file, as string) (Review, error) {
	in := newInstallation(config)
	build, err := in.installed(ctx)
	if err != nil {
		return Review{}, err
	}
	tree := in.disk.own
	files, err := tree.Config(build.Quirks, config.Args)
	if file != "" {
		if tree, err = in.treeWith(ctx, file, as); err == nil {
			files, err = tree.Config(build.Quirks, config.Args)
		}
	}
	if refusal, ok := errors.AsType[*bounded.Refusal](err); ok {
		fault := status.Fault{Kind: status.FaultStart, File: status.Text(refusal.Path), Message: status.Text(refusal.Path + " " + refusal.Reason), Remedy: refusal.Remedy}
		return Review{Config: &libreswan.Config{Root: in.disk.own.Root}, Faults: []status.Fault{fault}}, nil
	}
	if err != nil {
		return Review{}, err
	}
	return in.Review(ctx, files, Depth{Rehearse: true})
}

// treeWith returns the config's tree with the file in its place. For a secrets file it changes pluto's arguments instead.
func (in *installation) treeWith(ctx context.Context, file, as string) (*libreswan.Tree, error) {
	own := in.disk.own
	file, err := filepath.Abs(file)
	if err == nil {
		_, err = bounded.Included.Read(file)
	}
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, fs.ErrPermission) {
		return nil, fmt.Errorf("%w: name a file that can be read", err)
	}
	if info, statErr := os.Stat(file); err != nil && statErr == nil && !info.Mode().IsRegular() {
		return nil, fmt.Errorf("%s is no regular file: name one, or none to check all of the config", file)
	}
	if err != nil {
		return nil, err
	}
	if as == "" && strings.HasSuffix(file, ".secrets") {
		as = file
	}
	if as == "" && own.Has(file) {
		return own, nil
	}
	if as == "" {
		return libreswan.ConfigTree(file), nil
	}

	if as, err = filepath.Abs(as); err != nil {
		return nil, err
	}
	// Past a limit the scan ends early, which is the first thing to mend.
	if tree := own.Replacing(as, file); tree.Has(as) || tree.Check() != nil {
		return tree, nil //nolint:nilerr // the review of the tree reports it
	}
	setup, _ := in.config.Install.ReadSetup(ctx, in.config.Args, own.Root) // the review says what is wrong with the config
	if !libreswan.SecretsTree(setup.Secrets).Replacing(as, file).Has(as) {
		return nil, fmt.Errorf("pluto would not read %s: neither %s nor %s includes such a path: correct --as, or add an include line", as, own.Root, setup.Secrets)
	}
	in.config.Args = append(slices.Clone(in.config.Args), "--secretsfile", file)
	return own, nil
}
