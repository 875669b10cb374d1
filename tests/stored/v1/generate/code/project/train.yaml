apiVersion: nrl.dev/v1alpha1
kind: RLRun
metadata:
  name: train
spec:
  model:
    name: ./model
    dtype: float32
  data:
    train:
      path: ./sums.jsonl
    maxPromptTokens: 32
    eval:
    - path: ./sums.jsonl
  rewards:
  - name: agent:even_tokens
  algorithm:
    groupSize: 2
    kl:
      coefficient: 0.05
  training:
    steps: 2
    batchSize: 2
    learningRate: 0.003
  rollout:
    engine: transformers
    maxNewTokens: 4
  checkpoints:
    everySteps: 2
    keep: 2
  workflow:
    name: agent:two_turns
  evaluation:
    everySteps: 2
  buffer:
    kind: files
  cluster:
    trainer:
      replicas: 2
