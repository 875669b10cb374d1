# H100 nodes with InfiniBand, shared through the RDMA device plugin of NVIDIA's Network Operator.
# The nodes' container runtime needs LimitMEMLOCK=infinity: see docs/profiles.md.
apiVersion: nrl.dev/v1alpha1
kind: RLProfile
metadata: {name: h100-infiniband}
spec:
  gpuPods:
    nodeSelector: {nvidia.com/gpu.product: NVIDIA-H100-80GB-HBM3}
  rdma:
    resources: {rdma/rdma_shared_device_a: 1}
  env:
    - {name: NCCL_IB_HCA, value: mlx5}
    - {name: NCCL_SOCKET_IFNAME, value: eth0}
  modelCache: {claimName: models}
  storage: {claimName: nrl-workspace}
  queue: research
