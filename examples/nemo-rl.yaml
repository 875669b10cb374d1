# NeMo-RL's own image and recipe. This has not been run; see docs/programs.md.
apiVersion: nrl.dev/v1alpha1
kind: RLRun
metadata: {name: nemo-grpo}
spec:
  framework: nemo-rl
  image: nvcr.io/nvidia/nemo-rl:v0.7.0
  code: {path: /opt/nemo-rl}
  entrypoint: [python, examples/run_grpo.py, --config, examples/configs/grpo_math_1B.yaml, grpo.max_num_steps=200]
  env: [{name: HF_HOME, value: /workspace/nemo-rl-cache}] # Its own cache, since root owns what it writes.
  cluster:
    head:
      memory: 16Gi
      podTemplate: &as-root
        spec:
          containers: [{name: ray, securityContext: {runAsNonRoot: false, runAsUser: 0}}]
    trainer: {replicas: 2, gpus: 8, memory: 512Gi, podTemplate: *as-root}
  storage: {claimName: nrl-workspace}
