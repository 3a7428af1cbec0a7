package agent

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
)

// A process is a running program of Kubernetes or etcd that reads this node's files. Those in containers count.
type process struct {
	program string
	// id is never that of another process, even after a reboot.
	id   string
	args []string
}

// findProcesses reads /proc. A process belongs to the node if its arguments name something under dir.
func findProcesses(dir string) []process {
	boot, _ := os.ReadFile("/proc/sys/kernel/random/boot_id")
	dirs := []string{dir + "/"}
	if resolved, err := filepath.EvalSymlinks(dir); err == nil {
		dirs = append(dirs, resolved+"/")
	}
	entries, _ := os.ReadDir("/proc")
	var found []process
	for _, entry := range entries {
		pid := entry.Name()
		if pid[0] > '9' {
			continue
		}
		p := process{args: readProc(pid, "cmdline", "\x00")}
		if p.program = programOf(p.args[0]); p.program == "" {
			continue
		}
		if p.program == "etcd" {
			p.args = append(p.args, etcdSettings(pid, p)...)
		}
		inDir := func(arg string) bool {
			return slices.ContainsFunc(dirs, func(dir string) bool { return strings.HasPrefix(arg, dir) || strings.Contains(arg, "="+dir) })
		}
		// The start time is field 22, counted from after the name, which may hold spaces.
		stat := readProc(pid, "stat", ")")
		if fields := strings.Fields(stat[len(stat)-1]); slices.ContainsFunc(p.args[1:], inDir) && len(fields) > 19 {
			p.id = pid + "-" + fields[19] + "-" + strings.TrimSpace(string(boot))
			found = append(found, p)
		}
	}
	return found
}

func readProc(pid, name, separator string) []string {
	data, _ := os.ReadFile(filepath.Join("/proc", pid, name))
	return strings.Split(string(data), separator)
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
func etcdSettings(pid string, p process) (flags []string) {
	for _, variable := range readProc(pid, "environ", "\x00") {
		if setting, found := strings.CutPrefix(variable, "ETCD_"); found {
			name, value, _ := strings.Cut(setting, "=")
			flags = append(flags, "--"+strings.ReplaceAll(strings.ToLower(name), "_", "-")+"="+value)
		}
	}
	if path := (process{args: slices.Concat(p.args, flags)}).flag("config-file"); path != "" {
		for line := range strings.Lines(string(file{path: path}.read())) {
			if name, value, found := strings.Cut(line, ":"); found {
				flags = append(flags, "--"+strings.TrimSpace(name)+"="+strings.Trim(value, " \t\r\n\"'"))
			}
		}
	}
	return flags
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

func (a *Agent) running(program string) []process {
	return slices.DeleteFunc(slices.Clone(a.processes), func(p process) bool { return p.program != program })
}
