# This run sends its metrics to TensorBoard, Weights & Biases and MLflow.
# It needs a Secret named `wandb`, and the address of your MLflow server.
apiVersion: nrl.dev/v1alpha1
kind: RLRun
metadata: {name: monitors}
spec:
  project: counting
  monitors:
    tensorboard: {}
    wandb: {}
    mlflow: {url: "http://mlflow.mlflow:5000"}
  env:
    - name: WANDB_API_KEY
      valueFrom: {secretKeyRef: {name: wandb, key: api-key}}
  model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
  algorithm: {name: grpo, groupSize: 8}
  data:
    train: {path: "builtin:counting"}
    eval: [{name: test, path: "builtin:counting", maxRows: 16, samples: 4}]
    maxPromptTokens: 64
  rewards: [{name: "nrl_trainer.tasks.counting:reward"}]
  training: {steps: 15, batchSize: 4, learningRate: 3e-5}
  rollout: {maxNewTokens: 8}
  evaluation: {everySteps: 5}
  storage: {claimName: nrl-workspace}
