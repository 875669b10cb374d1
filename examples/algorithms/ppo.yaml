# PPO with a critic, which begins as a copy of the model. In the first step, only the critic trains.
apiVersion: nrl.dev/v1alpha1
kind: RLRun
metadata: {name: ppo}
spec:
  model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
  algorithm:
    name: ppo
    critic: {learningRate: 3e-5, warmUpSteps: 1}
  data:
    train: {path: "builtin:counting"}
    systemPrompt: Be brief.
  rewards: [{name: "nrl_trainer.tasks.counting:reward"}]
  training: {steps: 15, batchSize: 32, learningRate: 3e-5}
  rollout: {maxNewTokens: 8}
  storage: {claimName: nrl-workspace}
