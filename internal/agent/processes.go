package agent

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/prometheus/procfs"
	"go.yaml.in/yaml/v3"
)

// A process is a running program of Kubernetes or etcd that reads this node's files. Those in containers count.
type process struct {
	program string
	// id is never that of another process, even after a reboot.
	id      string
	started time.Time
	// args also hold the settings that it takes from variables and config files.
	args []string
}

type processList []process

func (list processList) of(program string) processList {
	return slices.DeleteFunc(slices.Clone(list), func(p process) bool { return p.program != program })
}

func (list processList) ids() (ids []string) {
	for _, p := range list {
		ids = append(ids, p.id)
	}
	slices.Sort(ids)
	return ids
}

// findProcesses reads /proc. A process belongs to the node if its arguments name something under dir, and it sees
// the node's own files there.
func findProcesses(dir string) (found processList) {
	boot, _ := os.ReadFile("/proc/sys/kernel/random/boot_id")
	dirs := []string{dir + "/"}
	if resolved, err := filepath.EvalSymlinks(dir); err == nil {
		dirs = append(dirs, resolved+"/")
	}
	all, _ := procfs.AllProcs()
	for _, proc := range all {
		args, _ := proc.CmdLine()
		if len(args) == 0 {
			continue
		}
		p, root := process{program: programOf(args[0]), args: args}, "/proc/"+strconv.Itoa(proc.PID)+"/root"
		switch p.program {
		case "":
			continue
		case "etcd":
			p.args = append(p.args, etcdSettings(proc, p)...)
		case kubeletProgram:
			// Flags come last, since they override the files.
			p.args = slices.Concat(args[:1], kubeletSettings(root, p), args[1:])
		}
		stat, err := proc.Stat()
		if err != nil || !slices.ContainsFunc(p.pathsUnder(dirs), func(path string) bool { return seesNodeFile(root, path) }) {
			continue
		}
		seconds, _ := stat.StartTime()
		p.id = fmt.Sprintf("%d-%d-%s", proc.PID, stat.Starttime, strings.TrimSpace(string(boot)))
		p.started = time.UnixMilli(int64(seconds * 1000))
		found = append(found, p)
	}
	return found
}

func (p process) pathsUnder(dirs []string) (paths []string) {
	for _, arg := range p.args[1:] {
		for part := range strings.SplitSeq(arg, "=") {
			if slices.ContainsFunc(dirs, func(dir string) bool { return strings.HasPrefix(part, dir) }) {
				paths = append(paths, part)
			}
		}
	}
	return paths
}

// seesNodeFile reports whether the process with this root finds the node's own file at a path. The programs of a
// cluster that runs inside a pod have the same arguments as the node's, and only their mounts differ.
func seesNodeFile(root, path string) bool {
	if _, err := os.Stat(root + "/"); os.IsPermission(err) {
		// Without permission to read the process's root, only its arguments can decide.
		return true
	}
	ours, _ := os.Stat(filepath.Dir(path))
	theirs, _ := statUnder(root, filepath.Dir(path))
	if ours == nil || os.SameFile(ours, theirs) {
		return ours != nil
	}
	// A bind mount of a single file still shows the old, unlinked file after the agent has replaced it.
	ourFile, _ := os.Stat(path)
	theirFile, err := statUnder(root, path)
	if err != nil {
		return false
	}
	mounted := theirFile.Sys().(*syscall.Stat_t)
	return os.SameFile(ourFile, theirFile) || mounted.Nlink == 0 && mounted.Dev == ours.Sys().(*syscall.Stat_t).Dev
}

// statUnder follows no link out of a container's root, where an absolute one would lead to the node's own files.
func statUnder(root, path string) (os.FileInfo, error) {
	ours, _ := os.Stat("/")
	if theirs, _ := os.Stat(root + "/"); os.SameFile(ours, theirs) {
		return os.Stat(root + path)
	}
	container, err := os.OpenRoot(root + "/")
	if err != nil {
		return nil, err
	}
	defer container.Close()
	return container.Stat("." + path)
}

// programOf also knows a program with a version after its name, such as etcd-3.6.
func programOf(command string) string {
	name := filepath.Base(command)
	for _, s := range builtIns {
		if version, found := strings.CutPrefix(name, s.program); found && strings.Trim(version, "-v0123456789.") == "" {
			return s.program
		}
	}
	return ""
}

// etcdSettings turns etcd's variables and config file into flags, since a systemd unit often has no others.
func etcdSettings(proc procfs.Proc, p process) (flags []string) {
	variables, _ := proc.Environ()
	for _, variable := range variables {
		if setting, found := strings.CutPrefix(variable, "ETCD_"); found {
			name, value, _ := strings.Cut(setting, "=")
			flags = append(flags, "--"+strings.ReplaceAll(strings.ToLower(name), "_", "-")+"="+value)
		}
	}
	if path := (process{args: slices.Concat(p.args, flags)}).flag("config-file"); path != "" {
		for line := range strings.Lines(string(readSettings(path))) {
			if name, value, found := strings.Cut(line, ":"); found {
				flags = append(flags, "--"+strings.TrimSpace(name)+"="+strings.Trim(value, " \t\r\n\"'"))
			}
		}
	}
	return flags
}

// kubeletFlags names the flag for each field of a kubelet's config file that the agent needs.
var kubeletFlags = [][2]string{
	{"healthzBindAddress", "healthz-bind-address"}, {"healthzPort", "healthz-port"},
	{"containerRuntimeEndpoint", "container-runtime-endpoint"}, {"staticPodPath", "pod-manifest-path"},
}

// kubeletSettings turns the kubelet's config file and its drop-ins into flags.
func kubeletSettings(root string, p process) (flags []string) {
	paths := []string{root + p.flag("config")}
	if dir := p.flag("config-dir"); dir != "" {
		dropIns, _ := filepath.Glob(root + dir + "/*.conf")
		paths = append(paths, dropIns...)
	}
	for _, path := range paths {
		var config map[string]any
		yaml.Unmarshal(readSettings(path), &config)
		for _, names := range kubeletFlags {
			if value := config[names[0]]; value != nil && value != "" {
				flags = append(flags, fmt.Sprintf("--%s=%v", names[1], value))
			}
		}
	}
	return flags
}

// readSettings reads only a plain file of modest size. Any pod can run a program by one of the names that the agent
// looks for, and point it at a pipe or at a file with no end.
func readSettings(path string) []byte {
	info, err := os.Stat(path)
	regular := err == nil && info.Mode().IsRegular()
	if !regular || info.Size() == 0 || info.Size() > maxConfigSize {
		return nil
	}
	return file{path: path}.read()
}

// flag returns the last value of a flag, or "".
func (p process) flag(name string) (value string) {
	for i, arg := range p.args {
		if given, found := strings.CutPrefix(arg, "--"+name+"="); found {
			value = given
		} else if arg == "--"+name && i+1 < len(p.args) {
			value = p.args[i+1]
		}
	}
	return value
}
