# DAPO fills a batch only with groups whose rewards differ, and penalizes a completion near the length limit.
apiVersion: nrl.dev/v1alpha1
kind: RLRun
metadata: {name: dapo}
spec:
  model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
  algorithm:
    name: dapo
    maxRounds: 3
    overlongPenalty: {factor: 0.2}
  data:
    train: {path: "builtin:counting"}
    systemPrompt: Be brief.
  rewards: [{name: "nrl_trainer.tasks.counting:reward"}]
  training: {steps: 15, batchSize: 4, learningRate: 3e-5}
  rollout: {maxNewTokens: 8}
  storage: {claimName: nrl-workspace}
