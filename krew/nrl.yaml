# `make krew` fills this in, as dist/nrl.yaml.
apiVersion: krew.googlecontainertools.github.com/v1alpha2
kind: Plugin
metadata:
  name: nrl
spec:
  version: v$version
  shortDescription: Post-train language models with RL on Ray
  description: |
    Launches, watches, debugs and stops RLRuns: reinforcement-learning
    post-training of language models on KubeRay. The cluster needs nrl's chart.
  caveats: |
    This plugin needs uv, or Python 3.11 or later. Its first use installs a few
    Python packages into krew's folder.

    For shell completion:
      ln -s kubectl-nrl ~/.krew/bin/kubectl_complete-nrl
  platforms:
    - selector:
        matchExpressions:
          - {key: os, operator: In, values: [linux, darwin]}
      uri: "$uri"
      sha256: "$sha256"
      bin: kubectl-nrl
