# What kube-signer may do, as the user that `caserver agent --kube-signer` makes a certificate for.
# That agent creates whichever of these objects are missing.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: caserver:kube-signer
rules:
  - apiGroups: [certificates.k8s.io]
    resources: [certificatesigningrequests]
    verbs: [list, watch]
  - apiGroups: [certificates.k8s.io]
    resources: [certificatesigningrequests/status, certificatesigningrequests/approval]
    verbs: [update]
  - apiGroups: [certificates.k8s.io]
    resources: [signers]
    resourceNames: [kubernetes.io/kube-apiserver-client-kubelet, kubernetes.io/kubelet-serving]
    verbs: [sign]
  - apiGroups: [certificates.k8s.io]
    resources: [signers]
    resourceNames: [kubernetes.io/kubelet-serving]
    verbs: [approve]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: caserver:kube-signer
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "caserver:kube-signer"}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: User, name: "caserver:kube-signer"}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: caserver:kube-signer
  namespace: kube-public
rules:
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [cluster-info]
    verbs: [get, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: caserver:kube-signer
  namespace: kube-public
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: "caserver:kube-signer"}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: User, name: "caserver:kube-signer"}
---
# Events about objects that have no namespace live in "default".
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: caserver:kube-signer
  namespace: default
rules:
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: caserver:kube-signer
  namespace: default
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: "caserver:kube-signer"}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: User, name: "caserver:kube-signer"}
