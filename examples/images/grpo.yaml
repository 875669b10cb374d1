# GRPO with LoRA, on questions about the pictures in this folder. It needs one GPU.
apiVersion: nrl.dev/v1alpha1
kind: RLRun
metadata: {name: images-grpo}
spec:
  model:
    name: Qwen/Qwen3-VL-2B-Instruct
    lora: {rank: 8, alpha: 16}
  algorithm: {name: grpo, groupSize: 8}
  data:
    train: {path: shapes.jsonl}
    systemPrompt: Reply with a colour and a shape, in two words.
  rewards: [{name: exact}]
  training: {steps: 20, batchSize: 6, learningRate: 5e-5}
  rollout: {maxNewTokens: 8}
  cluster:
    trainer: {gpus: 1}
  storage: {claimName: nrl-workspace}
