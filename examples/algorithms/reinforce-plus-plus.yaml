# REINFORCE++ samples one completion for each prompt, and normalizes the advantages over the batch.
apiVersion: nrl.dev/v1alpha1
kind: RLRun
metadata: {name: reinforce-plus-plus}
spec:
  model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
  algorithm: {name: reinforce++}
  data:
    train: {path: "builtin:counting"}
    systemPrompt: Be brief.
  rewards: [{name: "nrl_trainer.tasks.counting:reward"}]
  training: {steps: 15, batchSize: 32, learningRate: 3e-5}
  rollout: {maxNewTokens: 8}
  storage: {claimName: nrl-workspace}
