package pluto

import (
	"cmp"
	"context"
	"errors"
	"sync"

	"pluto-supervisor/internal/libreswan"
	"pluto-supervisor/internal/watch"
)

// This file reads configs from the disk. No pluto of ours does: each gets a copy.

// ErrBeingWritten is for files that may be only half there.
var ErrBeingWritten = errors.New("a process is writing the config, or a file that it includes: let it finish, and try again")

// A disk has the trees that are read again and again. They keep their last reading, so that costs little while the files stay the same.
type disk struct {
	// own is that of pluto's config.
	own *libreswan.Tree

	mu sync.Mutex
	// other is that of the last file but pluto's own from which a client has added a connection.
	other *libreswan.Tree
	// policies is the directory with the files of policy groups, as of the last start.
	policies string
}

func (d *disk) tree(path string) *libreswan.Tree {
	d.mu.Lock()
	defer d.mu.Unlock()
	if path == d.own.Root {
		return d.own
	}
	if d.other == nil || d.other.Root != path {
		d.other = libreswan.ConfigTree(path)
	}
	return d.other
}

func (in *installation) Files(ctx context.Context) (*libreswan.Config, error) {
	build, err := in.installed(ctx)
	if err != nil {
		return nil, err
	}
	for range 3 {
		whole, stamp := awaitWhole(ctx, in.disk.own), in.disk.own.Stamp()
		config, err := in.disk.own.Config(build.Quirks, in.config.Args)
		if err != nil || !whole {
			return config, cmp.Or(err, ctx.Err(), ErrBeingWritten)
		}
		if !watch.BeingWritten(in.disk.own) && in.disk.own.Stamp() == stamp {
			return config, nil
		}
	}
	return nil, ErrBeingWritten
}

func (in *installation) Peek(build *Build, path string) (*libreswan.Config, error) {
	tree := in.disk.tree(path)
	config, err := tree.Config(build.Quirks, in.config.Args)
	if err == nil && watch.BeingWritten(tree) {
		return nil, ErrBeingWritten
	}
	return config, err
}

func (in *installation) Stamp() string { return in.disk.watched().Stamp() }

func (in *installation) AwaitEdit(ctx context.Context, known string) (stamp string, ok bool) {
	return in.awaitChange(ctx, in.disk.watched(), known)
}

func (d *disk) watched() watch.Files { return watch.Join{d.own, groupFiles{d}} }
