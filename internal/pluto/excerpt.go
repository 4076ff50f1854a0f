package pluto

import (
	"context"
	"maps"
	"os"

	"pluto-supervisor/internal/libreswan"
	"pluto-supervisor/internal/proc"
)

// This file has addconn read only a part of a long config. Package libreswan says why, and when that is safe.

func isSilent(said string) bool { return len(libreswan.NewComplaints("", said)) == 0 }

// withExcerpt calls use with the path of a config that has these connections, if one can be made.
func (in *installation) withExcerpt(text *libreswan.Text, names []string, use func(path string)) {
	if !text.CanBeExcerpted() {
		return
	}
	// SELinux would not let addconn open a file that is on no file system.
	file, err := os.CreateTemp(in.config.Dir.Private(), "excerpt")
	if err != nil {
		return
	}
	defer file.Close()
	_ = os.Remove(file.Name()) // it is reached by its descriptor, so that nothing is left if we are killed
	if _, err := file.WriteString(text.Excerpt(names)); err == nil {
		use(proc.PathOf(file))
	}
}

// judgeExcerpt returns the autos of the whole config, if Libreswan has taken the last one and now takes what differs, both without a complaint.
func (in *installation) judgeExcerpt(ctx context.Context, text *libreswan.Text, accepted Review) (autos map[string]libreswan.Auto) {
	if accepted.Autos == nil || !accepted.Text.CanBeExcerpted() || !isSilent(accepted.Warnings) {
		return nil
	}
	install, rewritten := in.config.Install, text.Rewritten(accepted.Text)
	in.withExcerpt(text, rewritten, func(path string) {
		verdict := install.Judge(ctx, libreswan.Args{"--config", path})
		if verdict.Refusal != nil || verdict.Failure != nil || !isSilent(verdict.Warnings) {
			return
		}
		if text.HasSameAutos(accepted.Text) {
			autos = accepted.Autos
			return
		}
		fresh, err := install.Autos(ctx, path)
		if err != nil {
			return
		}
		autos = maps.Clone(accepted.Autos)
		maps.DeleteFunc(autos, func(name string, _ libreswan.Auto) bool {
			_, stillThere := text.Sections[name]
			return !stillThere
		})
		for _, name := range rewritten {
			delete(autos, name)
		}
		maps.Copy(autos, fresh)
	})
	return autos
}

func (in *installation) ReadSections(ctx context.Context, build *Build, config string, names []string) (requests [][]byte, said string) {
	in.mu.Lock()
	defer in.mu.Unlock()
	done := false
	if config == in.files.tree.Root {
		in.withExcerpt(in.Text(), names, func(path string) {
			var err error
			requests, said, err = in.recorder(build).Addconn(ctx, path, names...)
			done = err == nil && len(requests) >= len(names) && isSilent(said)
		})
	}
	if done {
		return requests, said
	}
	if err := (&libreswan.Tree{Root: config}).Check(); err != nil {
		return nil, err.Error()
	}
	requests, said, _ = in.recorder(build).Addconn(ctx, config, names...) // what it can't read is missing from the result
	return requests, said
}
