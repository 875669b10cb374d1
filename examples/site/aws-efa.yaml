# p5.48xlarge on EKS, with 8 GPUs and 32 EFA devices a node. The image must add libfabric and aws-ofi-nccl to nrl's.
apiVersion: nrl.dev/v1alpha1
kind: RLProfile
metadata: {name: aws-efa}
spec:
  image: registry.example/nrl-trainer:0.1.0-efa
  cpuImage: registry.example/nrl-trainer:0.1.0-cpu
  gpuPods:
    nodeSelector: {node.kubernetes.io/instance-type: p5.48xlarge}
  rdma:
    resourcesPerGpu: {vpc.amazonaws.com/efa: 4}
  env:
    - {name: FI_PROVIDER, value: efa}
  serviceAccountName: nrl-runs
  storage: {uri: "s3://example-research/nrl"}
  topologyKey: topology.k8s.aws/network-node-layer-3
