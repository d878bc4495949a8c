apiVersion: example.com/v1
kind: Valkey
metadata:
  name: cache
spec:
  replicas: 3
  size: 1
  config:
    maxmemory: 256mb
