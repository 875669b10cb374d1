# On-policy distillation: a larger model of the same family scores each token that the policy samples. It needs no reward.
apiVersion: nrl.dev/v1alpha1
kind: RLRun
metadata: {name: distill}
spec:
  model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
  algorithm: {name: distill, teacher: larger}
  auxiliaryModels: [{name: larger, model: HuggingFaceTB/SmolLM2-360M-Instruct}]
  data:
    train: {path: "builtin:counting"}
  training: {steps: 30, batchSize: 16, learningRate: 3e-5}
  rollout: {maxNewTokens: 16}
  storage: {claimName: nrl-workspace}
