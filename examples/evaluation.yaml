# Two evaluation sets are measured at step 0 and every five steps. The first one decides which checkpoint is the best.
apiVersion: nrl.dev/v1alpha1
kind: RLRun
metadata: {name: evaluation}
spec:
  model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
  algorithm: {name: grpo}
  data:
    train: {path: "builtin:counting"}
    eval:
      - {name: greedy, path: "builtin:counting", maxRows: 32, temperature: 0}
      - {name: sampled, path: "builtin:counting", maxRows: 8, samples: 8, passAt: [1, 4]}
    systemPrompt: Be brief.
  rewards: [{name: "nrl_trainer.tasks.counting:reward"}]
  training: {steps: 15, batchSize: 4, learningRate: 3e-5}
  rollout: {maxNewTokens: 8}
  evaluation: {everySteps: 5}
  checkpoints: {everySteps: 5, keep: 3, best: {metric: eval/greedy/reward}}
  storage: {claimName: nrl-workspace}
