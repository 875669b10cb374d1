# DPO trains on preference pairs, and measures its accuracy on held-out ones. It starts no engines.
apiVersion: nrl.dev/v1alpha1
kind: RLRun
metadata: {name: dpo}
spec:
  model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
  algorithm: {name: dpo, beta: 0.1, labelSmoothing: 0.05}
  data:
    train: {path: trl-lib/ultrafeedback_binarized}
    eval: [{path: trl-lib/ultrafeedback_binarized, split: test, maxRows: 256}]
    maxTokens: 2048
  training: {steps: 200, batchSize: 16, learningRate: 1e-5}
  storage: {claimName: nrl-workspace}
