# NeMo-RL's examples/configs/grpo_math_1B.yaml, on one GPU. docs/porting.md maps each setting.
apiVersion: nrl.dev/v1alpha1
kind: RLRun
metadata: {name: grpo-math-1b}
spec:
  model: {name: Qwen/Qwen2.5-1.5B, dtype: bfloat16}
  algorithm:
    groupSize: 16
    advantage: leave-one-out-normalized
    kl: {coefficient: 0.01, estimator: k3, limit: 10, ratioWeighted: true}
    importanceSampling: none
  data:
    # The recipe holds out a random 5% of the rows, and this the last 5%.
    # The template asks what its cot.txt does. For the same tokens, put that text here, with {problem} for its {}.
    train:
      path: nvidia/OpenMathInstruct-2
      split: "train_1M[:95%]"
      columns: {answer: expected_answer}
      promptTemplate: "Reason in steps, and write the result within \\boxed{}.\n{problem}"
    eval:
      - name: val
        path: nvidia/OpenMathInstruct-2
        split: "train_1M[95%:]"
        columns: {answer: expected_answer}
        promptTemplate: "Reason in steps, and write the result within \\boxed{}.\n{problem}"
        maxRows: 256
    maxPromptTokens: 512
    maxTokens: 512
  rewards: [{name: math}]
  training:
    epochs: 1
    batchSize: 32
    learningRate: 5e-6
    schedule: {warmUpSteps: 50, startShare: 0.1}
    optimizer: {weightDecay: 0.01, betas: [0.9, 0.999], epsilon: 1e-8}
    seed: 42
    maxTokensPerDevice: 2048
  rollout:
    maxNewTokens: 512
    engineArgs: {gpu_memory_utilization: 0.6}
  evaluation: {everySteps: 10, atStart: false, atEnd: false}
  checkpoints: {everySteps: 10, keep: 1, bestCount: 3, best: {metric: eval/val/reward}}
  monitors: {gpus: true}
  cluster:
    trainer: {gpus: 1}
  storage: {claimName: nrl-workspace}
