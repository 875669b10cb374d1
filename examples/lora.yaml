# GRPO that trains only LoRA adapters, so that a model of 7B parameters fits on one GPU of 80 GB.
apiVersion: nrl.dev/v1alpha1
kind: RLRun
metadata: {name: lora}
spec:
  model:
    name: Qwen/Qwen2.5-7B-Instruct
    lora: {rank: 16, alpha: 32}
  algorithm: {name: grpo, groupSize: 8}
  data:
    train: {path: openai/gsm8k, subset: main}
  rewards: [{name: math}]
  training: {steps: 100, batchSize: 16, recomputeActivations: true}
  cluster:
    trainer: {gpus: 1}
  storage: {claimName: nrl-workspace}
