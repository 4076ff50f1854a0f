// Command image wraps a root file system in an OCI archive, with no registry and no container runtime.
package main

import (
	"fmt"
	"log"
	"os"
	"os/exec"
	"runtime"
	"strings"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/layout"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
	"github.com/google/go-containerregistry/pkg/v1/types"
)

// referenceOf tags the image with the release, since a tag can't have a version's "+".
func referenceOf(version string) string {
	release, _, _ := strings.Cut(version, "+")
	return "localhost/pluto-supervisor:" + release
}

func main() {
	if len(os.Args) != 4 {
		log.Fatal("usage: image ROOTFS.tar OUTPUT.tar VERSION")
	}
	if err := write(os.Args[1], os.Args[2], os.Args[3]); err != nil {
		log.Fatal(err)
	}
	fmt.Printf("wrote %s as %s\n", referenceOf(os.Args[3]), os.Args[2])
}

func write(rootfs, output, version string) error {
	layer, err := tarball.LayerFromFile(rootfs, tarball.WithMediaType(types.OCILayer))
	if err != nil {
		return err
	}
	image, err := mutate.ConfigFile(mutate.ConfigMediaType(mutate.MediaType(empty.Image, types.OCIManifestSchema1), types.OCIConfigJSON), &v1.ConfigFile{
		OS: "linux", Architecture: runtime.GOARCH, RootFS: v1.RootFS{Type: "layers"},
		Config: v1.Config{
			Entrypoint: []string{"/usr/bin/pluto-supervisor"}, Cmd: []string{"run"}, Env: []string{"PATH=/usr/sbin:/usr/bin"},
			Labels: map[string]string{"org.opencontainers.image.version": version},
		},
	})
	if err != nil {
		return err
	}
	if image, err = mutate.AppendLayers(image, layer); err != nil {
		return err
	}
	dir, err := os.MkdirTemp("", "image")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	path, err := layout.Write(dir, empty.Index)
	if err != nil {
		return err
	}
	reference := referenceOf(version)
	names := map[string]string{"org.opencontainers.image.ref.name": reference, "io.containerd.image.name": reference}
	if err := path.AppendImage(image, layout.WithAnnotations(names)); err != nil {
		return err
	}
	if out, err := exec.Command("tar", "-cf", output, "-C", dir, "oci-layout", "index.json", "blobs").CombinedOutput(); err != nil {
		return fmt.Errorf("tar: %w: %s", err, out)
	}
	return nil
}
