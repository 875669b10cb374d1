# One source has an environment, and a function in products.py makes the rows of the other.
apiVersion: nrl.dev/v1alpha1
kind: RLRun
metadata: {name: environment-mixture}
spec:
  model: {name: Qwen/Qwen2.5-0.5B-Instruct}
  data:
    mixture:
      - name: legs
        path: builtin:environment
        rows: 10000
        environment: {kind: reasoning-gym, name: leg_counting}
      - name: products
        path: products:row
        rows: 10000
        rewards: [{name: math}]
  training: {steps: 100, batchSize: 16}
  rollout: {maxNewTokens: 256}
  cluster:
    trainer: {gpus: 1}
  storage: {claimName: nrl-workspace}
