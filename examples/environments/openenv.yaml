# The OpenEnv server in guessing_game.py plays several turns with the model. Each row is a seed.
apiVersion: nrl.dev/v1alpha1
kind: RLRun
metadata: {name: openenv}
spec:
  model: {name: Qwen/Qwen2.5-0.5B-Instruct}
  environment:
    kind: openenv
    name: guessing_game:app
    args: {highest: 9}
    maxTurns: 4
  data:
    train: {path: "builtin:environment", rows: 1000}
  training: {steps: 50, batchSize: 16}
  rollout: {maxNewTokens: 32}
  cluster:
    trainer: {gpus: 1}
  storage: {claimName: nrl-workspace}
