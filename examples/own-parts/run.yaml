# An algorithm whose advantage, loss and group filter are the functions in parts.py.
apiVersion: nrl.dev/v1alpha1
kind: RLRun
metadata: {name: own-parts}
spec:
  model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
  algorithm:
    advantage: "parts:above_median"
    loss: "parts:surprise"
    sampling: "parts:unsolved"
  data:
    train: {path: "builtin:counting"}
    systemPrompt: Be brief.
  rewards: [{name: "nrl_trainer.tasks.counting:reward"}]
  training: {steps: 15, batchSize: 4, learningRate: 3e-5}
  rollout: {maxNewTokens: 8}
  storage: {claimName: nrl-workspace}
