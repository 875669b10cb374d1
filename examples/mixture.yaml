# Two sources are mixed three rows to one, and each has its own reward and its own curve. It needs one GPU.
apiVersion: nrl.dev/v1alpha1
kind: RLRun
metadata: {name: mixture}
spec:
  model: {name: Qwen/Qwen2.5-0.5B-Instruct}
  data:
    mixture:
      - {name: maths, path: openai/gsm8k, subset: main, weight: 3, rewards: [{name: math}]}
      - {name: counting, path: "builtin:counting", weight: 1, rewards: [{name: "nrl_trainer.tasks.counting:reward"}]}
  training: {steps: 100, batchSize: 16}
  cluster:
    trainer: {gpus: 1}
  storage: {claimName: nrl-workspace}
