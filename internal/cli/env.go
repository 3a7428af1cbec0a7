package cli

import (
	"fmt"
	"path/filepath"

	"al.essio.dev/pkg/shellescape"

	"caserver/internal/server"
)

type envCmd struct{}

func (envCmd) Help() string {
	return `The commands of caserver need none of this on the service's machine; curl and your scripts do. The token is the admin's.
Load it into a shell with: eval "$(caserver env)"

	caserver env`
}

func (envCmd) Run(a *app) error {
	if err := a.refuseEmpty("data-dir"); err != nil {
		return err
	}
	url, err := a.readLocal(server.URLFile)
	if err != nil {
		return fmt.Errorf("no service has run on this machine (%w). Start one with: caserver serve", err)
	}
	token, err := a.readLocal(server.AdminTokenFile)
	if err != nil {
		return fmt.Errorf("%w. Run this as the service's user, or make a new token with: caserver recover-admin", err)
	}
	variables := [][2]string{{"CASERVER_URL", url}, {"CASERVER_TOKEN", token}}
	if _, err := a.readLocal(server.TrustFile); err == nil {
		trust, err := filepath.Abs(filepath.Join(a.dataDir(), server.TrustFile))
		if err != nil {
			return err
		}
		variables = append(variables, [2]string{"CASERVER_TRUST", trust})
	}
	for _, variable := range variables {
		if _, err := fmt.Fprintf(a.stdout, "export %s=%s\n", variable[0], shellescape.Quote(variable[1])); err != nil {
			return err
		}
	}
	return nil
}
