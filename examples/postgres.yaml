# This run trains, and also stores every scored completion in PostgreSQL.
# The database's URL is the key `url` of the Secret `experience`.
apiVersion: nrl.dev/v1alpha1
kind: RLRun
metadata: {name: postgres}
spec:
  model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
  algorithm: {name: grpo, groupSize: 8}
  data:
    train: {path: "builtin:counting"}
    maxPromptTokens: 64
  rewards: [{name: "nrl_trainer.tasks.counting:reward"}]
  training: {steps: 20, batchSize: 4, learningRate: 1e-5}
  rollout: {maxNewTokens: 8}
  buffer: {kind: sql, urlVariable: DATABASE_URL, name: counting}
  env:
    - name: DATABASE_URL
      valueFrom: {secretKeyRef: {name: experience, key: url}}
  storage: {claimName: nrl-workspace}
