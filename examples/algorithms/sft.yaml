# SFT on instructions, with a held-out loss, and a learning rate warm-up and cosine decay. It starts no engines.
apiVersion: nrl.dev/v1alpha1
kind: RLRun
metadata: {name: sft}
spec:
  model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
  algorithm: {name: sft}
  data:
    train: {path: HuggingFaceTB/smol-smoltalk}
    eval: [{path: HuggingFaceTB/smol-smoltalk, split: test, maxRows: 256}]
    maxTokens: 2048
  training:
    epochs: 1
    batchSize: 16
    learningRate: 1e-4
    schedule: {warmUpSteps: 2, decay: cosine, finalShare: 0.1}
  storage: {claimName: nrl-workspace}
