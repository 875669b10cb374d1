# This run only trains, and starts no engines. It reads the buffer that generate.yaml fills, during that run or after it.
apiVersion: nrl.dev/v1alpha1
kind: RLRun
metadata: {name: learn}
spec:
  mode: learn
  model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
  algorithm: {name: grpo}
  training: {steps: 20, batchSize: 4, learningRate: 1e-5}
  buffer: {kind: files, path: /workspace/buffers/counting}
  storage: {claimName: nrl-workspace}
