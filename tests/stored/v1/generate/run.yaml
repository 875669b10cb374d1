formatVersion: 1
name: generate
spec:
  mode: generate
  model:
    name: ./model
    dtype: float32
  algorithm:
    name: grpo
    groupSize: 2
    advantage: group-normalized
    loss: clipped
    aggregation: token-mean
    clip:
      low: 0.2
      high: 0.2
    kl:
      coefficient: 0.0
      estimator: k3
      inReward: false
    entropyBonus: 0.0
    updates:
      passes: 1
      miniBatches: 1
    sampling: all
    overlongPenalty:
      share: 0.0
      factor: 1.0
    maskCutOff: false
  data:
    train:
      path: ./sums.jsonl
      columns: {}
    maxPromptTokens: 32
    maxTokens: 4096
    overlong: drop
  rewards:
  - name: agent:even_tokens
    weight: 1.0
  evaluation:
    everySteps: 25
  buffer:
    kind: sql
  training:
    backend: fsdp
    steps: 2
    batchSize: 2
    learningRate: 1.0e-06
    maxGradNorm: 1.0
    seed: 0
    maxTokensPerDevice: 4096
    sharePrompts: true
    recomputeActivations: false
    offload: false
    parallelism:
      tensor: 1
      pipeline: 1
      context: 1
      expert: 1
  rollout:
    engine: transformers
    maxNewTokens: 4
    temperature: 1.0
    maxStaleness: 0
    tensorParallel: 1
    weightSync:
      method: auto
      everySteps: 1
      bucketSize: 256Mi
      timeoutSeconds: 600
  cluster:
    head: {}
    trainer:
      replicas: 1
      gpus: 0
  checkpoints:
    everySteps: 25
    everyMinutes: 30.0
    keep: 3
    background: true
    gracePeriodSeconds: 600
  retries:
    infrastructure: 10
    application: 2
    backoffSeconds: 10
  deadlines:
    startSeconds: 3600
    gangSeconds: 600
    stallSeconds: 1800
  debug: false
  suspend: false
versions:
  nrl: 0.1.0
  torch: 2.13.0
  transformers: 5.19.0
  ray: 2.61.0
  vllm: 0.32.0
  megatron-core: 0.21.0
fingerprints:
  data: 5be31a79e9e543e8dcdab28716ccdbdcba6e31a2e207d85221480e2cd20aa990
  code: 528092d0d6e915c4c6d61b8e32c708504f408bb464346fc3cbe2c2be054e56ed
  model: 2a8e7b7bc7ef3bbfa81975485fa2ddeb68c302f73e524e4eeef25e2fa2e511c1
history:
- attempt: 1
  step: 0
  changes: {}
