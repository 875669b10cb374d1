# Dr. GRPO divides neither by a group's standard deviation nor by a completion's length.
apiVersion: nrl.dev/v1alpha1
kind: RLRun
metadata: {name: dr-grpo}
spec:
  model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
  algorithm: {name: dr-grpo}
  data:
    train: {path: "builtin:counting"}
    systemPrompt: Be brief.
  rewards: [{name: "nrl_trainer.tasks.counting:reward"}]
  training: {steps: 15, batchSize: 4, learningRate: 3e-5}
  rollout: {maxNewTokens: 8}
  storage: {claimName: nrl-workspace}
