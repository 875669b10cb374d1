# Several weighted rewards, each with its own curve: built-in ones, one written for verl, and an async one.
# It needs one GPU.
apiVersion: nrl.dev/v1alpha1
kind: RLRun
metadata: {name: rewards}
spec:
  model: {name: Qwen/Qwen2.5-0.5B-Instruct}
  data:
    train: {path: "builtin:counting"}
    systemPrompt: Think between <think> and </think>, then give the number.
  rewards:
    - {name: exact, pattern: '\d+'}
    - {name: format, weight: 0.5}
    - {name: regex, label: digits, pattern: '\d', weight: 0.1}
    - {name: regex, label: apology, pattern: 'sorry', ignoreCase: true, weight: -1}
    - {name: length, targetTokens: 24, weight: 0.2}
    - {name: "marks:compute_score", label: near, args: {within: 50}}
    - {name: "marks:variety", label: variety, weight: 0.3, timeoutSeconds: 30}
  training: {steps: 50, batchSize: 8}
  rollout: {maxNewTokens: 64}
  cluster:
    trainer: {gpus: 1}
  storage: {claimName: nrl-workspace}
