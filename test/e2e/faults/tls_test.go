//go:build e2e

package faults

import (
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"caserver/test/e2e/harness"
)

// remoteHost is not a loopback address, yet Linux takes a connection to it to the test's own Postgres on 127.0.0.1.
const remoteHost = "0.0.0.0"

// enableTLS gives the server a self-signed certificate for one address, and returns that certificate's file.
func (p *postgres) enableTLS(ip string) string {
	certificate, key := filepath.Join(p.dir, "server.crt"), filepath.Join(p.dir, "server.key")
	harness.Run(p.t, "openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-subj", "/CN=postgres",
		"-addext", "subjectAltName=IP:"+ip, "-out", certificate, "-keyout", key)
	harness.Check(p.t, os.Chmod(key, 0o600))
	p.exec("postgres", "ALTER SYSTEM SET ssl = on")
	p.exec("postgres", "SELECT pg_reload_conf()")
	p.await("SELECT current_setting('ssl')::boolean")
	return certificate
}

func TestARemoteDatabaseIsVerifiedUnlessTheOperatorSaysOtherwise(t *testing.T) {
	t.Parallel()
	p, impostor, keyFile, dir := startPostgres(t), startPostgres(t), newKeyFile(t), t.TempDir()
	_, port, _ := net.SplitHostPort(p.address)
	_, impostorPort, _ := net.SplitHostPort(impostor.address)
	at := func(hosts string) string {
		return fmt.Sprintf("postgres://%s:%s@%s/%s", databaseUser, databasePassword, hosts, databaseName)
	}
	remote, backup := at(remoteHost+":"+port), filepath.Join(dir, "backup")
	keywords := fmt.Sprintf("host=%s port=%s user=%s dbname=%s", remoteHost, port, databaseUser, databaseName)
	caserver := func(url string, args ...string) *exec.Cmd {
		return harness.Command(t, "caserver", append(args, "--data-dir", dir, "--database-url", url, "--master-key-file", keyFile)...)
	}
	list := func(url string, env ...string) *exec.Cmd {
		cmd := caserver(url, "master-key", "list")
		cmd.Env = append(cmd.Env, env...)
		return cmd
	}
	allRefuse := func(remedy string) {
		t.Helper()
		for _, args := range [][]string{{"init"}, {"serve", "--listen", harness.FreeAddress(t)}, {"backup", backup + "2"}, {"restore", backup}, {"recover-admin"}} {
			harness.Refused(t, caserver(remote, args...), remedy)
		}
		harness.Refused(t, list(keywords), remedy)
		_, err := harness.Try(list(remote))
		wantNoDatabaseDetail(t, fmt.Sprint(err))
	}

	harness.Output(t, caserver(at(p.address), "init"))
	harness.Output(t, caserver(remote+"?sslmode=disable", "backup", backup))
	harness.Output(t, list(remote, "PGSSLMODE=prefer"))
	allRefuse("sslmode=disable")

	root := p.enableTLS(remoteHost)
	allRefuse("sslrootcert")
	harness.Output(t, list(remote+"?sslmode=require"))
	harness.Output(t, list(keywords+" sslrootcert="+root))
	harness.Output(t, list(remote, "SSL_CERT_FILE="+root))

	// The first host has no CA, so a connection to it would fail the command.
	both := remoteHost + ":" + impostorPort + "," + remoteHost + ":" + port
	harness.Output(t, list(at(remoteHost+":"+impostorPort+","+p.address)))
	harness.StartServer(t, "--database-url", at(both)+"?sslrootcert="+root, "--master-key-file", keyFile)
	p.await("SELECT coalesce(bool_and(ssl), false) FROM pg_stat_ssl JOIN pg_stat_activity USING (pid) WHERE usename = '" + databaseUser + "'")

	// A trusted certificate must also be for the host.
	harness.Refused(t, list(at(remoteHost+":"+impostorPort)+"?sslrootcert="+impostor.enableTLS("192.0.2.1")), "sslrootcert")
}
