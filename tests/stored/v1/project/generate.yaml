apiVersion: nrl.dev/v1alpha1
kind: RLRun
metadata:
  name: generate
spec:
  model:
    name: ./model
    dtype: float32
  data:
    train:
      path: ./sums.jsonl
    maxPromptTokens: 32
  rewards:
  - name: agent:even_tokens
  algorithm:
    groupSize: 2
  training:
    steps: 2
    batchSize: 2
  rollout:
    engine: transformers
    maxNewTokens: 4
  mode: generate
  buffer:
    kind: sql
