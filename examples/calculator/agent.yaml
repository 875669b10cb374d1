# The task of run.yaml, solved by an agent that drives the model through the OpenAI-compatible endpoint.
apiVersion: nrl.dev/v1alpha1
kind: RLRun
metadata: {name: calculator-agent}
spec:
  model: {name: Qwen/Qwen2.5-0.5B-Instruct}
  data:
    train: {path: sums.jsonl}
    systemPrompt: End with the number.
    maxTokens: 1024
  workflow:
    name: agent:solve
    args: {tool_bonus: 0.2}
    maxTurns: 4
    timeoutSeconds: 120
  training: {steps: 30, batchSize: 8}
  rollout: {maxNewTokens: 128}
  cluster:
    trainer: {gpus: 1}
  storage: {claimName: nrl-workspace}
