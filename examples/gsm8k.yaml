# Grade-school maths on two GPUs: one trains, and the other generates.
apiVersion: nrl.dev/v1alpha1
kind: RLRun
metadata: {name: gsm8k}
spec:
  model: {name: Qwen/Qwen2.5-1.5B-Instruct}
  data:
    train: {path: openai/gsm8k, subset: main}
    systemPrompt: Reason step by step, and put the result in \boxed{}.
  rewards: [{name: math}]
  training: {steps: 200, batchSize: 32}
  cluster:
    trainer: {gpus: 1}
    rollout: {gpus: 1}
  storage: {claimName: nrl-workspace}
