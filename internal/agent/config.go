package agent

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"maps"
	"net"
	"os"
	"os/user"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"go.yaml.in/yaml/v3"

	"caserver/internal/pki"
)

const (
	maxConfigSize = 1 << 20
	// minPassword is the shortest that keytool accepts.
	minPassword = 6
)

// Config is the content of the agent's config file.
type Config struct {
	Certificates []Output           `yaml:"certificates"`
	Services     map[string]Control `yaml:"services"`
	// KubeletCertDir is the kubelet's --cert-dir, where the running process does not show it.
	KubeletCertDir string `yaml:"kubelet_cert_dir"`
}

// An Output maps a profile to files.
type Output struct {
	Profile     string `yaml:"profile"`
	Certificate string `yaml:"certificate"`
	Key         string `yaml:"key"`
	CA          string `yaml:"ca"`
	// CRL is DER if the name ends in .der, and else PEM.
	CRL          string `yaml:"crl"`
	Keystore     string `yaml:"keystore"`
	Truststore   string `yaml:"truststore"`
	PasswordFile string `yaml:"password_file"`
	// Owner is USER, or USER:GROUP to let that group read the key.
	Owner string `yaml:"owner"`
	// Service names who reads the files. Reload is short for a service that has only that command.
	Service string `yaml:"service"`
	Reload  string `yaml:"reload"`
}

// A Control says how to make a service read its files again, and how to tell that it works.
type Control struct {
	// Reload interrupts nothing, so it needs no lease. Where there are both, Restart is for changes of trust.
	Reload  string `yaml:"reload"`
	Restart string `yaml:"restart"`
	// Address is the HOST:PORT at which the service speaks TLS.
	Address string `yaml:"address"`
	// Health is a command that succeeds while the service is healthy.
	Health string `yaml:"health"`
}

// LoadConfig reads a config file. Relative paths in it start at its folder.
func LoadConfig(path string) (Config, error) {
	path, err := filepath.Abs(path)
	if err != nil {
		return Config{}, err
	}
	open, err := os.Open(path)
	if err != nil {
		return Config{}, err
	}
	defer open.Close()
	data, err := io.ReadAll(io.LimitReader(open, maxConfigSize+1))
	if err != nil {
		return Config{}, err
	}
	config, err := parseConfig(data, filepath.Dir(path))
	if err != nil {
		return Config{}, fmt.Errorf("%s: %w", path, err)
	}
	return config, nil
}

var unknownField = regexp.MustCompile(`field (.*) not found in type agent\.\w+`)

func parseConfig(data []byte, dir string) (config Config, err error) {
	if len(data) > maxConfigSize {
		return config, errors.New("it is larger than 1 MiB, so it is not the agent's config file")
	}
	text := pki.Text(data)
	if strings.TrimSpace(text) == "" {
		return config, errors.New("it is empty; restore it, or leave out --config")
	}
	decoder := yaml.NewDecoder(strings.NewReader(text))
	decoder.KnownFields(true)
	if err := decoder.Decode(&config); err != nil && err != io.EOF {
		message := strings.Join(strings.Fields(strings.NewReplacer("yaml: ", "", "unmarshal errors:", "").Replace(
			unknownField.ReplaceAllString(err.Error(), `"$1" is not a setting here;`))), " ")
		return config, fmt.Errorf("%s; docs/agent.md describes the file, which is YAML indented with spaces", strings.TrimSuffix(message, ";"))
	}
	for {
		var more any
		if err := decoder.Decode(&more); err == io.EOF {
			err := config.normalise(dir)
			return config, err
		} else if more != nil || err != nil {
			return config, errors.New("it holds more than one YAML document; join them into one")
		}
	}
}

func label(text string) string { return strings.ToLower(strings.TrimSpace(text)) }

func sameLabel(a, b string) bool { return label(a) == label(b) }

// A service's name becomes a file name and a lease.
var serviceName = regexp.MustCompile(`^[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?$`)

func (c *Config) normalise(dir string) error {
	services := map[string]Control{}
	for _, spelling := range slices.Sorted(maps.Keys(c.Services)) {
		name, control := label(spelling), c.Services[spelling]
		if _, twice := services[name]; twice {
			return fmt.Errorf("service %q is described twice; keep one", name)
		}
		if err := control.check(name); err != nil {
			return fmt.Errorf("service %.64q: %w", name, err)
		}
		services[name] = control
	}
	c.Services = services
	resolve(&c.KubeletCertDir, dir)

	writers := map[string]string{}
	for i := range c.Certificates {
		output := &c.Certificates[i]
		err := output.normalise(dir)
		if err == nil {
			err = output.reservePaths(writers)
		}
		if err == nil {
			err = c.attach(output)
		}
		if err != nil {
			return fmt.Errorf("entry %d of certificates: %w", i+1, err)
		}
	}
	for _, name := range slices.Sorted(maps.Keys(services)) {
		if !isBuiltIn(name) && !slices.ContainsFunc(c.Certificates, func(o Output) bool { return o.Service == name }) {
			return fmt.Errorf("no certificate names service %q, and it is none of %s", name, builtInNames())
		}
	}
	return nil
}

