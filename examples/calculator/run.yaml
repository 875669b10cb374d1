# A multi-turn workflow in which the model learns to use a calculator. The tool's results are not trained on.
apiVersion: nrl.dev/v1alpha1
kind: RLRun
metadata: {name: calculator}
spec:
  model: {name: Qwen/Qwen2.5-0.5B-Instruct}
  data:
    train: {path: sums.jsonl}
    systemPrompt: End with the number.
    maxTokens: 1024
  workflow:
    name: calculator:solve
    args: {tool_bonus: 0.2}
    maxTurns: 4
    timeoutSeconds: 120
  training: {steps: 30, batchSize: 8}
  rollout: {maxNewTokens: 128}
  cluster:
    trainer: {gpus: 1}
  storage: {claimName: nrl-workspace}
