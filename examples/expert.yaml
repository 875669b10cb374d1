# A fifth of each batch is demonstrations, whose SFT loss is added to GRPO's loss.
apiVersion: nrl.dev/v1alpha1
kind: RLRun
metadata: {name: expert}
spec:
  model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
  algorithm:
    expert: {share: 0.2}
    entropyBonus: 0.001
  data:
    train: {path: "builtin:counting"}
    expert: {path: "builtin:counting"}
    systemPrompt: Be brief.
  rewards: [{name: "nrl_trainer.tasks.counting:reward"}]
  training: {steps: 15, batchSize: 4, learningRate: 3e-5}
  rollout: {maxNewTokens: 8}
  storage: {claimName: nrl-workspace}
