# The curriculum draws a problem more seldom once its completions have all been right, or all wrong. It needs one GPU.
apiVersion: nrl.dev/v1alpha1
kind: RLRun
metadata: {name: curriculum}
spec:
  model: {name: Qwen/Qwen2.5-1.5B-Instruct}
  data:
    train: {path: openai/gsm8k, subset: main}
    eval: [{name: test, path: openai/gsm8k, subset: main, split: test}]
    curriculum: {}
  rewards: [{name: math}]
  training: {epochs: 5, batchSize: 64}
  checkpoints: {best: {metric: eval/test/reward}}
  cluster:
    trainer: {gpus: 1}
  storage: {claimName: nrl-workspace}
