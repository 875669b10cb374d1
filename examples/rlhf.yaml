# GRPO with a reward model's score as its reward. algorithms/reward-model.yaml trains such a model. It needs two GPUs.
apiVersion: nrl.dev/v1alpha1
kind: RLRun
metadata: {name: rlhf}
spec:
  model: {name: Qwen/Qwen2.5-0.5B-Instruct}
  data:
    train: {path: trl-lib/ultrafeedback-prompt}
  auxiliaryModels: [{name: preferences, model: Skywork/Skywork-Reward-V2-Qwen3-0.6B}]
  rewards: [{name: reward-model, model: preferences}]
  algorithm: {kl: {coefficient: 0.04}}
  training: {steps: 100, batchSize: 16}
  rollout: {maxNewTokens: 512}
  cluster:
    trainer: {gpus: 1}
    auxiliary: {gpus: 1}
  storage: {claimName: nrl-workspace}
