apiVersion: v1
kind: Config
current-context: node
contexts:
  - name: node
    context: {cluster: node, user: admin}
clusters:
  - name: node
    cluster:
      server: https://10.99.0.1:6443
      certificate-authority: /run/node/certs/apiserver.crt
users:
  - name: admin
    user: {token: admin}
