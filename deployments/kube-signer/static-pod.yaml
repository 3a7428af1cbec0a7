# kube-signer as a static pod, in place of deployments/systemd/kube-signer.service. Set the image and the
# two variables, and copy it to /etc/kubernetes/manifests on each control-plane node.
apiVersion: v1
kind: Pod
metadata:
  name: kube-signer
  namespace: kube-system
  labels: {component: kube-signer, tier: control-plane}
spec:
  # It must run before the cluster has a pod network.
  hostNetwork: true
  priorityClassName: system-node-critical
  automountServiceAccountToken: false
  enableServiceLinks: false
  securityContext:
    # The agent's files are root's.
    runAsUser: 0
    seccompProfile: {type: RuntimeDefault}
  containers:
    - name: kube-signer
      image: caserver:dev
      command:
        - kube-signer
        - --kubeconfig=/etc/kubernetes/kube-signer.conf
        - --trust=/etc/kubernetes/caserver/trust.pem
        - --token-file=/etc/kubernetes/caserver/kube-signer.token
      env:
        - {name: CASERVER_URL, value: "https://ca.example.com:8443"}
        - {name: CASERVER_CLUSTER, value: prod}
      livenessProbe:
        httpGet: {host: 127.0.0.1, port: 8444, path: /healthz}
      readinessProbe:
        httpGet: {host: 127.0.0.1, port: 8444, path: /readyz}
      resources:
        requests: {cpu: 20m, memory: 64Mi}
      securityContext:
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities: {drop: [ALL]}
      # A folder, because a mounted file would not show its replacement.
      volumeMounts:
        - {name: kubernetes, mountPath: /etc/kubernetes, readOnly: true}
        - {name: nothing, mountPath: /etc/kubernetes/pki, readOnly: true}
  volumes:
    - {name: kubernetes, hostPath: {path: /etc/kubernetes, type: Directory}}
    - {name: nothing, emptyDir: {}}
