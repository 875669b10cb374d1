# verl's DAPO recipe for Qwen2.5-32B, recipe/dapo/run_dapo_qwen2.5_32b.sh, on 16 nodes of 8 GPUs.
# docs/porting.md maps each setting.
apiVersion: nrl.dev/v1alpha1
kind: RLRun
metadata: {name: dapo-32b}
spec:
  model: {name: Qwen/Qwen2.5-32B}
  algorithm:
    name: dapo
    groupSize: 16
    clip: {low: 0.2, high: 0.28, dual: 10}
    updates: {miniBatchSize: 32}
    filterMetric: math
    roundSize: 1536
    maxRounds: 10
    overlongPenalty: {share: 0.2, factor: 1} # The last 4,096 tokens.
    importanceSampling: none
  data:
    train: {path: BytedTsinghua-SIA/DAPO-Math-17k}
    eval: [{name: aime, path: BytedTsinghua-SIA/AIME-2024, topP: 0.7}]
    maxPromptTokens: 2048
    overlong: truncate-left
  # The recipe pays 1 or -1. Against the length penalty, only their distance of 2 counts.
  rewards: [{name: math, weight: 2}]
  training:
    epochs: 1
    batchSize: 512
    learningRate: 1e-6
    schedule: {warmUpSteps: 10, startShare: 0}
    optimizer: {weightDecay: 0.1}
    maxTokensPerDevice: 22528
    parallelism: {context: 8}
    recomputeActivations: true
    offload: true
  rollout:
    maxNewTokens: 20480
    tensorParallel: 4
    engineArgs: {gpu_memory_utilization: 0.8, enable_chunked_prefill: true, max_num_batched_tokens: 22528}
  evaluation: {everySteps: 5}
  checkpoints: {everySteps: 5, keep: 1000} # The recipe removes none.
  project: DAPO
  monitors:
    wandb: {name: DAPO-Qwen2.5-32B}
  env:
    - name: WANDB_API_KEY
      valueFrom: {secretKeyRef: {name: wandb, key: api-key}}
  cluster:
    trainer: {replicas: 16, gpus: 8}
  storage: {claimName: nrl-workspace}
