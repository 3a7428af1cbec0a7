# Apply this as well as rbac.yaml only where the cluster's admission in caserver has sign_users.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: caserver:kube-signer:users
rules:
  - apiGroups: [certificates.k8s.io]
    resources: [signers]
    resourceNames: [kubernetes.io/kube-apiserver-client]
    verbs: [sign]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: caserver:kube-signer:users
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "caserver:kube-signer:users"}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: User, name: "caserver:kube-signer"}
