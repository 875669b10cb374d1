# This run only evaluates each checkpoint of another run. Without `evaluation.run`, it evaluates the model itself.
apiVersion: nrl.dev/v1alpha1
kind: RLRun
metadata: {name: evaluate}
spec:
  mode: evaluate
  model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
  data:
    eval: [{name: greedy, path: "builtin:counting", maxRows: 32, temperature: 0}]
    systemPrompt: Be brief.
  rewards: [{name: "nrl_trainer.tasks.counting:reward"}]
  evaluation: {run: /workspace/runs/evaluation-1a2b3c4d}
  rollout: {maxNewTokens: 8}
  storage: {claimName: nrl-workspace}
