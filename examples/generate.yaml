# This run only generates. It writes 80 groups of scored completions to a buffer, from which learn.yaml trains.
apiVersion: nrl.dev/v1alpha1
kind: RLRun
metadata: {name: generate}
spec:
  mode: generate
  model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
  algorithm: {name: grpo, groupSize: 8}
  data:
    train: {path: "builtin:counting"}
    maxPromptTokens: 64
  rewards: [{name: "nrl_trainer.tasks.counting:reward"}]
  training: {steps: 20, batchSize: 4}
  rollout: {maxNewTokens: 8}
  buffer: {kind: files, path: /workspace/buffers/counting}
  storage: {claimName: nrl-workspace}
