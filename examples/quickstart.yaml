# A model of 135M parameters learns to repeat the number in "I have 42 lamps. How many?". It needs two CPU cores.
apiVersion: nrl.dev/v1alpha1
kind: RLRun
metadata: {name: quickstart}
spec:
  model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
  algorithm: {name: grpo, groupSize: 8}
  data:
    train: {path: "builtin:counting"}
    maxPromptTokens: 64
  rewards: [{name: "nrl_trainer.tasks.counting:reward"}]
  training: {steps: 15, batchSize: 4, learningRate: 3e-5}
  rollout: {engine: vllm, maxNewTokens: 8}
  cluster:
    trainer: {cpu: 1500m}
  checkpoints: {everySteps: 5, keep: 1}
  storage: {claimName: nrl-workspace}
