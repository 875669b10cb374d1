# The verifiers task set in reverse_words.py has 600 tasks. The last 100 are held out.
apiVersion: nrl.dev/v1alpha1
kind: RLRun
metadata: {name: verifiers}
spec:
  model: {name: Qwen/Qwen2.5-0.5B-Instruct}
  environment:
    kind: verifiers
    name: reverse_words
    args:
      agent: {harness: {id: "null"}}
  data:
    train: {path: "builtin:environment", rows: 500}
    eval:
      - {path: "builtin:environment", firstRow: 500, rows: 100}
  training: {steps: 50, batchSize: 16}
  rollout: {maxNewTokens: 32}
  cluster:
    trainer: {gpus: 1}
  storage: {claimName: nrl-workspace}
