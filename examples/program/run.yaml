apiVersion: nrl.dev/v1alpha1
kind: RLRun
metadata: {name: line}
spec:
  entrypoint: [python, train.py, "40"]
  storage: {claimName: nrl-workspace}
