# GRPO with its paper's KL term, on the quickstart's task.
apiVersion: nrl.dev/v1alpha1
kind: RLRun
metadata: {name: grpo}
spec:
  model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
  algorithm:
    name: grpo
    kl: {coefficient: 0.04}
  data:
    train: {path: "builtin:counting"}
    systemPrompt: Be brief.
  rewards: [{name: "nrl_trainer.tasks.counting:reward"}]
  training: {steps: 15, batchSize: 4, learningRate: 3e-5}
  rollout: {maxNewTokens: 8}
  storage: {claimName: nrl-workspace}
