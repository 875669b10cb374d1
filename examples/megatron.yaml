# A mixture of experts on four nodes: three train with Megatron-Core while the fourth generates the next batch.
# `kubectl nrl rehearse -f examples/megatron.yaml` tries the layout on CPUs first.
apiVersion: nrl.dev/v1alpha1
kind: RLRun
metadata: {name: megatron}
spec:
  model: {name: Qwen/Qwen3-30B-A3B}
  data:
    train: {path: openai/gsm8k, subset: main}
  rewards: [{name: math}]
  training:
    backend: megatron
    parallelism: {tensor: 2, pipeline: 3, expert: 4}
    recomputeActivations: true
    batchSize: 64
  rollout: {tensorParallel: 2, maxNewTokens: 2048, maxStaleness: 1}
  cluster:
    trainer: {replicas: 3, gpus: 8, memory: 512Gi}
    rollout: {gpus: 8, memory: 256Gi}
  storage: {claimName: nrl-workspace}
