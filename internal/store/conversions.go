package store

import (
	"context"
	"fmt"
	"slices"

	"github.com/jackc/pgx/v5"

	"caserver/internal/ca"
	"caserver/internal/pki"
	"caserver/internal/policy"
)

// conversions are the parts of migrations that SQL cannot do. Each runs after the file with its number.
var conversions = map[int]func(context.Context, pgx.Tx) error{4: normaliseProfiles}

// normaliseProfiles rewrites each profile from the text that its admin typed, which schema 3 stored, to ca.ProfileSettings.
func normaliseProfiles(ctx context.Context, tx pgx.Tx) error {
	// These were the built-in names in schema 3, besides "serving" in the system cluster. No custom profile could have one.
	builtIn := []string{
		"apiserver", "apiserver-kubelet-client", "controller-manager", "scheduler", "admin", "super-admin", "kube-signer", "kubelet",
		"kubelet-serving", "user", "etcd-server", "etcd-peer", "etcd-healthcheck-client", "etcd-client", "front-proxy-client", "node",
	}
	type stored struct {
		ClusterID     int64
		Cluster, Name string
		Spec          struct {
			CA     string      `json:"ca"`
			Usages []pki.Usage `json:"usages"`
			Roles  []string    `json:"roles"`
			Allow  struct {
				CommonNames   []string `json:"common_names"`
				DNSNames      []string `json:"dns_names"`
				IPRanges      []string `json:"ip_ranges"`
				Organizations []string `json:"organizations"`
				URIs          []string `json:"uris"`
			} `json:"allow"`
			Wildcards bool        `json:"wildcards"`
			Approval  ca.Approval `json:"approval"`
			TTL       string      `json:"ttl"`
			MaxTTL    string      `json:"max_ttl"`
		}
	}
	rows, _ := tx.Query(ctx, "SELECT c.id, c.name, p.name, p.spec FROM profiles p JOIN clusters c ON c.id = p.cluster_id")
	profiles, err := pgx.CollectRows(rows, pgx.RowToStructByPos[stored])
	if err != nil {
		return err
	}
	var batch pgx.Batch
	for _, p := range profiles {
		settings, err := policy.ParseProfile(policy.ProfileSpec{
			CA: p.Spec.CA, Usages: p.Spec.Usages, Roles: p.Spec.Roles, Allow: policy.AllowSpec(p.Spec.Allow),
			Wildcards: p.Spec.Wildcards, Approval: p.Spec.Approval, TTL: p.Spec.TTL, MaxTTL: p.Spec.MaxTTL,
		})
		if err != nil {
			return damagedRow(fmt.Sprintf("profile %q of cluster %q", p.Name, p.Cluster))
		}
		settings.Custom = !slices.Contains(builtIn, p.Name) && p.Cluster != ca.SystemCluster
		batch.Queue("UPDATE profiles SET spec = $3 WHERE cluster_id = $1 AND name = $2", p.ClusterID, p.Name, settings)
	}
	return tx.SendBatch(ctx, &batch).Close()
}
