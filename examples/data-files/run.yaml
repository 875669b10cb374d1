# SFT on a folder of mixed files: a spreadsheet's export, JSONL, a README and a test file. It needs two CPU cores.
apiVersion: nrl.dev/v1alpha1
kind: RLRun
metadata: {name: data-files}
spec:
  model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
  algorithm: {name: sft}
  data:
    train: {path: capitals}
    eval: [{path: capitals, split: test}]
  training: {steps: 4, batchSize: 4, learningRate: 3e-5}
  storage: {claimName: nrl-workspace}