func (c Control) check(name string) error {
	if !serviceName.MatchString(name) {
		return errors.New("a name has up to 63 letters, digits and hyphens")
	}
	if c.Address != "" {
		_, port, err := net.SplitHostPort(c.Address)
		if number, _ := strconv.ParseUint(port, 10, 64); err != nil || number == 0 || number > 65535 {
			return fmt.Errorf("address %.80q is not HOST:PORT", c.Address)
		}
	}
	if !isBuiltIn(name) && c.Reload == "" && c.Restart == "" {
		return errors.New("give a reload or a restart command; for a program that watches its files, reload: \"true\"")
	}
	return nil
}

// attach ties an output to its service, making one for a bare reload command.
func (c *Config) attach(output *Output) error {
	_, described := c.Services[output.Service]
	switch {
	case output.Reload != "" && output.Service != "":
		return fmt.Errorf("it has both service and reload; move the command under services.%s", output.Service)
	case output.Reload != "":
		output.Service = output.Profile
		for n := 2; isBuiltIn(output.Service) || c.Services[output.Service] != (Control{}); n++ {
			output.Service = fmt.Sprintf("%s-%d", output.Profile, n)
		}
		c.Services[output.Service] = Control{Reload: output.Reload}
	case output.Service != "" && !described && !isBuiltIn(output.Service):
		return fmt.Errorf("service %.64q is not described under services", output.Service)
	}
	return nil
}

func resolve(path *string, dir string) {
	if *path = strings.TrimSpace(*path); filepath.IsAbs(*path) {
		*path = filepath.Clean(*path)
	} else if *path != "" {
		*path = filepath.Join(dir, *path)
	}
}

func (o *Output) normalise(dir string) error {
	o.Profile, o.Service, o.Owner = label(o.Profile), label(o.Service), strings.TrimSpace(o.Owner)
	for _, path := range []*string{&o.Certificate, &o.Key, &o.CA, &o.CRL, &o.Keystore, &o.Truststore, &o.PasswordFile} {
		resolve(path, dir)
	}
	switch stores := o.Keystore != "" || o.Truststore != ""; {
	case !serviceName.MatchString(o.Profile):
		return errors.New("profile must name one of the node's profiles; caserver profile list shows them")
	case o.Profile == identityProfile:
		return errors.New("profile node is the agent's own credential, and is not for other programs; define a profile for this node's role")
	case (o.Certificate == "") != (o.Key == ""):
		return errors.New("certificate and key go together; give the same path for both to get one file")
	case o.Certificate == "" && o.Keystore == "":
		return errors.New("give certificate and key, or keystore")
	case stores && o.PasswordFile == "":
		return errors.New("a PKCS#12 store needs password_file")
	case !stores && o.PasswordFile != "":
		return errors.New("password_file is for keystore and truststore; a PEM key is not encrypted")
	}
	return nil
}

// reservePaths records the output's files in writers, and refuses two uses of one file, which would overwrite each
// other at every pass. Outputs may share trust files and a password file.
func (o *Output) reservePaths(writers map[string]string) error {
	uses := [][2]string{{o.Key, "key of " + o.Profile}, {o.Keystore, "keystore of " + o.Profile}}
	if o.Certificate != o.Key {
		uses = append(uses, [2]string{o.Certificate, "certificate of " + o.Profile})
	}
	exclusive := len(uses)
	for i, entry := range append(uses, [][2]string{{o.CA, "ca"}, {o.CRL, "crl"}, {o.Truststore, "truststore"}, {o.PasswordFile, "password_file"}}...) {
		path, use := entry[0], entry[1]
		shareable := i >= exclusive && writers[path] == use
		if other, taken := writers[path]; taken && path != "" && !shareable {
			return fmt.Errorf("%s is both the %s and the %s; give each its own file", path, other, use)
		}
		writers[path] = use
	}
	return nil
}

// password is read at each pass, so a new one takes effect without a restart of the agent.
func (o *Output) password() (string, error) {
	if o.PasswordFile == "" {
		return "", nil
	}
	data, err := os.ReadFile(o.PasswordFile)
	if err != nil {
		return "", fmt.Errorf("password_file: %w", err)
	}
	password := strings.TrimRight(pki.Text(data), "\r\n")
	unprintable := strings.ContainsFunc(password, func(r rune) bool { return r < ' ' || r > '~' })
	if len(password) < minPassword || len(password) > 1024 || unprintable {
		return "", fmt.Errorf("%s must hold one line of %d to 1024 printable ASCII characters, as Java needs", o.PasswordFile, minPassword)
	}
	return password, nil
}

func (o *Output) lookUpOwner() (*owner, error) {
	if o.Owner == "" {
		return nil, nil
	}
	userName, groupName, shared := strings.Cut(o.Owner, ":")
	// Numbers need no account, since a container's user often has none on the host.
	uid, gid := userName, cmp.Or(groupName, userName)
	if account, err := user.Lookup(userName); err == nil {
		uid, gid = account.Uid, cmp.Or(groupName, account.Gid)
	}
	if group, err := user.LookupGroup(groupName); err == nil {
		gid = group.Gid
	}
	u, userErr := strconv.ParseUint(uid, 10, 31)
	g, groupErr := strconv.ParseUint(gid, 10, 31)
	emptyGroup := shared && groupName == ""
	if userErr != nil || groupErr != nil || emptyGroup {
		return nil, fmt.Errorf("owner %.64q is unknown on this machine; give USER or USER:GROUP, by name or number", o.Owner)
	}
	return &owner{int(u), int(g), shared}, nil
}
