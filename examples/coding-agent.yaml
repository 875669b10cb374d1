# A model of 135M parameters learns to write Python functions, which it may try out in a sandbox first. The row's tests
# then grade its last code block. It needs two CPU cores. For real work, take a larger model, GPUs and more sandboxes.
apiVersion: nrl.dev/v1alpha1
kind: RLRun
metadata: {name: coding-agent}
spec:
  model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
  algorithm: {name: grpo, groupSize: 4}
  data:
    train: {path: coding-tasks.jsonl}
    maxTokens: 1024
  workflow: {tools: [python], maxTurns: 3}
  sandbox: {size: 8, cpu: 10m, memory: 256Mi, disk: 64Mi, timeoutSeconds: 10}
  rewards: [{name: code}]
  training: {steps: 5, batchSize: 2, learningRate: 1e-5}
  rollout: {engine: vllm, maxNewTokens: 48}
  storage: {claimName: nrl-workspace}
