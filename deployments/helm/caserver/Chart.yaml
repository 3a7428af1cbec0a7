apiVersion: v2
name: caserver
description: A certificate authority for Kubernetes and etcd clusters
type: application
version: 0.1.0
appVersion: dev
kubeVersion: ">=1.30.0-0"
