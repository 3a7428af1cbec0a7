package cli

import (
	"fmt"
	"os"
	"slices"
	"time"

	"caserver/internal/duration"
	"caserver/internal/kubeadm"
)

type checkCmd struct {
	Dirs   []string `arg:"" name:"dir" help:"A node's /etc/kubernetes, a copy of it, or its pki folder."`
	Name   []string `placeholder:"NAME" help:"A further name or address at which clients dial the API server."`
	Within string   `placeholder:"DURATION" help:"Count a certificate that ends within this time as a fault."`
}

func (checkCmd) Help() string {
	return `Works offline on any kubeadm tree, and changes nothing. It finds a name that clients dial and the certificate lacks, a wrong usage, subject or CA, a key that does not match, and expiry. Given several nodes' trees it also finds differing service-account keys and CAs, and shared keys. Exits with 0 without a fault, 1 with one, and 2 when it could not check.

	caserver check /etc/kubernetes
	caserver check cp1 cp2 cp3 --name k8s.corp.example --within 30d`
}

func readTrees(dirs []string) (trees []*kubeadm.Tree, err error) {
	var seen []os.FileInfo
	for _, dir := range dirs {
		tree, err := kubeadm.ReadTree(dir)
		if err != nil {
			return nil, err
		}
		if info, err := os.Stat(tree.Path("pki/")); err == nil {
			if slices.ContainsFunc(seen, func(other os.FileInfo) bool { return os.SameFile(info, other) }) {
				return nil, fmt.Errorf("%s is given twice; give each node's folder once", dir)
			}
			seen = append(seen, info)
		}
		trees = append(trees, tree)
	}
	return trees, nil
}

func (c *checkCmd) Run(a *app) error {
	options := kubeadm.CheckOptions{Now: time.Now(), Names: c.Name}
	trees, err := readTrees(c.Dirs)
	if err == nil && c.Within != "" {
		options.Within, err = duration.Parse(c.Within)
	}
	if err != nil {
		return exitError{exitUnknown, err}
	}
	findings := kubeadm.Check(trees, options)
	faults, certificates := 0, 0
	err = table[kubeadm.Finding]{header: "LEVEL CODE FILE DETAIL", row: func(f kubeadm.Finding) []any {
		return []any{when(f.Fault, "fault") + when(!f.Fault, "warning"), f.Code, f.Path, f.Detail}
	}}.print(a, 0, onePage(findings))
	if err != nil {
		return exitError{exitUnknown, err}
	}
	for _, finding := range findings {
		if finding.Fault {
			faults++
		}
	}
	for _, tree := range trees {
		certificates += tree.Certificates()
	}
	summary := fmt.Sprintf("%s and %s in %s of %s", count(faults, "fault"), count(len(findings)-faults, "warning"), count(certificates, "certificate"), count(len(trees), "node"))
	if faults > 0 {
		return fmt.Errorf("found %s", summary)
	}
	a.note("Found %s.", summary)
	return nil
}
