# A vision-language model learns to name the pictures in this folder. It needs one GPU.
apiVersion: nrl.dev/v1alpha1
kind: RLRun
metadata: {name: images-sft}
spec:
  model: {name: HuggingFaceTB/SmolVLM-256M-Instruct}
  algorithm: {name: sft}
  data:
    train: {path: shapes.jsonl}
    maxPromptTokens: 1280  # This model turns a square picture into over a thousand tokens.
  training: {steps: 10, batchSize: 6, learningRate: 2e-5}
  cluster:
    trainer: {gpus: 1}
  storage: {claimName: nrl-workspace}
