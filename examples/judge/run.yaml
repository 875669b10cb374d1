# A larger, frozen model judges each completion, and the rewards run on CPU pods of their own. It needs two GPUs.
apiVersion: nrl.dev/v1alpha1
kind: RLRun
metadata: {name: judge}
spec:
  model: {name: Qwen/Qwen2.5-0.5B-Instruct}
  data:
    train: {path: questions.jsonl}
  auxiliaryModels:
    - {name: teacher, model: Qwen/Qwen2.5-7B-Instruct, maxNewTokens: 256}
  rewards:
    - name: judge
      model: teacher
      prompt: |
        A child asked: {prompt}
        A good explanation says: {point}
        This one was given: {reply}
        Judge in one sentence whether it is right and simple, and end with a score from 0 to 10.
    - {name: length, targetTokens: 60, weight: 0.2}
  training: {steps: 40, batchSize: 4}
  rollout: {maxNewTokens: 160}
  cluster:
    trainer: {gpus: 1}
    auxiliary: {gpus: 1, memory: 32Gi}
    rewards: {replicas: 2, cpu: 2, memory: 2Gi}
  storage: {claimName: nrl-workspace}
