# RLOO compares each completion with the others in its group, and subtracts the KL term from the reward.
apiVersion: nrl.dev/v1alpha1
kind: RLRun
metadata: {name: rloo}
spec:
  model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
  algorithm:
    name: rloo
    kl: {coefficient: 0.01}
  data:
    train: {path: "builtin:counting"}
    systemPrompt: Be brief.
  rewards: [{name: "nrl_trainer.tasks.counting:reward"}]
  training: {steps: 15, batchSize: 4, learningRate: 3e-5}
  rollout: {maxNewTokens: 8}
  storage: {claimName: nrl-workspace}
