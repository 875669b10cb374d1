# GB200 NVL72: 18 nodes of 4 GPUs share NVLink. It needs NVIDIA's DRA driver, and images built for arm64.
apiVersion: nrl.dev/v1alpha1
kind: RLProfile
metadata: {name: gb200}
spec:
  nodeSelector: {kubernetes.io/arch: arm64}
  tolerations: [{key: kubernetes.io/arch, operator: Exists, effect: NoSchedule}]
  gpuPods:
    nodeSelector: {nvidia.com/gpu.product: NVIDIA-GB200}
  computeDomain: true
  topologyKey: nvidia.com/gpu.clique
  env:
    - {name: NCCL_MNNVL_ENABLE, value: "1"}
  storage: {claimName: nrl-workspace}
