//go:build e2e

package lab

import (
	"archive/tar"
	"bytes"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"os"
	"path"
	"path/filepath"
	"regexp"
	"runtime"
	"strconv"
	"strings"

	"caserver/test/e2e/harness"
)

// An image has one layer, and is written in the format of docker save.
type image struct {
	lab    *Lab
	layer  bytes.Buffer
	files  *tar.Writer
	config struct {
		User                 string
		Env, Entrypoint, Cmd []string
	}
}

func (l *Lab) newImage() *image {
	i := &image{lab: l}
	i.files = tar.NewWriter(&i.layer)
	return i
}

func (i *image) add(archive *tar.Writer, header tar.Header, content []byte) {
	header.Name, header.Size = strings.TrimPrefix(header.Name, "/"), int64(len(content))
	harness.Check(i.lab.t, archive.WriteHeader(&header))
	_, err := archive.Write(content)
	harness.Check(i.lab.t, err)
}

// copy adds a file of the machine, or what a folder holds.
func (i *image) copy(source, target string, owner int) {
	t := i.lab.t
	info, err := os.Stat(source)
	harness.Check(t, err)
	if !info.IsDir() {
		i.add(i.files, tar.Header{Name: target, Mode: int64(info.Mode().Perm()), Uid: owner, Gid: owner}, harness.ReadFile(t, source))
		return
	}
	entries, err := os.ReadDir(source)
	harness.Check(t, err)
	for _, entry := range entries {
		name := path.Join(target, entry.Name())
		if info, _ := entry.Info(); entry.IsDir() {
			i.add(i.files, tar.Header{Name: name + "/", Typeflag: tar.TypeDir, Mode: int64(info.Mode().Perm()), Uid: owner, Gid: owner}, nil)
		}
		i.copy(filepath.Join(source, entry.Name()), name, owner)
	}
}

// save returns the archive's path.
func (i *image) save(name string) string {
	l := i.lab
	harness.Check(l.t, i.files.Close())
	config, _ := json.Marshal(map[string]any{
		"architecture": runtime.GOARCH, "os": "linux", "config": i.config,
		"rootfs": map[string]any{"type": "layers", "diff_ids": []string{fmt.Sprintf("sha256:%x", sha256.Sum256(i.layer.Bytes()))}},
	})
	manifest, _ := json.Marshal([]map[string]any{{"Config": "config.json", "RepoTags": []string{name}, "Layers": []string{"layer.tar"}}})
	file, err := os.Create(l.shared(fmt.Sprintf("image-%d.tar", len(l.images))))
	harness.Check(l.t, err)
	defer file.Close()
	archive := tar.NewWriter(file)
	for name, content := range map[string][]byte{"manifest.json": manifest, "config.json": config, "layer.tar": i.layer.Bytes()} {
		i.add(archive, tar.Header{Name: name, Mode: 0o644}, content)
	}
	harness.Check(l.t, archive.Close())
	l.images[name] = file.Name()
	return file.Name()
}

// programImage holds one program and the C library, which conda-forge's builds load.
func (l *Lab) programImage(name, program, source string) string {
	if archive, built := l.images[name]; built {
		return archive
	}
	i := l.newImage()
	i.config.Env, i.config.Entrypoint = []string{"PATH=/usr/local/bin"}, []string{program}
	i.copy(source, "/usr/local/bin/"+program, 0)
	if program == "pause" {
		i.copy(source, "/pause", 0)
	}
	for _, library := range regexp.MustCompile(`/\S+`).FindAllString(harness.Run(l.t, "ldd", harness.Program(l.t, "kubelet")), -1) {
		i.copy(library, library, 0)
	}
	return i.save(name)
}

// PullCaserver gives the host the image that the last stage of deployments/Dockerfile describes. The stage before
// it, which needs a container engine, is replaced by the lab's own static build.
func (h *Host) PullCaserver(name string) {
	l, t := h.lab, h.lab.t
	t.Helper()
	built := t.TempDir()
	for _, dir := range []string{"out/bin", "out/state", "etc/ssl/certs"} {
		harness.Check(t, os.MkdirAll(filepath.Join(built, dir), 0o755))
	}
	harness.Check(t, os.Mkdir(built+"/out/state/caserver", 0o700))
	harness.Run(t, "cp", l.shared("caserver"), l.shared("kube-signer"), built+"/out/bin")
	harness.Run(t, "cp", "/etc/ssl/certs/ca-certificates.crt", built+"/etc/ssl/certs")

	_, stage, found := strings.Cut(string(harness.ReadFile(t, harness.RepositoryPath("deployments/Dockerfile"))), "\nFROM scratch\n")
	if !found {
		t.Fatal("the Dockerfile's last stage must start from scratch")
	}
	i := l.newImage()
	for line := range strings.Lines(stage) {
		switch instruction, rest, _ := strings.Cut(strings.TrimSpace(line), " "); instruction {
		case "COPY":
			words, owner := strings.Fields(rest), 0
			if match := regexp.MustCompile(`--chown=(\d+)`).FindStringSubmatch(rest); match != nil {
				owner, _ = strconv.Atoi(match[1])
			}
			source, target := words[len(words)-2], words[len(words)-1]
			if !strings.HasSuffix(source, "/") && strings.HasSuffix(target, "/") {
				target += path.Base(source)
			}
			i.copy(filepath.Join(built, source), target, owner)
		case "ENV":
			i.config.Env = append(i.config.Env, rest)
		case "USER":
			i.config.User = rest
		case "ENTRYPOINT":
			harness.Check(t, json.Unmarshal([]byte(rest), &i.config.Entrypoint))
		case "CMD":
			harness.Check(t, json.Unmarshal([]byte(rest), &i.config.Cmd))
		case "EXPOSE", "#", "":
		default:
			t.Fatalf("the lab cannot follow this line of the Dockerfile: %s", line)
		}
	}
	h.importImage(i.save(name))
}
