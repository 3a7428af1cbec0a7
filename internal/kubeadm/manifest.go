package kubeadm

import (
	"errors"
	"slices"
	"strings"

	"sigs.k8s.io/yaml"

	"caserver/internal/pki"
)

// flags are the command line of a static pod, without the dashes. They are nil where the tree has no manifest.
type flags map[string]string

func manifestPath(program string) string { return "manifests/" + program + ".yaml" }

func (t *Tree) readManifest(program string) flags {
	if !t.has(manifestPath(program)) {
		return nil
	}
	return load(t, t.Path(manifestPath(program)), parseManifest)
}

func parseManifest(data []byte) (flags, error) {
	pod, err := ParseStaticPod(data)
	if err != nil {
		return nil, err
	}
	found := flags{}
	for i, word := range pod.Args {
		name, isFlag := strings.CutPrefix(word, "--")
		name, value, joined := strings.Cut(name, "=")
		if !joined && i+1 < len(pod.Args) && !strings.HasPrefix(pod.Args[i+1], "-") {
			value = pod.Args[i+1]
		}
		if isFlag {
			found[name] = value
		}
	}
	return found, nil
}

// A StaticPod is what a manifest says of its pod and of the first container, which runs the program.
type StaticPod struct {
	Name, Container string
	// Args is the whole command line.
	Args []string
}

// ParseStaticPod reads a manifest. Its errors never quote the file.
func ParseStaticPod(data []byte) (*StaticPod, error) {
	var pod struct {
		Metadata struct{ Name string }
		Spec     struct {
			Containers []struct {
				Name          string
				Command, Args []string
			}
		}
	}
	if err := yaml.Unmarshal([]byte(pki.Text(data)), &pod); err != nil {
		return nil, errors.New("its YAML is damaged" + nearLine(err))
	}
	if len(pod.Spec.Containers) == 0 {
		return nil, errors.New("it is not the manifest of a pod")
	}
	first := pod.Spec.Containers[0]
	return &StaticPod{pod.Metadata.Name, first.Name, slices.Concat(first.Command, first.Args)}, nil
}

// list splits a flag's value at its commas.
func (f flags) list(name string) []string {
	return strings.FieldsFunc(f[name], func(r rune) bool { return r == ',' || r == ' ' })
}

// hosts returns the hosts of a flag's HTTPS URLs.
func (f flags) hosts(name string) (hosts []string) {
	for _, address := range f.list(name) {
		if host := hostOf(address); host != "" && !strings.HasPrefix(address, "http://") {
			hosts = append(hosts, host)
		}
	}
	return hosts
}
