# This run starts the Ray program train.py in place of nrl's trainer. See docs/programs.md.
apiVersion: nrl.dev/v1alpha1
kind: RLRun
metadata: {name: line}
spec:
  entrypoint: [python, train.py, "40"]
  storage: {claimName: nrl-workspace}
