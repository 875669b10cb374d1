# Two steps of SFT on the right answers, and then GRPO, whose KL term keeps the model near the warmed-up one.
apiVersion: nrl.dev/v1alpha1
kind: RLRun
metadata: {name: warm-up}
spec:
  model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
  algorithm:
    kl: {coefficient: 0.04}
  data:
    train: {path: "builtin:counting"}
    warmUp: {path: "builtin:counting"}
    systemPrompt: Be brief.
  rewards: [{name: "nrl_trainer.tasks.counting:reward"}]
  training: {steps: 15, batchSize: 4, learningRate: 3e-5}
  rollout: {maxNewTokens: 8}
  warmUp: {steps: 2, batchSize: 8, learningRate: 1e-4}
  storage: {claimName: nrl-workspace}
