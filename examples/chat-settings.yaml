# This run turns thinking off and sets a system prompt. Completions begin with "Answer:" and end at a full stop.
# Truncated completions are not trained on.
apiVersion: nrl.dev/v1alpha1
kind: RLRun
metadata: {name: chat-settings}
spec:
  model: {name: Qwen/Qwen3-0.6B}
  algorithm: {maskCutOff: true}
  data:
    train: {path: "builtin:counting"}
    templateArgs: {enable_thinking: false}
    systemPrompt: Reply with the number alone.
    replyPrefix: "Answer:"
  rewards: [{name: "nrl_trainer.tasks.counting:reward"}]
  training: {steps: 30, batchSize: 8}
  rollout: {maxNewTokens: 16, stop: ["."]}
  cluster:
    trainer: {gpus: 1}
  storage: {claimName: nrl-workspace}
