#!/bin/sh
# Makes a node's kubeadm tree with curl and openssl alone. The CSRs name nothing: the service knows the node.
# Usage: provision.sh CLUSTER_URL API_SERVER_URL DIR [FILE:PROFILE:CA:CA_FILE]...
# CASERVER_TOKEN is the node's enrolment token, and CASERVER_TRUST the file that verifies the service.
set -eu
umask 077
cluster=$1 api_server=$2
cd "$3"
shift 3
mkdir -p pki/etcd

call() {
	path=$1
	shift
	curl -fsS --cacert "$CASERVER_TRUST" -H "Authorization: Bearer $CASERVER_TOKEN" "$@" "$cluster/$path"
}

# kubeconfig FILE CA_FILE moves FILE.crt and FILE.key into FILE.
kubeconfig() {
	cat >"$1" <<-END
		apiVersion: v1
		kind: Config
		clusters: [{name: c, cluster: {server: "$api_server", certificate-authority-data: "$(openssl base64 -A <"$2")"}}]
		users: [{name: u, user: {client-certificate-data: "$(openssl base64 -A <"$1.crt")", client-key-data: "$(openssl base64 -A <"$1.key")"}}]
		contexts: [{name: default, context: {cluster: c, user: u}}]
		current-context: default
	END
	rm "$1.crt" "$1.key"
}

for leaf; do
	IFS=: read -r file profile ca ca_file <<-END
		$leaf
	END
	[ -f "$ca_file" ] || call "cas/$ca/bundle.pem" -o "$ca_file"
	openssl req -new -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj / -keyout "$file.key" |
		call "sign/$profile" --data-binary @- -o "$file.crt"
	case $file in
	*.conf) kubeconfig "$file" "$ca_file" ;;
	pki/apiserver)
		call service-account/sa.key -o pki/sa.key
		call service-account/sa.pub -o pki/sa.pub
		;;
	esac
done
