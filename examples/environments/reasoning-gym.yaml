# reasoning-gym makes the tasks and scores them. No question of the evaluation is ever trained on.
apiVersion: nrl.dev/v1alpha1
kind: RLRun
metadata: {name: reasoning-gym}
spec:
  model: {name: Qwen/Qwen2.5-0.5B-Instruct}
  environment:
    kind: reasoning-gym
    name: chain_sum
    args: {min_terms: 2, max_terms: 4, max_digits: 2}
  data:
    train: {path: "builtin:environment", rows: 10000}
    eval:
      - {path: "builtin:environment", rows: 128}
  training: {steps: 100, batchSize: 16}
  rollout: {maxNewTokens: 256}
  cluster:
    trainer: {gpus: 1}
  storage: {claimName: nrl-workspace}
