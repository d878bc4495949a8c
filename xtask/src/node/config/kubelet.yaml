apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
volumePluginDir: /run/node/volume-plugins

# The cgroups and sysctls are read-only. With this gate, the kubelet goes on without them.
featureGates: {KubeletInUserNamespace: true}
cgroupsPerQOS: false
enforceNodeAllocatable: []
oomScoreAdj: 0

# The machine's swap, disk and DNS servers are not the node's concern. An image that was collected
# could not be pulled again.
failSwapOn: false
evictionHard: {nodefs.available: 0%, nodefs.inodesFree: 0%, imagefs.available: 0%}
imageGCHighThresholdPercent: 100
resolvConf: ""

clusterDNS: [10.99.0.1]
clusterDomain: cluster.local
makeIPTablesUtilChains: false
# A changed Secret reaches a pod's volume at the next sync. The default is a minute.
syncFrequency: 10s

# The API server has no client certificate, and nothing else can reach the kubelet.
authentication: {anonymous: {enabled: true}, webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
