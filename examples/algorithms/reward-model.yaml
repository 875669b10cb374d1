# A reward model learns to score the chosen side of each pair above the rejected one. It starts no engines.
apiVersion: nrl.dev/v1alpha1
kind: RLRun
metadata: {name: reward-model}
spec:
  model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
  algorithm: {name: reward-model}
  data:
    train: {path: trl-lib/ultrafeedback_binarized}
    eval: [{path: trl-lib/ultrafeedback_binarized, split: test, maxRows: 256}]
    maxTokens: 2048
  training: {steps: 200, batchSize: 16, learningRate: 3e-5}
  storage: {claimName: nrl-workspace}
