# GSPO clips the ratio of a whole reply. It differs from 1 from a step's second update on.
apiVersion: nrl.dev/v1alpha1
kind: RLRun
metadata: {name: gspo}
spec:
  model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
  algorithm:
    name: gspo
    updates: {miniBatches: 2}
  data:
    train: {path: "builtin:counting"}
    systemPrompt: Be brief.
  rewards: [{name: "nrl_trainer.tasks.counting:reward"}]
  training: {steps: 15, batchSize: 4, learningRate: 3e-5}
  rollout: {maxNewTokens: 8}
  storage: {claimName: nrl-workspace}
