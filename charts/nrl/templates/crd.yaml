{{- if .Values.crds.install }}
# Generated from crds/nrl_api by `make generate`. Do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: rlruns.nrl.dev
  annotations:
    helm.sh/resource-policy: keep
spec:
  group: nrl.dev
  names:
    kind: RLRun
    plural: rlruns
    singular: rlrun
  scope: Namespaced
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
      scale:
        specReplicasPath: .spec.cluster.rollout.replicas
        statusReplicasPath: .status.rolloutPods
    additionalPrinterColumns:
    - name: Phase
      type: string
      jsonPath: .status.phase
    - name: Step
      type: integer
      jsonPath: .status.progress.step
    - name: Reward
      type: number
      jsonPath: .status.progress.metrics.reward
    - name: Loss
      type: number
      jsonPath: .status.progress.metrics.loss
    - name: Checkpoint
      type: integer
      jsonPath: .status.checkpoints[0].step
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    - name: Project
      type: string
      jsonPath: .spec.project
      priority: 1
    - name: Queue
      type: string
      jsonPath: .status.queue
      priority: 1
    - name: Message
      type: string
      jsonPath: .status.message
      priority: 1
    schema:
      openAPIV3Schema:
        type: object
        description: A reinforcement-learning run that post-trains a language model.
        required:
        - spec
        properties:
          apiVersion:
            type: string
          kind:
            type: string
          metadata:
            type: object
            properties:
              name:
                type: string
                pattern: ^[a-z]([-a-z0-9]*[a-z0-9])?$
                maxLength: 53
          spec:
            type: object
            properties:
              mode:
                enum:
                - train
                - evaluate
                - generate
                - learn
                type: string
                default: train
                description: '`train` generates and learns. `evaluate` only evaluates on `data.eval`, `generate` only fills
                  the buffer, and `learn` only trains from it.'
              model:
                type: object
                properties:
                  name:
                    type: string
                    minLength: 1
                    maxLength: 1024
                    description: A Hugging Face model id, or the path of a model folder. It is required without `fromRun`.
                  fromRun:
                    type: object
                    properties:
                      name:
                        type: string
                        maxLength: 1024
                        pattern: ^((s3|gs|az)://[a-z0-9][-a-z0-9._]+[a-z0-9](/[-A-Za-z0-9_=+@][-A-Za-z0-9_.=+@]*)*/?|[^:]+)$
                        description: An RLRun of this namespace, which this run waits for with no pods; or the path of a run
                          directory.
                      checkpoint:
                        x-kubernetes-int-or-string: true
                        pattern: ^(best|latest|[0-9]{1,9})$
                        maxLength: 9
                        minimum: 0
                        default: latest
                        description: '`best` or `latest`, which wait for that run to succeed; or a step, which waits only
                          for its save.'
                    required:
                    - name
                    description: In place of `name`, begins with the weights of another run's checkpoint.
                  revision:
                    type: string
                    maxLength: 512
                    pattern: ^\S+$
                    description: A branch, tag or commit of a hub model. Defaults to `main`.
                  dtype:
                    enum:
                    - auto
                    - bfloat16
                    - float32
                    type: string
                    default: auto
                    description: The precision to compute and export in. The optimizer and checkpoints keep float32 weights,
                      as does the export with `lora`. `auto` is bfloat16 where the trainer's hardware has it, and float32
                      elsewhere.
                  tokenizer:
                    type: string
                    minLength: 1
                    maxLength: 1024
                    description: A Hugging Face model id or a folder whose tokenizer and chat template the run uses, and which
                      the exported model then has too. Defaults to the model's own.
                  chatTemplate:
                    type: string
                    minLength: 1
                    maxLength: 1024
                    description: A Jinja file to use as the chat template, which the exported model then has too; or `none`,
                      for text that goes through no template. Defaults to the model's own.
                  lora:
                    type: object
                    properties:
                      rank:
                        type: integer
                        maximum: 1024
                        minimum: 1
                        default: 16
                        description: The rank of each adapter.
                      alpha:
                        type: number
                        maximum: 1000000
                        exclusiveMinimum: true
                        default: 32.0
                        description: An adapter's output is scaled by alpha / rank.
                        minimum: 0
                      targets:
                        type: array
                        items:
                          type: string
                          maxLength: 512
                          pattern: ^\S+$
                        minItems: 1
                        maxItems: 64
                        description: The linear layers to adapt, such as `q_proj`. Defaults to all of the language model's
                          but the output layer.
                      dropout:
                        type: number
                        maximum: 0.9
                        minimum: 0
                        description: The share of an adapter's inputs that are zeroed in an update. Defaults to 0.
                    description: Trains LoRA adapters, and keeps the model's own weights frozen.
                  configOverrides:
                    type: object
                    description: Values that replace those of the model's `config.json`, in the trainer, the engines and the
                      export. A mapping, such as `rope_parameters` or `text_config`, is merged with the model's.
                    x-kubernetes-preserve-unknown-fields: true
                  trustRemoteCode:
                    type: boolean
                    description: Runs the Python files that come with the model, at its pinned commit, in the run's pods and
                      with their rights. Defaults to false.
                x-kubernetes-validations:
                - rule: has(self.name) || has(self.fromRun)
                  message: required, but missing; or else give fromRun
                  fieldPath: .name
                - rule: '!has(self.fromRun) || !(has(self.name) || has(self.revision))'
                  message: takes the place of name and revision; remove those
                  fieldPath: .fromRun
                description: The model to train. It is required without `entrypoint`.
              algorithm:
                type: object
                properties:
                  name:
                    enum:
                    - grpo
                    - dapo
                    - gspo
                    - dr-grpo
                    - cispo
                    - rloo
                    - reinforce++
                    - ppo
                    - distill
                    - sft
                    - dpo
                    - reward-model
                    type: string
                    default: grpo
                    description: The algorithm's preset. The defaults of the other fields are those of `grpo`.
                  groupSize:
                    type: integer
                    maximum: 1024
                    minimum: 1
                    description: The number of completions that are sampled for each prompt.
                  advantage:
                    type: string
                    maxLength: 200
                    pattern: ^(group-normalized|group-centered|leave-one-out|leave-one-out-normalized|batch-normalized|gae|none|[A-Za-z_][A-Za-z0-9_]*(\.[A-Za-z_][A-Za-z0-9_]*)*:[A-Za-z_][A-Za-z0-9_]*)$
                    description: 'The advantage estimator: `group-normalized`, `group-centered`, `leave-one-out`, `leave-one-out-normalized`,
                      `batch-normalized`, `gae`, `none` (only a teacher is learned from), or `module:function`.'
                  loss:
                    type: string
                    maxLength: 200
                    pattern: ^(clipped|sequence-clipped|cispo|reinforce|likelihood|sigmoid|[A-Za-z_][A-Za-z0-9_]*(\.[A-Za-z_][A-Za-z0-9_]*)*:[A-Za-z_][A-Za-z0-9_]*)$
                    description: 'The loss: `clipped`, `sequence-clipped`, `cispo` or `reinforce`; `likelihood` for sft and
                      `sigmoid` for dpo and reward-model; or `module:function`.'
                  aggregation:
                    type: string
                    maxLength: 200
                    pattern: ^(token-mean|sequence-mean|sequence-sum|constant|[A-Za-z_][A-Za-z0-9_]*(\.[A-Za-z_][A-Za-z0-9_]*)*:[A-Za-z_][A-Za-z0-9_]*)$
                    description: 'Says how the tokens'' losses are aggregated: `token-mean`, `sequence-mean`, `sequence-sum`,
                      `constant`, or `module:function`.'
                  clip:
                    type: object
                    properties:
                      low:
                        type: number
                        maximum: 1
                        minimum: 0
                        description: The ratio to the old policy is clipped below at 1 − this.
                      high:
                        type: number
                        maximum: 1000
                        minimum: 0
                        description: The ratio to the old policy is clipped above at 1 + this.
                      dual:
                        type: number
                        exclusiveMinimum: true
                        description: 'Dual clipping: where the advantage is negative, the ratio counts as at most this. By
                          default it has no bound there.'
                        minimum: 1
                    description: Bounds the ratio to the old policy, which differs from 1 only with several `updates`.
                  kl:
                    type: object
                    properties:
                      coefficient:
                        type: number
                        maximum: 1000
                        minimum: 0
                        description: The weight of the KL penalty. With 0 there is no reference model.
                      estimator:
                        type: string
                        maxLength: 200
                        pattern: ^(k1|k2|k3|[A-Za-z_][A-Za-z0-9_]*(\.[A-Za-z_][A-Za-z0-9_]*)*:[A-Za-z_][A-Za-z0-9_]*)$
                        description: 'The KL estimator: `k1`, `k2`, `k3`, or `module:function`.'
                      inReward:
                        type: boolean
                        description: True subtracts the penalty from each token's reward. False adds it to the loss.
                      limit:
                        type: number
                        exclusiveMinimum: true
                        description: Clamps each token's estimate to ± this. A clamped token has no gradient from the penalty.
                        minimum: 0
                      ratioWeighted:
                        type: boolean
                        description: If true, each token's estimate in the loss is multiplied by its ratio to the old policy,
                          which makes the gradient that of the KL divergence itself. Defaults to false.
                    description: Penalizes the KL divergence from the reference model, which is the one that RL began with.
                  entropyBonus:
                    type: number
                    maximum: 1
                    minimum: 0
                    description: The coefficient of each token's entropy, which is subtracted from the loss.
                  updates:
                    type: object
                    properties:
                      passes:
                        type: integer
                        maximum: 64
                        minimum: 1
                        description: The number of times that a step goes through its batch, also known as PPO epochs.
                      miniBatches:
                        type: integer
                        maximum: 1024
                        minimum: 1
                        description: The number of mini-batches in each pass. Each makes one optimizer update.
                      miniBatchSize:
                        type: integer
                        maximum: 65536
                        minimum: 1
                        description: In place of `miniBatches`, the number of prompts in a mini-batch, each with all its completions.
                    description: Makes several optimizer updates in each step.
                  sampling:
                    type: string
                    maxLength: 200
                    pattern: ^(all|dynamic|[A-Za-z_][A-Za-z0-9_]*(\.[A-Za-z_][A-Za-z0-9_]*)*:[A-Za-z_][A-Za-z0-9_]*)$
                    description: 'Chooses the groups that fill a batch: `all`, `dynamic` (those whose rewards differ), or
                      `module:function`.'
                  maxRounds:
                    type: integer
                    maximum: 100
                    minimum: 1
                    description: The most batches that `sampling` may draw for a step, before it makes do with what it has.
                  roundSize:
                    type: integer
                    maximum: 262144
                    minimum: 1
                    description: The number of prompts that `sampling` draws in each round. Groups beyond `training.batchSize`
                      are discarded. Defaults to `training.batchSize`.
                  filterMetric:
                    type: string
                    minLength: 1
                    maxLength: 1024
                    description: 'What `sampling` compares in place of the whole reward: one reward, by the LABEL or LABEL.KEY
                      of its metric `reward/LABEL`.'
                  overlongPenalty:
                    type: object
                    properties:
                      share:
                        type: number
                        maximum: 1
                        minimum: 0
                        description: The penalty grows over this last share of `rollout.maxNewTokens`. 0 turns it off.
                      factor:
                        type: number
                        maximum: 1000
                        minimum: 0
                        description: The reward that a completion of the maximum length loses.
                    description: Lowers the reward of a completion that comes near the length limit.
                  maskCutOff:
                    type: boolean
                    description: If true, a truncated completion is scored, but is masked out of the loss.
                  expert:
                    type: object
                    properties:
                      share:
                        type: number
                        maximum: 0.9
                        exclusiveMinimum: true
                        description: The share of each batch that rows of `data.expert` make up.
                        minimum: 0
                      weight:
                        type: number
                        maximum: 1
                        exclusiveMinimum: true
                        description: The share of the total loss that their SFT loss makes up. Defaults to `share`.
                        minimum: 0
                    required:
                    - share
                    description: Mixes demonstrations into each batch.
                  importanceSampling:
                    enum:
                    - truncated
                    - icepop
                    - dppo
                    - none
                    type: string
                    description: Weighs each token by its probability under the trainer over that under the engine. `icepop`
                      and `dppo` also mask the tokens that are far off. Defaults to `truncated` if vLLM samples in low precision,
                      `rollout.maxStaleness` is above 0, the mode is `learn` or `importanceCap` is given, and otherwise to
                      `none`.
                  importanceCap:
                    type: number
                    minimum: 1
                    description: The largest importance weight. Defaults to 2. `icepop` masks a token above it, and its default
                      is 5.
                  importanceFloor:
                    type: number
                    maximum: 1
                    exclusiveMinimum: true
                    description: '`icepop` masks a token whose importance weight is below this. Defaults to 0.5.'
                    minimum: 0
                  dppoThreshold:
                    type: number
                    maximum: 1
                    exclusiveMinimum: true
                    description: '`dppo` masks a token whose probability has moved this far from the engine''s, in the direction
                      that its advantage pushes it. Defaults to 0.2.'
                    minimum: 0
                  discount:
                    type: number
                    maximum: 1
                    minimum: 0
                    description: The discount factor for later tokens' rewards, in `batch-normalized` and `gae`.
                  gaeLambda:
                    type: number
                    maximum: 1
                    minimum: 0
                    description: GAE's lambda, which trades bias for variance in ppo.
                  critic:
                    type: object
                    properties:
                      model:
                        type: string
                        minLength: 1
                        maxLength: 1024
                        description: The critic's hub id or folder. It must have the policy's tokenizer. Defaults to `spec.model.name`.
                      revision:
                        type: string
                        maxLength: 512
                        pattern: ^\S+$
                        description: A branch, tag or commit of the critic's model.
                      learningRate:
                        type: number
                        maximum: 1
                        minimum: 0
                        description: The critic's learning rate, which stays constant.
                      valueClip:
                        type: number
                        maximum: 1000000
                        exclusiveMinimum: true
                        description: Limits how far a step's updates may move a value.
                        minimum: 0
                      warmUpSteps:
                        type: integer
                        maximum: 1000000000
                        minimum: 0
                        description: The number of first RL steps in which only the critic learns.
                    description: The value model of ppo.
                  teacher:
                    type: string
                    maxLength: 63
                    pattern: ^[A-Za-z0-9][-A-Za-z0-9_.]*$
                    description: The one of `auxiliaryModels` that the policy is distilled from. `distill` needs one, and
                      any RL algorithm may have one besides its rewards.
                  teacherTopK:
                    type: integer
                    maximum: 256
                    minimum: 1
                    description: Learns the teacher's probabilities of this many likeliest tokens at each position. By default,
                      only the sampled token's counts, as its advantage.
                  teacherWeight:
                    type: number
                    maximum: 1000
                    exclusiveMinimum: true
                    description: The weight of the teacher's term beside the rewards'. Defaults to 1.
                    minimum: 0
                  beta:
                    type: number
                    maximum: 1000
                    exclusiveMinimum: true
                    description: DPO's beta. A higher value keeps the model closer to the reference model.
                    minimum: 0
                  labelSmoothing:
                    type: number
                    maximum: 0.5
                    minimum: 0
                    description: The share of preference pairs that are assumed to be labelled the wrong way round.
                x-kubernetes-validations:
                - rule: '!((self.?groupSize.hasValue()) && !(self.?name.orValue("") in ["grpo", "dapo", "gspo", "dr-grpo",
                    "cispo", "rloo", "reinforce++", "ppo", "distill"]))'
                  message: is only for an RL algorithm
                  fieldPath: .groupSize
                - rule: '!((self.?advantage.hasValue()) && !(self.?name.orValue("") in ["grpo", "dapo", "gspo", "dr-grpo",
                    "cispo", "rloo", "reinforce++", "ppo", "distill"]))'
                  message: is only for an RL algorithm
                  fieldPath: .advantage
                - rule: '!((self.?clip.hasValue()) && !(self.?name.orValue("") in ["grpo", "dapo", "gspo", "dr-grpo", "cispo",
                    "rloo", "reinforce++", "ppo", "distill"]))'
                  message: is only for an RL algorithm
                  fieldPath: .clip
                - rule: '!((self.?kl.hasValue()) && !(self.?name.orValue("") in ["grpo", "dapo", "gspo", "dr-grpo", "cispo",
                    "rloo", "reinforce++", "ppo", "distill"]))'
                  message: is only for an RL algorithm
                  fieldPath: .kl
                - rule: '!((self.?entropyBonus.hasValue()) && !(self.?name.orValue("") in ["grpo", "dapo", "gspo", "dr-grpo",
                    "cispo", "rloo", "reinforce++", "ppo", "distill"]))'
                  message: is only for an RL algorithm
                  fieldPath: .entropyBonus
                - rule: '!((self.?updates.hasValue()) && !(self.?name.orValue("") in ["grpo", "dapo", "gspo", "dr-grpo", "cispo",
                    "rloo", "reinforce++", "ppo", "distill"]))'
                  message: is only for an RL algorithm
                  fieldPath: .updates
                - rule: '!((self.?sampling.hasValue()) && !(self.?name.orValue("") in ["grpo", "dapo", "gspo", "dr-grpo",
                    "cispo", "rloo", "reinforce++", "ppo", "distill"]))'
                  message: is only for an RL algorithm
                  fieldPath: .sampling
                - rule: '!((self.?maxRounds.hasValue()) && !(self.?name.orValue("") in ["grpo", "dapo", "gspo", "dr-grpo",
                    "cispo", "rloo", "reinforce++", "ppo", "distill"]))'
                  message: is only for an RL algorithm
                  fieldPath: .maxRounds
                - rule: '!((self.?discount.hasValue()) && !(self.?name.orValue("") in ["grpo", "dapo", "gspo", "dr-grpo",
                    "cispo", "rloo", "reinforce++", "ppo", "distill"]))'
                  message: is only for an RL algorithm
                  fieldPath: .discount
                - rule: '!((self.?overlongPenalty.hasValue()) && !(self.?name.orValue("") in ["grpo", "dapo", "gspo", "dr-grpo",
                    "cispo", "rloo", "reinforce++", "ppo", "distill"]))'
                  message: is only for an RL algorithm
                  fieldPath: .overlongPenalty
                - rule: '!((self.?maskCutOff.hasValue()) && !(self.?name.orValue("") in ["grpo", "dapo", "gspo", "dr-grpo",
                    "cispo", "rloo", "reinforce++", "ppo", "distill"]))'
                  message: is only for an RL algorithm
                  fieldPath: .maskCutOff
                - rule: '!((self.?expert.hasValue()) && !(self.?name.orValue("") in ["grpo", "dapo", "gspo", "dr-grpo", "cispo",
                    "rloo", "reinforce++", "ppo", "distill"]))'
                  message: is only for an RL algorithm
                  fieldPath: .expert
                - rule: '!((self.?importanceSampling.hasValue()) && !(self.?name.orValue("") in ["grpo", "dapo", "gspo", "dr-grpo",
                    "cispo", "rloo", "reinforce++", "ppo", "distill"]))'
                  message: is only for an RL algorithm
                  fieldPath: .importanceSampling
                - rule: '!((self.?importanceCap.hasValue()) && !(self.?name.orValue("") in ["grpo", "dapo", "gspo", "dr-grpo",
                    "cispo", "rloo", "reinforce++", "ppo", "distill"]))'
                  message: is only for an RL algorithm
                  fieldPath: .importanceCap
                - rule: '!((self.?teacher.hasValue()) && !(self.?name.orValue("") in ["grpo", "dapo", "gspo", "dr-grpo", "cispo",
                    "rloo", "reinforce++", "ppo", "distill"]))'
                  message: is only for an RL algorithm
                  fieldPath: .teacher
                - rule: '!((self.?aggregation.hasValue()) && !(self.?name.orValue("") in ["grpo", "dapo", "gspo", "dr-grpo",
                    "cispo", "rloo", "reinforce++", "ppo", "distill", "sft"]))'
                  message: is only for grpo, dapo, gspo, dr-grpo, cispo, rloo, reinforce++, ppo, distill or sft
                  fieldPath: .aggregation
                - rule: '!((self.?gaeLambda.hasValue()) && !(self.?name.orValue("") in ["ppo"]))'
                  message: is only for ppo
                  fieldPath: .gaeLambda
                - rule: '!((self.?critic.hasValue()) && !(self.?name.orValue("") in ["ppo"]))'
                  message: is only for ppo
                  fieldPath: .critic
                - rule: '!((self.?beta.hasValue()) && !(self.?name.orValue("") in ["dpo"]))'
                  message: is only for dpo
                  fieldPath: .beta
                - rule: '!((self.?labelSmoothing.hasValue()) && !(self.?name.orValue("") in ["dpo", "reward-model"]))'
                  message: is only for dpo or reward-model
                  fieldPath: .labelSmoothing
                - rule: '!((self.?clip.hasValue()) && ((self.?loss.orValue("") in ["reinforce"]) || (!(self.?loss.hasValue())
                    && (self.?name.orValue("") in ["rloo"]))))'
                  message: the loss reinforce has no ratio to clip
                  fieldPath: .clip
                - rule: '!((self.?maxRounds.hasValue()) && ((self.?sampling.orValue("") in ["all"]) || (!(self.?sampling.hasValue())
                    && (self.?name.orValue("") in ["grpo", "gspo", "dr-grpo", "cispo", "rloo", "reinforce++", "ppo", "distill"]))))'
                  message: needs a sampling that leaves groups out
                  fieldPath: .maxRounds
                - rule: '!((self.?roundSize.hasValue()) && ((self.?sampling.orValue("") in ["all"]) || (!(self.?sampling.hasValue())
                    && (self.?name.orValue("dapo") != "dapo"))))'
                  message: needs a sampling that leaves groups out
                  fieldPath: .roundSize
                - rule: '!((self.?filterMetric.hasValue()) && ((self.?sampling.orValue("") in ["all"]) || (!(self.?sampling.hasValue())
                    && (self.?name.orValue("dapo") != "dapo"))))'
                  message: needs a sampling that leaves groups out
                  fieldPath: .filterMetric
                - rule: '!((self.?discount.hasValue()) && ((self.?advantage.orValue("") in ["group-normalized", "group-centered",
                    "leave-one-out", "leave-one-out-normalized"]) || (!(self.?advantage.hasValue()) && (self.?name.orValue("")
                    in ["grpo", "dapo", "gspo", "dr-grpo", "cispo", "rloo", "distill"]))))'
                  message: needs an advantage for each token, such as batch-normalized or gae
                  fieldPath: .discount
                - rule: '!((((((self.?kl.?estimator.hasValue()) || (self.?kl.?inReward.hasValue())) || (self.?kl.?limit.hasValue()))
                    || (self.?kl.?ratioWeighted.hasValue())) && !(self.?kl.?coefficient.hasValue())) && !(self.?name.orValue("")
                    in ["ppo", "reinforce++"]))'
                  message: needs a coefficient, which is 0 in this preset
                  fieldPath: .kl
                - rule: '!((self.?updates.?miniBatchSize.hasValue()) && (self.?updates.?miniBatches.hasValue()))'
                  message: give it or miniBatches, not both
                  fieldPath: .updates.miniBatchSize
                - rule: '!((self.?clip.?dual.hasValue()) && ((self.?loss.orValue("") in ["cispo"]) || (!(self.?loss.hasValue())
                    && (self.?name.orValue("") in ["cispo"]))))'
                  message: the loss cispo bounds the ratio by clip.high alone
                  fieldPath: .clip.dual
                - rule: '!(((self.?overlongPenalty.?factor.hasValue()) && !(self.?overlongPenalty.?share.hasValue())) && (self.?name.orValue("dapo")
                    != "dapo"))'
                  message: needs a share, which is 0 in this preset
                  fieldPath: .overlongPenalty
                - rule: '!((self.?loss.orValue("") in ["clipped", "sequence-clipped", "cispo", "reinforce"]) && (self.?name.orValue("")
                    in ["sft", "dpo", "reward-model"]))'
                  message: is only for an RL algorithm
                  fieldPath: .loss
                - rule: '!((self.?loss.orValue("") in ["likelihood"]) && (self.?name.orValue("sft") != "sft"))'
                  message: likelihood is only for sft
                  fieldPath: .loss
                - rule: '!((self.?loss.orValue("") in ["sigmoid"]) && !(self.?name.orValue("") in ["dpo", "reward-model"]))'
                  message: sigmoid is only for dpo or reward-model
                  fieldPath: .loss
                - rule: '!((self.?advantage.orValue("") in ["gae"]) && (self.?name.orValue("ppo") != "ppo"))'
                  message: 'gae needs the critic of name: ppo'
                  fieldPath: .advantage
                - rule: '!((self.?name.orValue("") in ["ppo"]) && (self.?advantage.orValue("") in ["group-normalized", "group-centered",
                    "leave-one-out", "leave-one-out-normalized", "batch-normalized", "none"]))'
                  message: would leave the critic unused; use gae, or another algorithm
                  fieldPath: .advantage
                - rule: '!((((self.?groupSize.orValue(0) in [1]) || (!(self.?groupSize.hasValue()) && (self.?name.orValue("")
                    in ["ppo", "reinforce++"]))) && ((self.?advantage.orValue("") in ["group-normalized", "group-centered",
                    "leave-one-out", "leave-one-out-normalized"]) || (!(self.?advantage.hasValue()) && (self.?name.orValue("")
                    in ["grpo", "dapo", "gspo", "dr-grpo", "cispo", "rloo", "distill"])))) && ((self.?advantage.hasValue())
                    || (self.?name.orValue("distill") != "distill")))'
                  message: must be 2 or more, since this advantage compares a prompt's completions
                  fieldPath: .groupSize
                - rule: '!(((self.?groupSize.orValue(0) in [1]) || (!(self.?groupSize.hasValue()) && (self.?name.orValue("")
                    in ["ppo", "reinforce++"]))) && (self.?sampling.orValue("") in ["dynamic"]))'
                  message: must be 2 or more for dynamic sampling
                  fieldPath: .groupSize
                - rule: '!((self.?importanceCap.hasValue()) && (self.?importanceSampling.orValue("") in ["none"]))'
                  message: 'importanceSampling: none has no weights to cap'
                  fieldPath: .importanceCap
                - rule: '!((self.?importanceFloor.hasValue()) && !(self.?importanceSampling.orValue("") in ["icepop"]))'
                  message: 'needs importanceSampling: icepop'
                  fieldPath: .importanceFloor
                - rule: '!((self.?dppoThreshold.hasValue()) && !(self.?importanceSampling.orValue("") in ["dppo"]))'
                  message: 'needs importanceSampling: dppo'
                  fieldPath: .dppoThreshold
                - rule: '!((self.?critic.?revision.hasValue()) && !(self.?critic.?model.hasValue()))'
                  message: needs critic.model
                  fieldPath: .critic.revision
                description: The algorithm, which turns data and rewards into updates.
                default:
                  name: grpo
              data:
                type: object
                properties:
                  train:
                    type: object
                    properties:
                      path:
                        type: string
                        minLength: 1
                        maxLength: 1024
                        description: A Hugging Face data set id; a file, a folder or a glob; or the generated task `builtin:counting`.
                          With `rows`, it is `builtin:environment` for the environment's own tasks, or a `module:function`
                          that makes a row from its number.
                      rows:
                        type: integer
                        maximum: 1000000
                        minimum: 1
                        description: The number of rows to generate.
                      firstRow:
                        type: integer
                        maximum: 2000000000
                        minimum: 0
                        description: The number of the first generated row. Defaults to 0, or in `eval` to 1,000,000,000.
                      subset:
                        type: string
                        minLength: 1
                        maxLength: 1024
                        description: The configuration of a Hugging Face data set.
                      split:
                        type: string
                        minLength: 1
                        maxLength: 1024
                        description: The split of a Hugging Face data set. Defaults to `train`.
                      revision:
                        type: string
                        maxLength: 512
                        pattern: ^\S+$
                        description: A branch, tag or commit of a Hugging Face data set. Defaults to `main`. The run keeps
                          the commit that its first attempt finds.
                      columns:
                        type: object
                        properties:
                          prompt:
                            type: string
                            minLength: 1
                            maxLength: 1024
                            description: The column of prompts, as text or chat messages. Defaults to the one named prompt,
                              question, problem, query, instruction, messages or conversations.
                          answer:
                            type: string
                            minLength: 1
                            maxLength: 1024
                            description: The column that rewards get as `answer`, with numbers as text. For SFT, it stands
                              for `reply`. Defaults to verl's `reward_model.ground_truth`; or the first there is of answer,
                              final_answer, ground_truth, solution, target, completion, response and output; or the assistant's
                              turn that ends the prompt; or label.
                          reply:
                            type: string
                            minLength: 1
                            maxLength: 1024
                            description: The column of completions that SFT learns. Defaults to the prompt's own assistant
                              turns, or the first there is of completion, response, output, answer and chosen.
                          text:
                            type: string
                            minLength: 1
                            maxLength: 1024
                            description: A column of plain text, all of which SFT learns. Defaults to text, if there is no
                              column of prompts.
                          chosen:
                            type: string
                            minLength: 1
                            maxLength: 1024
                            description: The column of the pairs' preferred completions. Defaults to chosen or chosen_messages,
                              or in ms-swift's layout to messages or response.
                          rejected:
                            type: string
                            minLength: 1
                            maxLength: 1024
                            description: The column of the pairs' rejected completions. Defaults to rejected, rejected_messages
                              or rejected_response.
                          images:
                            type: string
                            minLength: 1
                            maxLength: 1024
                            description: The column of images, for a vision-language model. Defaults to images or image.
                        x-kubernetes-validations:
                        - rule: '!((self.?text.hasValue()) && (((self.?prompt.hasValue()) || (self.?reply.hasValue())) ||
                            (self.?answer.hasValue())))'
                          message: is learned whole; give it alone
                          fieldPath: .text
                        description: Says which columns hold the prompt, the answer and so on.
                        default: {}
                      promptTemplate:
                        type: string
                        minLength: 1
                        maxLength: 32768
                        description: Builds the prompt from several columns, as in `{context} {question}` or `{extra_info.question}`.
                          Without it, the prompt is one column.
                    required:
                    - path
                    x-kubernetes-validations:
                    - rule: '!((self.?firstRow.hasValue()) && !(self.?rows.hasValue()))'
                      message: needs rows
                      fieldPath: .firstRow
                    - rule: '!((self.?promptTemplate.hasValue()) && ((self.?columns.?prompt.hasValue()) || (self.?columns.?text.hasValue())))'
                      message: takes the place of columns.prompt and columns.text; give only one of them
                      fieldPath: .promptTemplate
                    - rule: '!self.path.startsWith(''builtin:'') || self.path in [''builtin:counting'', ''builtin:environment'']'
                      message: the tasks are builtin:counting, builtin:environment
                      fieldPath: .path
                    - rule: 'has(self.rows) ? self.path.matches(''^[A-Za-z_][A-Za-z0-9_.]*:[A-Za-z_][A-Za-z0-9_]*$'') && self.path
                        != ''builtin:counting'' : self.path != ''builtin:environment'''
                      message: give it if path is builtin:environment or a module:function, and not otherwise
                      fieldPath: .rows
                    - rule: '!has(self.subset) || !(has(self.rows) || self.path.startsWith(''builtin:'') || [''.jsonl'', ''.ndjson'',
                        ''.json''].exists(suffix, self.path.endsWith(suffix)))'
                      message: only a Hugging Face data set has one
                      fieldPath: .subset
                    - rule: '!has(self.split) || !(has(self.rows) || self.path.startsWith(''builtin:'') || [''.jsonl'', ''.ndjson'',
                        ''.json''].exists(suffix, self.path.endsWith(suffix)))'
                      message: only a Hugging Face data set has one
                      fieldPath: .split
                    - rule: '!has(self.revision) || !(has(self.rows) || self.path.startsWith(''builtin:'') || [''.jsonl'',
                        ''.ndjson'', ''.json''].exists(suffix, self.path.endsWith(suffix)))'
                      message: only a Hugging Face data set has one
                      fieldPath: .revision
                    description: The rows to train on.
                  mixture:
                    type: array
                    items:
                      type: object
                      properties:
                        path:
                          type: string
                          minLength: 1
                          maxLength: 1024
                          description: A Hugging Face data set id; a file, a folder or a glob; or the generated task `builtin:counting`.
                            With `rows`, it is `builtin:environment` for the environment's own tasks, or a `module:function`
                            that makes a row from its number.
                        rows:
                          type: integer
                          maximum: 1000000
                          minimum: 1
                          description: The number of rows to generate.
                        firstRow:
                          type: integer
                          maximum: 2000000000
                          minimum: 0
                          description: The number of the first generated row. Defaults to 0, or in `eval` to 1,000,000,000.
                        subset:
                          type: string
                          minLength: 1
                          maxLength: 1024
                          description: The configuration of a Hugging Face data set.
                        split:
                          type: string
                          minLength: 1
                          maxLength: 1024
                          description: The split of a Hugging Face data set. Defaults to `train`.
                        revision:
                          type: string
                          maxLength: 512
                          pattern: ^\S+$
                          description: A branch, tag or commit of a Hugging Face data set. Defaults to `main`. The run keeps
                            the commit that its first attempt finds.
                        columns:
                          type: object
                          properties:
                            prompt:
                              type: string
                              minLength: 1
                              maxLength: 1024
                              description: The column of prompts, as text or chat messages. Defaults to the one named prompt,
                                question, problem, query, instruction, messages or conversations.
                            answer:
                              type: string
                              minLength: 1
                              maxLength: 1024
                              description: The column that rewards get as `answer`, with numbers as text. For SFT, it stands
                                for `reply`. Defaults to verl's `reward_model.ground_truth`; or the first there is of answer,
                                final_answer, ground_truth, solution, target, completion, response and output; or the assistant's
                                turn that ends the prompt; or label.
                            reply:
                              type: string
                              minLength: 1
                              maxLength: 1024
                              description: The column of completions that SFT learns. Defaults to the prompt's own assistant
                                turns, or the first there is of completion, response, output, answer and chosen.
                            text:
                              type: string
                              minLength: 1
                              maxLength: 1024
                              description: A column of plain text, all of which SFT learns. Defaults to text, if there is
                                no column of prompts.
                            chosen:
                              type: string
                              minLength: 1
                              maxLength: 1024
                              description: The column of the pairs' preferred completions. Defaults to chosen or chosen_messages,
                                or in ms-swift's layout to messages or response.
                            rejected:
                              type: string
                              minLength: 1
                              maxLength: 1024
                              description: The column of the pairs' rejected completions. Defaults to rejected, rejected_messages
                                or rejected_response.
                            images:
                              type: string
                              minLength: 1
                              maxLength: 1024
                              description: The column of images, for a vision-language model. Defaults to images or image.
                          x-kubernetes-validations:
                          - rule: '!((self.?text.hasValue()) && (((self.?prompt.hasValue()) || (self.?reply.hasValue())) ||
                              (self.?answer.hasValue())))'
                            message: is learned whole; give it alone
                            fieldPath: .text
                          description: Says which columns hold the prompt, the answer and so on.
                          default: {}
                        promptTemplate:
                          type: string
                          minLength: 1
                          maxLength: 32768
                          description: Builds the prompt from several columns, as in `{context} {question}` or `{extra_info.question}`.
                            Without it, the prompt is one column.
                        rewards:
                          type: array
                          items:
                            type: object
                            properties:
                              name:
                                type: string
                                maxLength: 200
                                pattern: ^(math|exact|regex|format|length|code|reward-model|judge|[A-Za-z_][A-Za-z0-9_]*(\.[A-Za-z_][A-Za-z0-9_]*)*:[A-Za-z_][A-Za-z0-9_]*)$
                                description: See `spec.rewards`.
                              label:
                                type: string
                                maxLength: 63
                                pattern: ^[A-Za-z0-9][-A-Za-z0-9_.]*$
                                description: See `spec.rewards`.
                              weight:
                                type: number
                                default: 1.0
                                description: See `spec.rewards`.
                              args:
                                type: object
                                description: See `spec.rewards`.
                                x-kubernetes-preserve-unknown-fields: true
                              timeoutSeconds:
                                type: integer
                                maximum: 86400
                                minimum: 1
                                description: See `spec.rewards`.
                              pattern:
                                type: string
                                minLength: 1
                                maxLength: 1024
                                description: See `spec.rewards`.
                              ignoreCase:
                                type: boolean
                                description: See `spec.rewards`.
                              thinkTag:
                                type: string
                                maxLength: 63
                                pattern: ^[A-Za-z0-9][-A-Za-z0-9_.]*$
                                description: See `spec.rewards`.
                              answerTag:
                                type: string
                                maxLength: 63
                                pattern: ^[A-Za-z0-9][-A-Za-z0-9_.]*$
                                description: See `spec.rewards`.
                              targetTokens:
                                type: integer
                                maximum: 1048576
                                minimum: 0
                                description: See `spec.rewards`.
                              model:
                                type: string
                                maxLength: 63
                                pattern: ^[A-Za-z0-9][-A-Za-z0-9_.]*$
                                description: See `spec.rewards`.
                              prompt:
                                type: string
                                minLength: 1
                                maxLength: 32768
                                description: See `spec.rewards`.
                              maxScore:
                                type: number
                                maximum: 1000000
                                exclusiveMinimum: true
                                description: See `spec.rewards`.
                                minimum: 0
                            required:
                            - name
                            x-kubernetes-validations:
                            - rule: '!((self.?args.hasValue()) && (self.?name.orValue("") in ["math", "exact", "regex", "format",
                                "length", "code", "reward-model", "judge"]))'
                              message: only for module:function; remove it
                              fieldPath: .args
                            - rule: '!((self.?timeoutSeconds.hasValue()) && (self.?name.orValue("") in ["exact", "format",
                                "length", "reward-model", "judge"]))'
                              message: only for math, regex, code or module:function; remove it
                              fieldPath: .timeoutSeconds
                            - rule: '!((self.?pattern.hasValue()) && !(self.?name.orValue("") in ["regex", "exact", "judge"]))'
                              message: only for regex, exact or judge; remove it
                              fieldPath: .pattern
                            - rule: '!((self.?ignoreCase.hasValue()) && !(self.?name.orValue("") in ["regex", "exact"]))'
                              message: only for regex or exact; remove it
                              fieldPath: .ignoreCase
                            - rule: '!((self.?thinkTag.hasValue()) && !(self.?name.orValue("") in ["format"]))'
                              message: only for format; remove it
                              fieldPath: .thinkTag
                            - rule: '!((self.?answerTag.hasValue()) && !(self.?name.orValue("") in ["format"]))'
                              message: only for format; remove it
                              fieldPath: .answerTag
                            - rule: '!((self.?targetTokens.hasValue()) && !(self.?name.orValue("") in ["length"]))'
                              message: only for length; remove it
                              fieldPath: .targetTokens
                            - rule: '!((self.?model.hasValue()) && !(self.?name.orValue("") in ["reward-model", "judge"]))'
                              message: only for reward-model or judge; remove it
                              fieldPath: .model
                            - rule: '!((self.?prompt.hasValue()) && !(self.?name.orValue("") in ["judge"]))'
                              message: only for judge; remove it
                              fieldPath: .prompt
                            - rule: '!((self.?maxScore.hasValue()) && !(self.?name.orValue("") in ["judge"]))'
                              message: only for judge; remove it
                              fieldPath: .maxScore
                            - rule: '!((self.?name.orValue("") in ["regex"]) && !(self.?pattern.hasValue()))'
                              message: required for regex
                              fieldPath: .pattern
                            - rule: '!((self.?name.orValue("") in ["judge"]) && !(self.?prompt.hasValue()))'
                              message: required for judge
                              fieldPath: .prompt
                          minItems: 1
                          maxItems: 16
                          x-kubernetes-validations:
                          - rule: 'self.all(a, self.exists_one(b, (has(a.label) ? a.label : a.name) == (has(b.label) ? b.label
                              : b.name)))'
                            message: each name may be given once; give each its own label
                          description: The rewards for this set's rows, in place of `spec.rewards`.
                        workflow:
                          type: object
                          properties:
                            timeoutSeconds:
                              type: integer
                              maximum: 86400
                              minimum: 1
                              default: 600
                              description: See `spec.workflow`.
                            maxTurns:
                              type: integer
                              maximum: 4096
                              minimum: 1
                              default: 32
                              description: See `spec.workflow`.
                            retries:
                              type: integer
                              maximum: 10
                              minimum: 0
                              default: 1
                              description: See `spec.workflow`.
                            concurrency:
                              type: integer
                              maximum: 4096
                              minimum: 1
                              default: 256
                              description: See `spec.workflow`.
                            name:
                              type: string
                              maxLength: 200
                              pattern: ^([A-Za-z_][A-Za-z0-9_]*(\.[A-Za-z_][A-Za-z0-9_]*)*:[A-Za-z_][A-Za-z0-9_]*)$
                              description: See `spec.workflow`.
                            args:
                              type: object
                              description: See `spec.workflow`.
                              x-kubernetes-preserve-unknown-fields: true
                            tools:
                              type: array
                              items:
                                enum:
                                - shell
                                - python
                                type: string
                              minItems: 1
                              maxItems: 2
                              description: See `spec.workflow`.
                          x-kubernetes-validations:
                          - rule: '!!((self.?name.hasValue()) || (self.?tools.hasValue()))'
                            message: required, or else tools
                            fieldPath: .name
                          - rule: '!((self.?tools.hasValue()) && (self.?name.hasValue()))'
                            message: a function of yours chooses its tools itself, in episode.chat; remove it
                            fieldPath: .tools
                          - rule: '!((self.?args.hasValue()) && !(self.?name.hasValue()))'
                            message: needs name, the function that takes them
                            fieldPath: .args
                          description: The workflow for this set's rows, in place of the run's workflow or environment.
                        environment:
                          type: object
                          properties:
                            timeoutSeconds:
                              type: integer
                              maximum: 86400
                              minimum: 1
                              default: 600
                              description: See `spec.environment`.
                            maxTurns:
                              type: integer
                              maximum: 4096
                              minimum: 1
                              default: 32
                              description: See `spec.environment`.
                            retries:
                              type: integer
                              maximum: 10
                              minimum: 0
                              default: 1
                              description: See `spec.environment`.
                            concurrency:
                              type: integer
                              maximum: 4096
                              minimum: 1
                              default: 256
                              description: See `spec.environment`.
                            nodeSelector:
                              type: object
                              maxLength: 32
                              description: See `spec.environment`.
                              additionalProperties:
                                type: string
                                maxLength: 63
                                pattern: ^([A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?)?$
                            tolerations:
                              type: array
                              items:
                                type: object
                                properties:
                                  key:
                                    type: string
                                    minLength: 1
                                    maxLength: 1024
                                    description: See `spec.environment`.
                                  operator:
                                    enum:
                                    - Equal
                                    - Exists
                                    type: string
                                    description: See `spec.environment`.
                                  value:
                                    type: string
                                    maxLength: 63
                                    pattern: ^([A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?)?$
                                    description: See `spec.environment`.
                                  effect:
                                    enum:
                                    - NoSchedule
                                    - PreferNoSchedule
                                    - NoExecute
                                    type: string
                                    description: See `spec.environment`.
                                  tolerationSeconds:
                                    type: integer
                                    description: See `spec.environment`.
                                x-kubernetes-validations:
                                - rule: 'has(self.operator) && self.operator == ''Exists'' ? !has(self.value) || self.value
                                    == '''' : has(self.key)'
                                  message: 'give a key, or operator: Exists; and with Exists, give no value'
                              maxItems: 32
                              description: See `spec.environment`.
                            podTemplate:
                              type: object
                              properties:
                                metadata:
                                  type: object
                                  description: See `spec.environment`.
                                  x-kubernetes-preserve-unknown-fields: true
                                spec:
                                  type: object
                                  description: See `spec.environment`.
                                  x-kubernetes-preserve-unknown-fields: true
                              description: See `spec.environment`.
                            kind:
                              enum:
                              - openenv
                              - verifiers
                              - reasoning-gym
                              type: string
                              description: See `spec.environment`.
                            name:
                              type: string
                              maxLength: 512
                              pattern: ^\S+$
                              description: See `spec.environment`.
                            args:
                              type: object
                              description: See `spec.environment`.
                              x-kubernetes-preserve-unknown-fields: true
                            renderer:
                              type: string
                              maxLength: 512
                              pattern: ^\S+$
                              description: See `spec.environment`.
                            packages:
                              type: array
                              items:
                                type: string
                                maxLength: 512
                                pattern: ^[A-Za-z0-9][ -~]*$
                              maxItems: 64
                              description: See `spec.environment`.
                            image:
                              type: string
                              maxLength: 512
                              pattern: ^\S+$
                              description: See `spec.environment`.
                            port:
                              type: integer
                              maximum: 65535
                              minimum: 1
                              description: See `spec.environment`.
                            replicas:
                              type: integer
                              maximum: 64
                              minimum: 1
                              description: See `spec.environment`.
                            cpu:
                              x-kubernetes-int-or-string: true
                              pattern: ^([0-9]*[1-9][0-9]*(\.[0-9]+)?|0?\.[0-9]*[1-9][0-9]*)m?$
                              maxLength: 32
                              minimum: 1
                              description: See `spec.environment`.
                            memory:
                              type: string
                              pattern: ^([0-9]*[1-9][0-9]*(\.[0-9]+)?|0?\.[0-9]*[1-9][0-9]*)([MGT]i?)$
                              maxLength: 32
                              description: See `spec.environment`.
                            env:
                              type: array
                              items:
                                type: object
                                properties:
                                  name:
                                    type: string
                                    maxLength: 253
                                    pattern: ^[-._a-zA-Z][-._a-zA-Z0-9]*$
                                    description: See `spec.environment`.
                                  value:
                                    type: string
                                    maxLength: 32768
                                    description: See `spec.environment`.
                                  valueFrom:
                                    type: object
                                    properties:
                                      secretKeyRef:
                                        type: object
                                        properties:
                                          name:
                                            type: string
                                            maxLength: 253
                                            pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                                            description: See `spec.environment`.
                                          optional:
                                            type: boolean
                                            description: See `spec.environment`.
                                          key:
                                            type: string
                                            minLength: 1
                                            maxLength: 1024
                                            description: See `spec.environment`.
                                        required:
                                        - name
                                        - key
                                        description: See `spec.environment`.
                                      configMapKeyRef:
                                        type: object
                                        properties:
                                          name:
                                            type: string
                                            maxLength: 253
                                            pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                                            description: See `spec.environment`.
                                          optional:
                                            type: boolean
                                            description: See `spec.environment`.
                                          key:
                                            type: string
                                            minLength: 1
                                            maxLength: 1024
                                            description: See `spec.environment`.
                                        required:
                                        - name
                                        - key
                                        description: See `spec.environment`.
                                      fieldRef:
                                        type: object
                                        properties:
                                          fieldPath:
                                            type: string
                                            minLength: 1
                                            maxLength: 1024
                                            description: See `spec.environment`.
                                        required:
                                        - fieldPath
                                        description: See `spec.environment`.
                                    x-kubernetes-validations:
                                    - rule: '[has(self.secretKeyRef), has(self.configMapKeyRef), has(self.fieldRef)].exists_one(given,
                                        given)'
                                      message: give exactly one of secretKeyRef, configMapKeyRef, fieldRef
                                    description: See `spec.environment`.
                                required:
                                - name
                                x-kubernetes-validations:
                                - rule: '!(has(self.value) && has(self.valueFrom))'
                                  message: give value or valueFrom, not both
                                - rule: '!(self.name in [''RAY_AUTH_MODE'', ''RAY_AUTH_TOKEN''])'
                                  message: the operator sets this variable
                                  fieldPath: .name
                              maxItems: 16
                              description: See `spec.environment`.
                            allowEgress:
                              type: boolean
                              default: false
                              description: See `spec.environment`.
                          required:
                          - kind
                          x-kubernetes-validations:
                          - rule: '!(!(self.?name.hasValue()) && (((self.?kind.orValue("openenv") != "openenv") || !(self.?image.hasValue()))
                              || (self.?packages.hasValue())))'
                            message: required, unless the kind is openenv and an image without packages starts the server
                              itself
                            fieldPath: .name
                          - rule: '!((self.?port.hasValue()) && (self.?name.hasValue()))'
                            message: is only for an image that starts the server itself; remove it, or name
                            fieldPath: .port
                          - rule: '!((self.?renderer.hasValue()) && (self.?kind.orValue("verifiers") != "verifiers"))'
                            message: is only for the kind verifiers; remove it
                            fieldPath: .renderer
                          description: The environment for this set's rows, in place of the run's workflow or environment.
                        name:
                          type: string
                          maxLength: 63
                          pattern: ^[A-Za-z0-9][-A-Za-z0-9_.]*$
                          description: The name of this source in the metrics.
                        weight:
                          type: number
                          maximum: 1000000000
                          exclusiveMinimum: true
                          default: 1.0
                          description: The relative share of the rows that this source gives, whatever its size.
                          minimum: 0
                        teacher:
                          type: string
                          maxLength: 63
                          pattern: ^[A-Za-z0-9][-A-Za-z0-9_.]*$
                          description: The teacher for this source's rows, in place of `spec.algorithm.teacher`.
                      required:
                      - path
                      - name
                      x-kubernetes-validations:
                      - rule: '!((self.?firstRow.hasValue()) && !(self.?rows.hasValue()))'
                        message: needs rows
                        fieldPath: .firstRow
                      - rule: '!((self.?promptTemplate.hasValue()) && ((self.?columns.?prompt.hasValue()) || (self.?columns.?text.hasValue())))'
                        message: takes the place of columns.prompt and columns.text; give only one of them
                        fieldPath: .promptTemplate
                      - rule: '!self.path.startsWith(''builtin:'') || self.path in [''builtin:counting'', ''builtin:environment'']'
                        message: the tasks are builtin:counting, builtin:environment
                        fieldPath: .path
                      - rule: 'has(self.rows) ? self.path.matches(''^[A-Za-z_][A-Za-z0-9_.]*:[A-Za-z_][A-Za-z0-9_]*$'') &&
                          self.path != ''builtin:counting'' : self.path != ''builtin:environment'''
                        message: give it if path is builtin:environment or a module:function, and not otherwise
                        fieldPath: .rows
                      - rule: '!has(self.subset) || !(has(self.rows) || self.path.startsWith(''builtin:'') || [''.jsonl'',
                          ''.ndjson'', ''.json''].exists(suffix, self.path.endsWith(suffix)))'
                        message: only a Hugging Face data set has one
                        fieldPath: .subset
                      - rule: '!has(self.split) || !(has(self.rows) || self.path.startsWith(''builtin:'') || [''.jsonl'',
                          ''.ndjson'', ''.json''].exists(suffix, self.path.endsWith(suffix)))'
                        message: only a Hugging Face data set has one
                        fieldPath: .split
                      - rule: '!has(self.revision) || !(has(self.rows) || self.path.startsWith(''builtin:'') || [''.jsonl'',
                          ''.ndjson'', ''.json''].exists(suffix, self.path.endsWith(suffix)))'
                        message: only a Hugging Face data set has one
                        fieldPath: .revision
                      - rule: '!((self.?environment.hasValue()) && (self.?workflow.hasValue()))'
                        message: give it or workflow, not both
                        fieldPath: .environment
                    minItems: 1
                    maxItems: 16
                    description: In place of `train`, mixes several sources by weight.
                  eval:
                    type: array
                    items:
                      type: object
                      properties:
                        path:
                          type: string
                          minLength: 1
                          maxLength: 1024
                          description: A Hugging Face data set id; a file, a folder or a glob; or the generated task `builtin:counting`.
                            With `rows`, it is `builtin:environment` for the environment's own tasks, or a `module:function`
                            that makes a row from its number.
                        rows:
                          type: integer
                          maximum: 1000000
                          minimum: 1
                          description: The number of rows to generate.
                        firstRow:
                          type: integer
                          maximum: 2000000000
                          minimum: 0
                          description: The number of the first generated row. Defaults to 0, or in `eval` to 1,000,000,000.
                        subset:
                          type: string
                          minLength: 1
                          maxLength: 1024
                          description: The configuration of a Hugging Face data set.
                        split:
                          type: string
                          minLength: 1
                          maxLength: 1024
                          description: The split of a Hugging Face data set. Defaults to `train`.
                        revision:
                          type: string
                          maxLength: 512
                          pattern: ^\S+$
                          description: A branch, tag or commit of a Hugging Face data set. Defaults to `main`. The run keeps
                            the commit that its first attempt finds.
                        columns:
                          type: object
                          properties:
                            prompt:
                              type: string
                              minLength: 1
                              maxLength: 1024
                              description: The column of prompts, as text or chat messages. Defaults to the one named prompt,
                                question, problem, query, instruction, messages or conversations.
                            answer:
                              type: string
                              minLength: 1
                              maxLength: 1024
                              description: The column that rewards get as `answer`, with numbers as text. For SFT, it stands
                                for `reply`. Defaults to verl's `reward_model.ground_truth`; or the first there is of answer,
                                final_answer, ground_truth, solution, target, completion, response and output; or the assistant's
                                turn that ends the prompt; or label.
                            reply:
                              type: string
                              minLength: 1
                              maxLength: 1024
                              description: The column of completions that SFT learns. Defaults to the prompt's own assistant
                                turns, or the first there is of completion, response, output, answer and chosen.
                            text:
                              type: string
                              minLength: 1
                              maxLength: 1024
                              description: A column of plain text, all of which SFT learns. Defaults to text, if there is
                                no column of prompts.
                            chosen:
                              type: string
                              minLength: 1
                              maxLength: 1024
                              description: The column of the pairs' preferred completions. Defaults to chosen or chosen_messages,
                                or in ms-swift's layout to messages or response.
                            rejected:
                              type: string
                              minLength: 1
                              maxLength: 1024
                              description: The column of the pairs' rejected completions. Defaults to rejected, rejected_messages
                                or rejected_response.
                            images:
                              type: string
                              minLength: 1
                              maxLength: 1024
                              description: The column of images, for a vision-language model. Defaults to images or image.
                          x-kubernetes-validations:
                          - rule: '!((self.?text.hasValue()) && (((self.?prompt.hasValue()) || (self.?reply.hasValue())) ||
                              (self.?answer.hasValue())))'
                            message: is learned whole; give it alone
                            fieldPath: .text
                          description: Says which columns hold the prompt, the answer and so on.
                          default: {}
                        promptTemplate:
                          type: string
                          minLength: 1
                          maxLength: 32768
                          description: Builds the prompt from several columns, as in `{context} {question}` or `{extra_info.question}`.
                            Without it, the prompt is one column.
                        rewards:
                          type: array
                          items:
                            type: object
                            properties:
                              name:
                                type: string
                                maxLength: 200
                                pattern: ^(math|exact|regex|format|length|code|reward-model|judge|[A-Za-z_][A-Za-z0-9_]*(\.[A-Za-z_][A-Za-z0-9_]*)*:[A-Za-z_][A-Za-z0-9_]*)$
                                description: See `spec.rewards`.
                              label:
                                type: string
                                maxLength: 63
                                pattern: ^[A-Za-z0-9][-A-Za-z0-9_.]*$
                                description: See `spec.rewards`.
                              weight:
                                type: number
                                default: 1.0
                                description: See `spec.rewards`.
                              args:
                                type: object
                                description: See `spec.rewards`.
                                x-kubernetes-preserve-unknown-fields: true
                              timeoutSeconds:
                                type: integer
                                maximum: 86400
                                minimum: 1
                                description: See `spec.rewards`.
                              pattern:
                                type: string
                                minLength: 1
                                maxLength: 1024
                                description: See `spec.rewards`.
                              ignoreCase:
                                type: boolean
                                description: See `spec.rewards`.
                              thinkTag:
                                type: string
                                maxLength: 63
                                pattern: ^[A-Za-z0-9][-A-Za-z0-9_.]*$
                                description: See `spec.rewards`.
                              answerTag:
                                type: string
                                maxLength: 63
                                pattern: ^[A-Za-z0-9][-A-Za-z0-9_.]*$
                                description: See `spec.rewards`.
                              targetTokens:
                                type: integer
                                maximum: 1048576
                                minimum: 0
                                description: See `spec.rewards`.
                              model:
                                type: string
                                maxLength: 63
                                pattern: ^[A-Za-z0-9][-A-Za-z0-9_.]*$
                                description: See `spec.rewards`.
                              prompt:
                                type: string
                                minLength: 1
                                maxLength: 32768
                                description: See `spec.rewards`.
                              maxScore:
                                type: number
                                maximum: 1000000
                                exclusiveMinimum: true
                                description: See `spec.rewards`.
                                minimum: 0
                            required:
                            - name
                            x-kubernetes-validations:
                            - rule: '!((self.?args.hasValue()) && (self.?name.orValue("") in ["math", "exact", "regex", "format",
                                "length", "code", "reward-model", "judge"]))'
                              message: only for module:function; remove it
                              fieldPath: .args
                            - rule: '!((self.?timeoutSeconds.hasValue()) && (self.?name.orValue("") in ["exact", "format",
                                "length", "reward-model", "judge"]))'
                              message: only for math, regex, code or module:function; remove it
                              fieldPath: .timeoutSeconds
                            - rule: '!((self.?pattern.hasValue()) && !(self.?name.orValue("") in ["regex", "exact", "judge"]))'
                              message: only for regex, exact or judge; remove it
                              fieldPath: .pattern
                            - rule: '!((self.?ignoreCase.hasValue()) && !(self.?name.orValue("") in ["regex", "exact"]))'
                              message: only for regex or exact; remove it
                              fieldPath: .ignoreCase
                            - rule: '!((self.?thinkTag.hasValue()) && !(self.?name.orValue("") in ["format"]))'
                              message: only for format; remove it
                              fieldPath: .thinkTag
                            - rule: '!((self.?answerTag.hasValue()) && !(self.?name.orValue("") in ["format"]))'
                              message: only for format; remove it
                              fieldPath: .answerTag
                            - rule: '!((self.?targetTokens.hasValue()) && !(self.?name.orValue("") in ["length"]))'
                              message: only for length; remove it
                              fieldPath: .targetTokens
                            - rule: '!((self.?model.hasValue()) && !(self.?name.orValue("") in ["reward-model", "judge"]))'
                              message: only for reward-model or judge; remove it
                              fieldPath: .model
                            - rule: '!((self.?prompt.hasValue()) && !(self.?name.orValue("") in ["judge"]))'
                              message: only for judge; remove it
                              fieldPath: .prompt
                            - rule: '!((self.?maxScore.hasValue()) && !(self.?name.orValue("") in ["judge"]))'
                              message: only for judge; remove it
                              fieldPath: .maxScore
                            - rule: '!((self.?name.orValue("") in ["regex"]) && !(self.?pattern.hasValue()))'
                              message: required for regex
                              fieldPath: .pattern
                            - rule: '!((self.?name.orValue("") in ["judge"]) && !(self.?prompt.hasValue()))'
                              message: required for judge
                              fieldPath: .prompt
                          minItems: 1
                          maxItems: 16
                          x-kubernetes-validations:
                          - rule: 'self.all(a, self.exists_one(b, (has(a.label) ? a.label : a.name) == (has(b.label) ? b.label
                              : b.name)))'
                            message: each name may be given once; give each its own label
                          description: The rewards for this set's rows, in place of `spec.rewards`.
                        workflow:
                          type: object
                          properties:
                            timeoutSeconds:
                              type: integer
                              maximum: 86400
                              minimum: 1
                              default: 600
                              description: See `spec.workflow`.
                            maxTurns:
                              type: integer
                              maximum: 4096
                              minimum: 1
                              default: 32
                              description: See `spec.workflow`.
                            retries:
                              type: integer
                              maximum: 10
                              minimum: 0
                              default: 1
                              description: See `spec.workflow`.
                            concurrency:
                              type: integer
                              maximum: 4096
                              minimum: 1
                              default: 256
                              description: See `spec.workflow`.
                            name:
                              type: string
                              maxLength: 200
                              pattern: ^([A-Za-z_][A-Za-z0-9_]*(\.[A-Za-z_][A-Za-z0-9_]*)*:[A-Za-z_][A-Za-z0-9_]*)$
                              description: See `spec.workflow`.
                            args:
                              type: object
                              description: See `spec.workflow`.
                              x-kubernetes-preserve-unknown-fields: true
                            tools:
                              type: array
                              items:
                                enum:
                                - shell
                                - python
                                type: string
                              minItems: 1
                              maxItems: 2
                              description: See `spec.workflow`.
                          x-kubernetes-validations:
                          - rule: '!!((self.?name.hasValue()) || (self.?tools.hasValue()))'
                            message: required, or else tools
                            fieldPath: .name
                          - rule: '!((self.?tools.hasValue()) && (self.?name.hasValue()))'
                            message: a function of yours chooses its tools itself, in episode.chat; remove it
                            fieldPath: .tools
                          - rule: '!((self.?args.hasValue()) && !(self.?name.hasValue()))'
                            message: needs name, the function that takes them
                            fieldPath: .args
                          description: The workflow for this set's rows, in place of the run's workflow or environment.
                        environment:
                          type: object
                          properties:
                            timeoutSeconds:
                              type: integer
                              maximum: 86400
                              minimum: 1
                              default: 600
                              description: See `spec.environment`.
                            maxTurns:
                              type: integer
                              maximum: 4096
                              minimum: 1
                              default: 32
                              description: See `spec.environment`.
                            retries:
                              type: integer
                              maximum: 10
                              minimum: 0
                              default: 1
                              description: See `spec.environment`.
                            concurrency:
                              type: integer
                              maximum: 4096
                              minimum: 1
                              default: 256
                              description: See `spec.environment`.
                            nodeSelector:
                              type: object
                              maxLength: 32
                              description: See `spec.environment`.
                              additionalProperties:
                                type: string
                                maxLength: 63
                                pattern: ^([A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?)?$
                            tolerations:
                              type: array
                              items:
                                type: object
                                properties:
                                  key:
                                    type: string
                                    minLength: 1
                                    maxLength: 1024
                                    description: See `spec.environment`.
                                  operator:
                                    enum:
                                    - Equal
                                    - Exists
                                    type: string
                                    description: See `spec.environment`.
                                  value:
                                    type: string
                                    maxLength: 63
                                    pattern: ^([A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?)?$
                                    description: See `spec.environment`.
                                  effect:
                                    enum:
                                    - NoSchedule
                                    - PreferNoSchedule
                                    - NoExecute
                                    type: string
                                    description: See `spec.environment`.
                                  tolerationSeconds:
                                    type: integer
                                    description: See `spec.environment`.
                                x-kubernetes-validations:
                                - rule: 'has(self.operator) && self.operator == ''Exists'' ? !has(self.value) || self.value
                                    == '''' : has(self.key)'
                                  message: 'give a key, or operator: Exists; and with Exists, give no value'
                              maxItems: 32
                              description: See `spec.environment`.
                            podTemplate:
                              type: object
                              properties:
                                metadata:
                                  type: object
                                  description: See `spec.environment`.
                                  x-kubernetes-preserve-unknown-fields: true
                                spec:
                                  type: object
                                  description: See `spec.environment`.
                                  x-kubernetes-preserve-unknown-fields: true
                              description: See `spec.environment`.
                            kind:
                              enum:
                              - openenv
                              - verifiers
                              - reasoning-gym
                              type: string
                              description: See `spec.environment`.
                            name:
                              type: string
                              maxLength: 512
                              pattern: ^\S+$
                              description: See `spec.environment`.
                            args:
                              type: object
                              description: See `spec.environment`.
                              x-kubernetes-preserve-unknown-fields: true
                            renderer:
                              type: string
                              maxLength: 512
                              pattern: ^\S+$
                              description: See `spec.environment`.
                            packages:
                              type: array
                              items:
                                type: string
                                maxLength: 512
                                pattern: ^[A-Za-z0-9][ -~]*$
                              maxItems: 64
                              description: See `spec.environment`.
                            image:
                              type: string
                              maxLength: 512
                              pattern: ^\S+$
                              description: See `spec.environment`.
                            port:
                              type: integer
                              maximum: 65535
                              minimum: 1
                              description: See `spec.environment`.
                            replicas:
                              type: integer
                              maximum: 64
                              minimum: 1
                              description: See `spec.environment`.
                            cpu:
                              x-kubernetes-int-or-string: true
                              pattern: ^([0-9]*[1-9][0-9]*(\.[0-9]+)?|0?\.[0-9]*[1-9][0-9]*)m?$
                              maxLength: 32
                              minimum: 1
                              description: See `spec.environment`.
                            memory:
                              type: string
                              pattern: ^([0-9]*[1-9][0-9]*(\.[0-9]+)?|0?\.[0-9]*[1-9][0-9]*)([MGT]i?)$
                              maxLength: 32
                              description: See `spec.environment`.
                            env:
                              type: array
                              items:
                                type: object
                                properties:
                                  name:
                                    type: string
                                    maxLength: 253
                                    pattern: ^[-._a-zA-Z][-._a-zA-Z0-9]*$
                                    description: See `spec.environment`.
                                  value:
                                    type: string
                                    maxLength: 32768
                                    description: See `spec.environment`.
                                  valueFrom:
                                    type: object
                                    properties:
                                      secretKeyRef:
                                        type: object
                                        properties:
                                          name:
                                            type: string
                                            maxLength: 253
                                            pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                                            description: See `spec.environment`.
                                          optional:
                                            type: boolean
                                            description: See `spec.environment`.
                                          key:
                                            type: string
                                            minLength: 1
                                            maxLength: 1024
                                            description: See `spec.environment`.
                                        required:
                                        - name
                                        - key
                                        description: See `spec.environment`.
                                      configMapKeyRef:
                                        type: object
                                        properties:
                                          name:
                                            type: string
                                            maxLength: 253
                                            pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                                            description: See `spec.environment`.
                                          optional:
                                            type: boolean
                                            description: See `spec.environment`.
                                          key:
                                            type: string
                                            minLength: 1
                                            maxLength: 1024
                                            description: See `spec.environment`.
                                        required:
                                        - name
                                        - key
                                        description: See `spec.environment`.
                                      fieldRef:
                                        type: object
                                        properties:
                                          fieldPath:
                                            type: string
                                            minLength: 1
                                            maxLength: 1024
                                            description: See `spec.environment`.
                                        required:
                                        - fieldPath
                                        description: See `spec.environment`.
                                    x-kubernetes-validations:
                                    - rule: '[has(self.secretKeyRef), has(self.configMapKeyRef), has(self.fieldRef)].exists_one(given,
                                        given)'
                                      message: give exactly one of secretKeyRef, configMapKeyRef, fieldRef
                                    description: See `spec.environment`.
                                required:
                                - name
                                x-kubernetes-validations:
                                - rule: '!(has(self.value) && has(self.valueFrom))'
                                  message: give value or valueFrom, not both
                                - rule: '!(self.name in [''RAY_AUTH_MODE'', ''RAY_AUTH_TOKEN''])'
                                  message: the operator sets this variable
                                  fieldPath: .name
                              maxItems: 16
                              description: See `spec.environment`.
                            allowEgress:
                              type: boolean
                              default: false
                              description: See `spec.environment`.
                          required:
                          - kind
                          x-kubernetes-validations:
                          - rule: '!(!(self.?name.hasValue()) && (((self.?kind.orValue("openenv") != "openenv") || !(self.?image.hasValue()))
                              || (self.?packages.hasValue())))'
                            message: required, unless the kind is openenv and an image without packages starts the server
                              itself
                            fieldPath: .name
                          - rule: '!((self.?port.hasValue()) && (self.?name.hasValue()))'
                            message: is only for an image that starts the server itself; remove it, or name
                            fieldPath: .port
                          - rule: '!((self.?renderer.hasValue()) && (self.?kind.orValue("verifiers") != "verifiers"))'
                            message: is only for the kind verifiers; remove it
                            fieldPath: .renderer
                          description: The environment for this set's rows, in place of the run's workflow or environment.
                        name:
                          type: string
                          maxLength: 63
                          pattern: ^[A-Za-z0-9][-A-Za-z0-9_.]*$
                          default: test
                          description: The name of this set in the metrics, as in `eval/test/reward`.
                        maxRows:
                          type: integer
                          maximum: 1000000
                          minimum: 1
                          description: Takes only this many rows from the start. Defaults to all.
                        samples:
                          type: integer
                          maximum: 1024
                          minimum: 1
                          description: The number of completions for each row. Defaults to 1.
                        temperature:
                          type: number
                          maximum: 10
                          minimum: 0
                          description: The sampling temperature. 0 takes the likeliest token. Defaults to `rollout.temperature`.
                        topP:
                          type: number
                          maximum: 1
                          exclusiveMinimum: true
                          description: The set's own `rollout.topP`. 1 keeps all tokens.
                          minimum: 0
                        topK:
                          type: integer
                          maximum: 1048576
                          minimum: 0
                          description: The set's own `rollout.topK`. 0 keeps all tokens.
                        maxNewTokens:
                          type: integer
                          maximum: 1048576
                          minimum: 1
                          description: The set's own `rollout.maxNewTokens`, which may be higher or lower.
                        passAt:
                          type: array
                          items:
                            type: integer
                            maximum: 1024
                            minimum: 1
                          minItems: 1
                          maxItems: 8
                          description: The values of k for which pass@k is reported. Defaults to 1 and `samples`.
                        passLabel:
                          type: string
                          minLength: 1
                          maxLength: 1024
                          description: The reward that pass@k tests, by the LABEL of its metric `reward/LABEL`. Defaults to
                            the one that says right or wrong, which is `math` or `exact`, or else the workflow's `score`,
                            or else a function or judge.
                        passReward:
                          type: number
                          description: A completion passes if that reward, before its weight, is at least this. Defaults to
                            1.
                      required:
                      - path
                      x-kubernetes-validations:
                      - rule: '!((self.?firstRow.hasValue()) && !(self.?rows.hasValue()))'
                        message: needs rows
                        fieldPath: .firstRow
                      - rule: '!((self.?promptTemplate.hasValue()) && ((self.?columns.?prompt.hasValue()) || (self.?columns.?text.hasValue())))'
                        message: takes the place of columns.prompt and columns.text; give only one of them
                        fieldPath: .promptTemplate
                      - rule: '!self.path.startsWith(''builtin:'') || self.path in [''builtin:counting'', ''builtin:environment'']'
                        message: the tasks are builtin:counting, builtin:environment
                        fieldPath: .path
                      - rule: 'has(self.rows) ? self.path.matches(''^[A-Za-z_][A-Za-z0-9_.]*:[A-Za-z_][A-Za-z0-9_]*$'') &&
                          self.path != ''builtin:counting'' : self.path != ''builtin:environment'''
                        message: give it if path is builtin:environment or a module:function, and not otherwise
                        fieldPath: .rows
                      - rule: '!has(self.subset) || !(has(self.rows) || self.path.startsWith(''builtin:'') || [''.jsonl'',
                          ''.ndjson'', ''.json''].exists(suffix, self.path.endsWith(suffix)))'
                        message: only a Hugging Face data set has one
                        fieldPath: .subset
                      - rule: '!has(self.split) || !(has(self.rows) || self.path.startsWith(''builtin:'') || [''.jsonl'',
                          ''.ndjson'', ''.json''].exists(suffix, self.path.endsWith(suffix)))'
                        message: only a Hugging Face data set has one
                        fieldPath: .split
                      - rule: '!has(self.revision) || !(has(self.rows) || self.path.startsWith(''builtin:'') || [''.jsonl'',
                          ''.ndjson'', ''.json''].exists(suffix, self.path.endsWith(suffix)))'
                        message: only a Hugging Face data set has one
                        fieldPath: .revision
                      - rule: '!((self.?environment.hasValue()) && (self.?workflow.hasValue()))'
                        message: give it or workflow, not both
                        fieldPath: .environment
                      - rule: '!has(self.passAt) || self.passAt.all(k, k <= (has(self.samples) ? self.samples : 1))'
                        message: may be at most samples
                        fieldPath: .passAt
                    minItems: 1
                    maxItems: 8
                    description: The held-out sets to evaluate on.
                  warmUp:
                    type: object
                    properties:
                      path:
                        type: string
                        minLength: 1
                        maxLength: 1024
                        description: A Hugging Face data set id; a file, a folder or a glob; or the generated task `builtin:counting`.
                          With `rows`, it is `builtin:environment` for the environment's own tasks, or a `module:function`
                          that makes a row from its number.
                      rows:
                        type: integer
                        maximum: 1000000
                        minimum: 1
                        description: The number of rows to generate.
                      firstRow:
                        type: integer
                        maximum: 2000000000
                        minimum: 0
                        description: The number of the first generated row. Defaults to 0, or in `eval` to 1,000,000,000.
                      subset:
                        type: string
                        minLength: 1
                        maxLength: 1024
                        description: The configuration of a Hugging Face data set.
                      split:
                        type: string
                        minLength: 1
                        maxLength: 1024
                        description: The split of a Hugging Face data set. Defaults to `train`.
                      revision:
                        type: string
                        maxLength: 512
                        pattern: ^\S+$
                        description: A branch, tag or commit of a Hugging Face data set. Defaults to `main`. The run keeps
                          the commit that its first attempt finds.
                      columns:
                        type: object
                        properties:
                          prompt:
                            type: string
                            minLength: 1
                            maxLength: 1024
                            description: The column of prompts, as text or chat messages. Defaults to the one named prompt,
                              question, problem, query, instruction, messages or conversations.
                          answer:
                            type: string
                            minLength: 1
                            maxLength: 1024
                            description: The column that rewards get as `answer`, with numbers as text. For SFT, it stands
                              for `reply`. Defaults to verl's `reward_model.ground_truth`; or the first there is of answer,
                              final_answer, ground_truth, solution, target, completion, response and output; or the assistant's
                              turn that ends the prompt; or label.
                          reply:
                            type: string
                            minLength: 1
                            maxLength: 1024
                            description: The column of completions that SFT learns. Defaults to the prompt's own assistant
                              turns, or the first there is of completion, response, output, answer and chosen.
                          text:
                            type: string
                            minLength: 1
                            maxLength: 1024
                            description: A column of plain text, all of which SFT learns. Defaults to text, if there is no
                              column of prompts.
                          chosen:
                            type: string
                            minLength: 1
                            maxLength: 1024
                            description: The column of the pairs' preferred completions. Defaults to chosen or chosen_messages,
                              or in ms-swift's layout to messages or response.
                          rejected:
                            type: string
                            minLength: 1
                            maxLength: 1024
                            description: The column of the pairs' rejected completions. Defaults to rejected, rejected_messages
                              or rejected_response.
                          images:
                            type: string
                            minLength: 1
                            maxLength: 1024
                            description: The column of images, for a vision-language model. Defaults to images or image.
                        x-kubernetes-validations:
                        - rule: '!((self.?text.hasValue()) && (((self.?prompt.hasValue()) || (self.?reply.hasValue())) ||
                            (self.?answer.hasValue())))'
                          message: is learned whole; give it alone
                          fieldPath: .text
                        description: Says which columns hold the prompt, the answer and so on.
                        default: {}
                      promptTemplate:
                        type: string
                        minLength: 1
                        maxLength: 32768
                        description: Builds the prompt from several columns, as in `{context} {question}` or `{extra_info.question}`.
                          Without it, the prompt is one column.
                    required:
                    - path
                    x-kubernetes-validations:
                    - rule: '!((self.?firstRow.hasValue()) && !(self.?rows.hasValue()))'
                      message: needs rows
                      fieldPath: .firstRow
                    - rule: '!((self.?promptTemplate.hasValue()) && ((self.?columns.?prompt.hasValue()) || (self.?columns.?text.hasValue())))'
                      message: takes the place of columns.prompt and columns.text; give only one of them
                      fieldPath: .promptTemplate
                    - rule: '!self.path.startsWith(''builtin:'') || self.path in [''builtin:counting'', ''builtin:environment'']'
                      message: the tasks are builtin:counting, builtin:environment
                      fieldPath: .path
                    - rule: 'has(self.rows) ? self.path.matches(''^[A-Za-z_][A-Za-z0-9_.]*:[A-Za-z_][A-Za-z0-9_]*$'') && self.path
                        != ''builtin:counting'' : self.path != ''builtin:environment'''
                      message: give it if path is builtin:environment or a module:function, and not otherwise
                      fieldPath: .rows
                    - rule: '!has(self.subset) || !(has(self.rows) || self.path.startsWith(''builtin:'') || [''.jsonl'', ''.ndjson'',
                        ''.json''].exists(suffix, self.path.endsWith(suffix)))'
                      message: only a Hugging Face data set has one
                      fieldPath: .subset
                    - rule: '!has(self.split) || !(has(self.rows) || self.path.startsWith(''builtin:'') || [''.jsonl'', ''.ndjson'',
                        ''.json''].exists(suffix, self.path.endsWith(suffix)))'
                      message: only a Hugging Face data set has one
                      fieldPath: .split
                    - rule: '!has(self.revision) || !(has(self.rows) || self.path.startsWith(''builtin:'') || [''.jsonl'',
                        ''.ndjson'', ''.json''].exists(suffix, self.path.endsWith(suffix)))'
                      message: only a Hugging Face data set has one
                      fieldPath: .revision
                    description: The demonstrations for `spec.warmUp`.
                  expert:
                    type: object
                    properties:
                      path:
                        type: string
                        minLength: 1
                        maxLength: 1024
                        description: A Hugging Face data set id; a file, a folder or a glob; or the generated task `builtin:counting`.
                          With `rows`, it is `builtin:environment` for the environment's own tasks, or a `module:function`
                          that makes a row from its number.
                      rows:
                        type: integer
                        maximum: 1000000
                        minimum: 1
                        description: The number of rows to generate.
                      firstRow:
                        type: integer
                        maximum: 2000000000
                        minimum: 0
                        description: The number of the first generated row. Defaults to 0, or in `eval` to 1,000,000,000.
                      subset:
                        type: string
                        minLength: 1
                        maxLength: 1024
                        description: The configuration of a Hugging Face data set.
                      split:
                        type: string
                        minLength: 1
                        maxLength: 1024
                        description: The split of a Hugging Face data set. Defaults to `train`.
                      revision:
                        type: string
                        maxLength: 512
                        pattern: ^\S+$
                        description: A branch, tag or commit of a Hugging Face data set. Defaults to `main`. The run keeps
                          the commit that its first attempt finds.
                      columns:
                        type: object
                        properties:
                          prompt:
                            type: string
                            minLength: 1
                            maxLength: 1024
                            description: The column of prompts, as text or chat messages. Defaults to the one named prompt,
                              question, problem, query, instruction, messages or conversations.
                          answer:
                            type: string
                            minLength: 1
                            maxLength: 1024
                            description: The column that rewards get as `answer`, with numbers as text. For SFT, it stands
                              for `reply`. Defaults to verl's `reward_model.ground_truth`; or the first there is of answer,
                              final_answer, ground_truth, solution, target, completion, response and output; or the assistant's
                              turn that ends the prompt; or label.
                          reply:
                            type: string
                            minLength: 1
                            maxLength: 1024
                            description: The column of completions that SFT learns. Defaults to the prompt's own assistant
                              turns, or the first there is of completion, response, output, answer and chosen.
                          text:
                            type: string
                            minLength: 1
                            maxLength: 1024
                            description: A column of plain text, all of which SFT learns. Defaults to text, if there is no
                              column of prompts.
                          chosen:
                            type: string
                            minLength: 1
                            maxLength: 1024
                            description: The column of the pairs' preferred completions. Defaults to chosen or chosen_messages,
                              or in ms-swift's layout to messages or response.
                          rejected:
                            type: string
                            minLength: 1
                            maxLength: 1024
                            description: The column of the pairs' rejected completions. Defaults to rejected, rejected_messages
                              or rejected_response.
                          images:
                            type: string
                            minLength: 1
                            maxLength: 1024
                            description: The column of images, for a vision-language model. Defaults to images or image.
                        x-kubernetes-validations:
                        - rule: '!((self.?text.hasValue()) && (((self.?prompt.hasValue()) || (self.?reply.hasValue())) ||
                            (self.?answer.hasValue())))'
                          message: is learned whole; give it alone
                          fieldPath: .text
                        description: Says which columns hold the prompt, the answer and so on.
                        default: {}
                      promptTemplate:
                        type: string
                        minLength: 1
                        maxLength: 32768
                        description: Builds the prompt from several columns, as in `{context} {question}` or `{extra_info.question}`.
                          Without it, the prompt is one column.
                    required:
                    - path
                    x-kubernetes-validations:
                    - rule: '!((self.?firstRow.hasValue()) && !(self.?rows.hasValue()))'
                      message: needs rows
                      fieldPath: .firstRow
                    - rule: '!((self.?promptTemplate.hasValue()) && ((self.?columns.?prompt.hasValue()) || (self.?columns.?text.hasValue())))'
                      message: takes the place of columns.prompt and columns.text; give only one of them
                      fieldPath: .promptTemplate
                    - rule: '!self.path.startsWith(''builtin:'') || self.path in [''builtin:counting'', ''builtin:environment'']'
                      message: the tasks are builtin:counting, builtin:environment
                      fieldPath: .path
                    - rule: 'has(self.rows) ? self.path.matches(''^[A-Za-z_][A-Za-z0-9_.]*:[A-Za-z_][A-Za-z0-9_]*$'') && self.path
                        != ''builtin:counting'' : self.path != ''builtin:environment'''
                      message: give it if path is builtin:environment or a module:function, and not otherwise
                      fieldPath: .rows
                    - rule: '!has(self.subset) || !(has(self.rows) || self.path.startsWith(''builtin:'') || [''.jsonl'', ''.ndjson'',
                        ''.json''].exists(suffix, self.path.endsWith(suffix)))'
                      message: only a Hugging Face data set has one
                      fieldPath: .subset
                    - rule: '!has(self.split) || !(has(self.rows) || self.path.startsWith(''builtin:'') || [''.jsonl'', ''.ndjson'',
                        ''.json''].exists(suffix, self.path.endsWith(suffix)))'
                      message: only a Hugging Face data set has one
                      fieldPath: .split
                    - rule: '!has(self.revision) || !(has(self.rows) || self.path.startsWith(''builtin:'') || [''.jsonl'',
                        ''.ndjson'', ''.json''].exists(suffix, self.path.endsWith(suffix)))'
                      message: only a Hugging Face data set has one
                      fieldPath: .revision
                    description: The demonstrations for `spec.algorithm.expert`.
                  shuffle:
                    type: boolean
                    description: If true, the rows to train on are shuffled anew for each pass. If false, they keep their
                      order. Defaults to true.
                  curriculum:
                    type: object
                    properties:
                      decay:
                        type: number
                        maximum: 0.99
                        exclusiveMinimum: true
                        default: 0.2
                        description: A row's chance of being drawn is multiplied by this for each time in succession that
                          it was too easy or too hard.
                        minimum: 0
                      minChance:
                        type: number
                        maximum: 0.99
                        minimum: 0.01
                        default: 0.02
                        description: The lowest that this chance falls, so that every row comes back.
                      hardBelow:
                        type: number
                        description: A row is too hard if its completions' mean reward is below this. A row whose rewards
                          are all equal always counts as too easy or too hard.
                      easyAbove:
                        type: number
                        description: A row is too easy if its completions' mean reward is above this.
                      metric:
                        type: string
                        minLength: 1
                        maxLength: 1024
                        description: 'What counts in place of the whole reward: one reward, by the LABEL or LABEL.KEY of its
                          metric `reward/LABEL`.'
                    description: Draws the rows that have been too easy or too hard more seldom, before any completion is
                      sampled for them. `{}` turns it on.
                  systemPrompt:
                    type: string
                    minLength: 1
                    maxLength: 32768
                    description: A system message for each prompt that has none of its own.
                  templateArgs:
                    type: object
                    description: 'Arguments for the chat template, such as `enable_thinking: false`.'
                    x-kubernetes-preserve-unknown-fields: true
                  replyPrefix:
                    type: string
                    minLength: 1
                    maxLength: 32768
                    description: Text with which each sampled completion begins. Rewards see it, and it is not in the loss.
                  maxPromptTokens:
                    type: integer
                    maximum: 1048576
                    minimum: 1
                    default: 1024
                    description: The most tokens in a prompt.
                  maxTokens:
                    type: integer
                    maximum: 1048576
                    minimum: 2
                    default: 4096
                    description: 'The most tokens in a full conversation: a demonstration, a side of a pair, a workflow''s
                      episode, or a prompt with its sampled completion. At its default, the last is left to `maxPromptTokens`
                      and `maxNewTokens`.'
                  overlong:
                    enum:
                    - drop
                    - truncate
                    - truncate-left
                    - fail
                    type: string
                    default: drop
                    description: Says what becomes of a row over either limit; the log counts them. `truncate` cuts the end
                      of a demonstration or a pair, and still drops a row whose prompt is too long. `truncate-left` cuts the
                      start of the prompt.
                x-kubernetes-validations:
                - rule: '!(has(self.train) && has(self.mixture))'
                  message: give exactly one of train, mixture
                - rule: '!(self.?mixture.hasValue() && self.mixture.exists(a, !self.mixture.exists_one(b, a.name == b.name)))'
                  message: give each its own name
                  fieldPath: .mixture
                - rule: '!(self.?eval.hasValue() && self.eval.exists(a, !self.eval.exists_one(b, a.name == b.name)))'
                  message: give each its own name
                  fieldPath: .eval
                description: The data to train and evaluate on. It is required without `entrypoint`.
              rewards:
                type: array
                items:
                  type: object
                  properties:
                    name:
                      type: string
                      maxLength: 200
                      pattern: ^(math|exact|regex|format|length|code|reward-model|judge|[A-Za-z_][A-Za-z0-9_]*(\.[A-Za-z_][A-Za-z0-9_]*)*:[A-Za-z_][A-Za-z0-9_]*)$
                      description: 'The reward function: `math`, `exact`, `regex`, `format`, `length`, `code`, `reward-model`,
                        `judge`, or `module:function` for your own, which may be plain or async, and written for TRL or for
                        verl.'
                    label:
                      type: string
                      maxLength: 63
                      pattern: ^[A-Za-z0-9][-A-Za-z0-9_.]*$
                      description: The name of this reward in the metrics. Defaults to `name`.
                    weight:
                      type: number
                      default: 1.0
                      description: The weight of this reward in the sum.
                    args:
                      type: object
                      description: Additional keyword arguments for your function.
                      x-kubernetes-preserve-unknown-fields: true
                    timeoutSeconds:
                      type: integer
                      maximum: 86400
                      minimum: 1
                      description: Limits the time of one call. A time-out is an error, and not a reward of 0. Defaults to
                        5 for `math` and `regex`, and to no limit for your function. For `code` it limits each run of the
                        solution, which then earns 0, and defaults to 10.
                    pattern:
                      type: string
                      minLength: 1
                      maxLength: 1024
                      description: A regular expression. `regex` looks for it in the completion. The first group of its last
                        match is the answer in the completion for `exact`, and the score in the verdict for `judge`.
                    ignoreCase:
                      type: boolean
                      description: If true, `regex` and `exact` ignore case. Defaults to false.
                    thinkTag:
                      type: string
                      maxLength: 63
                      pattern: ^[A-Za-z0-9][-A-Za-z0-9_.]*$
                      description: The tag that `format` expects around the thinking. `math`, `exact` and `code` skip it too.
                        Defaults to think.
                    answerTag:
                      type: string
                      maxLength: 63
                      pattern: ^[A-Za-z0-9][-A-Za-z0-9_.]*$
                      description: The tag that `format` expects around the answer. By default the answer needs none.
                    targetTokens:
                      type: integer
                      maximum: 1048576
                      minimum: 0
                      description: The length of a completion that `length` scores highest. Defaults to 0.
                    model:
                      type: string
                      maxLength: 63
                      pattern: ^[A-Za-z0-9][-A-Za-z0-9_.]*$
                      description: The one of `auxiliaryModels` that `reward-model` or `judge` queries. Defaults to the first.
                    prompt:
                      type: string
                      minLength: 1
                      maxLength: 32768
                      description: The judge's prompt, with `{reply}` for the completion, and any of `{prompt}`, `{answer}`
                        and other columns.
                    maxScore:
                      type: number
                      maximum: 1000000
                      exclusiveMinimum: true
                      description: A judge's verdict is a number from 0 to this, which counts as a reward of 1. Defaults to
                        10.
                      minimum: 0
                  required:
                  - name
                  x-kubernetes-validations:
                  - rule: '!((self.?args.hasValue()) && (self.?name.orValue("") in ["math", "exact", "regex", "format", "length",
                      "code", "reward-model", "judge"]))'
                    message: only for module:function; remove it
                    fieldPath: .args
                  - rule: '!((self.?timeoutSeconds.hasValue()) && (self.?name.orValue("") in ["exact", "format", "length",
                      "reward-model", "judge"]))'
                    message: only for math, regex, code or module:function; remove it
                    fieldPath: .timeoutSeconds
                  - rule: '!((self.?pattern.hasValue()) && !(self.?name.orValue("") in ["regex", "exact", "judge"]))'
                    message: only for regex, exact or judge; remove it
                    fieldPath: .pattern
                  - rule: '!((self.?ignoreCase.hasValue()) && !(self.?name.orValue("") in ["regex", "exact"]))'
                    message: only for regex or exact; remove it
                    fieldPath: .ignoreCase
                  - rule: '!((self.?thinkTag.hasValue()) && !(self.?name.orValue("") in ["format"]))'
                    message: only for format; remove it
                    fieldPath: .thinkTag
                  - rule: '!((self.?answerTag.hasValue()) && !(self.?name.orValue("") in ["format"]))'
                    message: only for format; remove it
                    fieldPath: .answerTag
                  - rule: '!((self.?targetTokens.hasValue()) && !(self.?name.orValue("") in ["length"]))'
                    message: only for length; remove it
                    fieldPath: .targetTokens
                  - rule: '!((self.?model.hasValue()) && !(self.?name.orValue("") in ["reward-model", "judge"]))'
                    message: only for reward-model or judge; remove it
                    fieldPath: .model
                  - rule: '!((self.?prompt.hasValue()) && !(self.?name.orValue("") in ["judge"]))'
                    message: only for judge; remove it
                    fieldPath: .prompt
                  - rule: '!((self.?maxScore.hasValue()) && !(self.?name.orValue("") in ["judge"]))'
                    message: only for judge; remove it
                    fieldPath: .maxScore
                  - rule: '!((self.?name.orValue("") in ["regex"]) && !(self.?pattern.hasValue()))'
                    message: required for regex
                    fieldPath: .pattern
                  - rule: '!((self.?name.orValue("") in ["judge"]) && !(self.?prompt.hasValue()))'
                    message: required for judge
                    fieldPath: .prompt
                minItems: 1
                maxItems: 16
                x-kubernetes-validations:
                - rule: 'self.all(a, self.exists_one(b, (has(a.label) ? a.label : a.name) == (has(b.label) ? b.label : b.name)))'
                  message: each name may be given once; give each its own label
                description: The reward functions. A completion's reward is their weighted sum. RL requires them.
              auxiliaryModels:
                type: array
                items:
                  type: object
                  properties:
                    name:
                      type: string
                      maxLength: 63
                      pattern: ^[A-Za-z0-9][-A-Za-z0-9_.]*$
                      description: The name by which rewards and `teacher` refer to this model.
                    model:
                      type: string
                      minLength: 1
                      maxLength: 1024
                      description: A Hugging Face model id, or the path of a model folder.
                    revision:
                      type: string
                      maxLength: 512
                      pattern: ^\S+$
                      description: A branch, tag or commit of a hub model. Defaults to `main`.
                    dtype:
                      enum:
                      - auto
                      - bfloat16
                      - float32
                      type: string
                      default: auto
                      description: The precision to compute in. `auto` is bfloat16 where the hardware has it.
                    engine:
                      enum:
                      - vllm
                      - transformers
                      type: string
                      default: vllm
                      description: The inference engine that serves this model.
                    maxNewTokens:
                      type: integer
                      maximum: 1048576
                      minimum: 1
                      default: 256
                      description: The most tokens in one of its completions.
                    maxPromptTokens:
                      type: integer
                      maximum: 1048576
                      minimum: 1
                      description: The most tokens in one of its prompts; a longer one is an error. Defaults to 2048 more
                        than the policy's prompt and completion, if the model's context holds that.
                    temperature:
                      type: number
                      maximum: 10
                      minimum: 0
                      default: 0.0
                      description: The sampling temperature. 0 takes the likeliest token.
                    templateArgs:
                      type: object
                      description: 'Arguments for its chat template, such as `enable_thinking: false`.'
                      x-kubernetes-preserve-unknown-fields: true
                    tensorParallel:
                      type: integer
                      maximum: 64
                      minimum: 1
                      default: 1
                      description: The number of GPUs of one pod that make up an engine. Without GPUs, it counts processes.
                    engineArgs:
                      type: object
                      description: Additional arguments for `vllm.LLM`.
                      x-kubernetes-preserve-unknown-fields: true
                  required:
                  - name
                  - model
                  x-kubernetes-validations:
                  - rule: '!((self.?tensorParallel.orValue(1) > 1) && (self.?engine.orValue("vllm") != "vllm"))'
                    message: 'needs engine: vllm'
                    fieldPath: .tensorParallel
                  - rule: '!((self.?engineArgs.hasValue()) && (self.?engine.orValue("vllm") != "vllm"))'
                    message: 'needs engine: vllm'
                    fieldPath: .engineArgs
                minItems: 1
                maxItems: 8
                description: 'Frozen models: judges, reward models, teachers, and those that your reward functions query.'
              workflow:
                type: object
                properties:
                  timeoutSeconds:
                    type: integer
                    maximum: 86400
                    minimum: 1
                    default: 600
                    description: Limits the time of one try at an episode. Waiting for the model or for a free sandbox does
                      not count.
                  maxTurns:
                    type: integer
                    maximum: 4096
                    minimum: 1
                    default: 32
                    description: The most completions in an episode, after which it is truncated.
                  retries:
                    type: integer
                    maximum: 10
                    minimum: 0
                    default: 1
                    description: The number of further tries at an episode after an error or a time-out.
                  concurrency:
                    type: integer
                    maximum: 4096
                    minimum: 1
                    default: 256
                    description: The most episodes that run at a time.
                  name:
                    type: string
                    maxLength: 200
                    pattern: ^([A-Za-z_][A-Za-z0-9_]*(\.[A-Za-z_][A-Za-z0-9_]*)*:[A-Za-z_][A-Za-z0-9_]*)$
                    description: The workflow as `module:function`. It may be plain or async.
                  args:
                    type: object
                    description: Additional keyword arguments for the function.
                    x-kubernetes-preserve-unknown-fields: true
                  tools:
                    type: array
                    items:
                      enum:
                      - shell
                      - python
                      type: string
                    minItems: 1
                    maxItems: 2
                    description: In place of `name`, lets the model call these tools in its episode's sandbox until it answers
                      without a call.
                x-kubernetes-validations:
                - rule: '!!((self.?name.hasValue()) || (self.?tools.hasValue()))'
                  message: required, or else tools
                  fieldPath: .name
                - rule: '!((self.?tools.hasValue()) && (self.?name.hasValue()))'
                  message: a function of yours chooses its tools itself, in episode.chat; remove it
                  fieldPath: .tools
                - rule: '!((self.?args.hasValue()) && !(self.?name.hasValue()))'
                  message: needs name, the function that takes them
                  fieldPath: .args
                description: A function of yours, or built-in tools, for a multi-turn episode in place of a single completion.
              environment:
                type: object
                properties:
                  timeoutSeconds:
                    type: integer
                    maximum: 86400
                    minimum: 1
                    default: 600
                    description: Limits the time of one try at an episode. Waiting for the model or for a free sandbox does
                      not count.
                  maxTurns:
                    type: integer
                    maximum: 4096
                    minimum: 1
                    default: 32
                    description: The most completions in an episode, after which it is truncated.
                  retries:
                    type: integer
                    maximum: 10
                    minimum: 0
                    default: 1
                    description: The number of further tries at an episode after an error or a time-out.
                  concurrency:
                    type: integer
                    maximum: 4096
                    minimum: 1
                    default: 256
                    description: The most episodes that run at a time.
                  nodeSelector:
                    type: object
                    maxLength: 32
                    description: The labels that the node must have.
                    additionalProperties:
                      type: string
                      maxLength: 63
                      pattern: ^([A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?)?$
                  tolerations:
                    type: array
                    items:
                      type: object
                      properties:
                        key:
                          type: string
                          minLength: 1
                          maxLength: 1024
                          description: The taint's key. Without one, `Exists` matches all taints.
                        operator:
                          enum:
                          - Equal
                          - Exists
                          type: string
                          description: Says how the taint is matched. Defaults to `Equal`.
                        value:
                          type: string
                          maxLength: 63
                          pattern: ^([A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?)?$
                          description: The taint's value, for `Equal`.
                        effect:
                          enum:
                          - NoSchedule
                          - PreferNoSchedule
                          - NoExecute
                          type: string
                          description: The effect to tolerate. Defaults to all.
                        tolerationSeconds:
                          type: integer
                          description: The pod stays this long under a `NoExecute` taint.
                      x-kubernetes-validations:
                      - rule: 'has(self.operator) && self.operator == ''Exists'' ? !has(self.value) || self.value == ''''
                          : has(self.key)'
                        message: 'give a key, or operator: Exists; and with Exists, give no value'
                    maxItems: 32
                    description: The taints that the pods tolerate.
                  podTemplate:
                    type: object
                    properties:
                      metadata:
                        type: object
                        description: Labels and annotations for the pods.
                        x-kubernetes-preserve-unknown-fields: true
                      spec:
                        type: object
                        description: Any fields of a pod's spec.
                        x-kubernetes-preserve-unknown-fields: true
                    description: A pod template, merged last, as `kubectl patch` would. The Ray container is named `ray`.
                  kind:
                    enum:
                    - openenv
                    - verifiers
                    - reasoning-gym
                    type: string
                    description: The environment's library.
                  name:
                    type: string
                    maxLength: 512
                    pattern: ^\S+$
                    description: OpenEnv's server as `module:app`, the id of verifiers' task set, or the name of reasoning-gym's
                      data set.
                  args:
                    type: object
                    description: The arguments of OpenEnv's `reset`, verifiers' `env` settings, or the settings of reasoning-gym's
                      data set.
                    x-kubernetes-preserve-unknown-fields: true
                  renderer:
                    type: string
                    maxLength: 512
                    pattern: ^\S+$
                    description: Has verifiers make the prompts' tokens with this renderer, such as `qwen3`. By default nrl
                      makes them with the model's chat template.
                  packages:
                    type: array
                    items:
                      type: string
                      maxLength: 512
                      pattern: ^[A-Za-z0-9][ -~]*$
                    maxItems: 64
                    description: Python packages to install beside the library, as pip takes them.
                  image:
                    type: string
                    maxLength: 512
                    pattern: ^\S+$
                    description: An image that has the library and the packages, so that none is installed.
                  port:
                    type: integer
                    maximum: 65535
                    minimum: 1
                    description: The port of the server that `image` starts. Defaults to 8000.
                  replicas:
                    type: integer
                    maximum: 64
                    minimum: 1
                    description: The number of pods. Defaults to 1.
                  cpu:
                    x-kubernetes-int-or-string: true
                    pattern: ^([0-9]*[1-9][0-9]*(\.[0-9]+)?|0?\.[0-9]*[1-9][0-9]*)m?$
                    maxLength: 32
                    minimum: 1
                    description: The cores that each pod requests. Defaults to 250m.
                  memory:
                    type: string
                    pattern: ^([0-9]*[1-9][0-9]*(\.[0-9]+)?|0?\.[0-9]*[1-9][0-9]*)([MGT]i?)$
                    maxLength: 32
                    description: The memory that each pod requests, and its limit. Defaults to 2Gi.
                  env:
                    type: array
                    items:
                      type: object
                      properties:
                        name:
                          type: string
                          maxLength: 253
                          pattern: ^[-._a-zA-Z][-._a-zA-Z0-9]*$
                          description: The variable's name.
                        value:
                          type: string
                          maxLength: 32768
                          description: 'The variable''s value, as written: `$(NAME)` is not expanded.'
                        valueFrom:
                          type: object
                          properties:
                            secretKeyRef:
                              type: object
                              properties:
                                name:
                                  type: string
                                  maxLength: 253
                                  pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                                  description: The object's name, in the run's namespace.
                                optional:
                                  type: boolean
                                  description: If true, the pod starts even if the object is missing.
                                key:
                                  type: string
                                  minLength: 1
                                  maxLength: 1024
                                  description: The key to read.
                              required:
                              - name
                              - key
                              description: Reads a key of a Secret.
                            configMapKeyRef:
                              type: object
                              properties:
                                name:
                                  type: string
                                  maxLength: 253
                                  pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                                  description: The object's name, in the run's namespace.
                                optional:
                                  type: boolean
                                  description: If true, the pod starts even if the object is missing.
                                key:
                                  type: string
                                  minLength: 1
                                  maxLength: 1024
                                  description: The key to read.
                              required:
                              - name
                              - key
                              description: Reads a key of a ConfigMap.
                            fieldRef:
                              type: object
                              properties:
                                fieldPath:
                                  type: string
                                  minLength: 1
                                  maxLength: 1024
                                  description: A field of the pod, such as `spec.nodeName`.
                              required:
                              - fieldPath
                              description: Reads a field of the pod.
                          x-kubernetes-validations:
                          - rule: '[has(self.secretKeyRef), has(self.configMapKeyRef), has(self.fieldRef)].exists_one(given,
                              given)'
                            message: give exactly one of secretKeyRef, configMapKeyRef, fieldRef
                          description: Reads the value from elsewhere, in place of `value`.
                      required:
                      - name
                      x-kubernetes-validations:
                      - rule: '!(has(self.value) && has(self.valueFrom))'
                        message: give value or valueFrom, not both
                      - rule: '!(self.name in [''RAY_AUTH_MODE'', ''RAY_AUTH_TOKEN''])'
                        message: the operator sets this variable
                        fieldPath: .name
                    maxItems: 16
                    description: The server's environment variables. It gets none of the run's.
                  allowEgress:
                    type: boolean
                    default: false
                    description: Lets the server open connections. Otherwise it can only respond to the run.
                required:
                - kind
                x-kubernetes-validations:
                - rule: '!(!(self.?name.hasValue()) && (((self.?kind.orValue("openenv") != "openenv") || !(self.?image.hasValue()))
                    || (self.?packages.hasValue())))'
                  message: required, unless the kind is openenv and an image without packages starts the server itself
                  fieldPath: .name
                - rule: '!((self.?port.hasValue()) && (self.?name.hasValue()))'
                  message: is only for an image that starts the server itself; remove it, or name
                  fieldPath: .port
                - rule: '!((self.?renderer.hasValue()) && (self.?kind.orValue("verifiers") != "verifiers"))'
                  message: is only for the kind verifiers; remove it
                  fieldPath: .renderer
                description: In place of `workflow`, a library's environment, which runs in pods of its own.
              sandbox:
                type: object
                properties:
                  nodeSelector:
                    type: object
                    maxLength: 32
                    description: The labels that the node must have.
                    additionalProperties:
                      type: string
                      maxLength: 63
                      pattern: ^([A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?)?$
                  tolerations:
                    type: array
                    items:
                      type: object
                      properties:
                        key:
                          type: string
                          minLength: 1
                          maxLength: 1024
                          description: The taint's key. Without one, `Exists` matches all taints.
                        operator:
                          enum:
                          - Equal
                          - Exists
                          type: string
                          description: Says how the taint is matched. Defaults to `Equal`.
                        value:
                          type: string
                          maxLength: 63
                          pattern: ^([A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?)?$
                          description: The taint's value, for `Equal`.
                        effect:
                          enum:
                          - NoSchedule
                          - PreferNoSchedule
                          - NoExecute
                          type: string
                          description: The effect to tolerate. Defaults to all.
                        tolerationSeconds:
                          type: integer
                          description: The pod stays this long under a `NoExecute` taint.
                      x-kubernetes-validations:
                      - rule: 'has(self.operator) && self.operator == ''Exists'' ? !has(self.value) || self.value == ''''
                          : has(self.key)'
                        message: 'give a key, or operator: Exists; and with Exists, give no value'
                    maxItems: 32
                    description: The taints that the pods tolerate.
                  podTemplate:
                    type: object
                    properties:
                      metadata:
                        type: object
                        description: Labels and annotations for the pods.
                        x-kubernetes-preserve-unknown-fields: true
                      spec:
                        type: object
                        description: Any fields of a pod's spec.
                        x-kubernetes-preserve-unknown-fields: true
                    description: A pod template, merged last, as `kubectl patch` would. The Ray container is named `ray`.
                  size:
                    type: integer
                    maximum: 1024
                    minimum: 1
                    default: 8
                    description: The number of sandboxes. An episode or a reward waits for a free one.
                  image:
                    type: string
                    maxLength: 512
                    pattern: ^\S+$
                    description: The sandboxes' image. Defaults to one with Python.
                  imageColumn:
                    type: string
                    minLength: 1
                    maxLength: 1024
                    description: The column that names the image for a row. A row without one gets `image`.
                  cpu:
                    x-kubernetes-int-or-string: true
                    pattern: ^([0-9]*[1-9][0-9]*(\.[0-9]+)?|0?\.[0-9]*[1-9][0-9]*)m?$
                    maxLength: 32
                    minimum: 1
                    description: The cores that each sandbox requests. Defaults to 250m.
                  memory:
                    type: string
                    pattern: ^([0-9]*[1-9][0-9]*(\.[0-9]+)?|0?\.[0-9]*[1-9][0-9]*)([MGT]i?)$
                    maxLength: 32
                    default: 1Gi
                    description: The most memory that a sandbox's programs may use together.
                  disk:
                    type: string
                    pattern: ^([0-9]*[1-9][0-9]*(\.[0-9]+)?|0?\.[0-9]*[1-9][0-9]*)([MGT]i?)$
                    maxLength: 32
                    default: 1Gi
                    description: The most that a sandbox's files may take together.
                  folders:
                    type: array
                    items:
                      type: string
                      maxLength: 64
                      pattern: ^/[a-z][-a-z0-9_]*$
                    maxItems: 8
                    description: More folders that begin empty and can be written to, such as `/app`. Each hides the image's
                      own.
                  maxProcesses:
                    type: integer
                    maximum: 65536
                    minimum: 4
                    default: 128
                    description: The most processes and threads in a sandbox at a time.
                  maxOutput:
                    type: string
                    pattern: ^([0-9]*[1-9][0-9]*(\.[0-9]+)?|0?\.[0-9]*[1-9][0-9]*)([MGT]i?)$
                    maxLength: 32
                    default: 1Mi
                    description: The most that is kept of a command's standard output, and of its standard error.
                  timeoutSeconds:
                    type: integer
                    maximum: 86400
                    minimum: 1
                    default: 60
                    description: Limits the time of a command that is given no time-out of its own.
                  runtimeClassName:
                    type: string
                    maxLength: 253
                    pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                    description: The pods' RuntimeClass, such as that of gVisor or Kata.
                  allowEgress:
                    type: boolean
                    default: false
                    description: Lets a sandbox open connections. Otherwise it has no network.
                  acceptUnenforcedIsolation:
                    type: boolean
                    description: If true, the run starts even if its cluster does not enforce NetworkPolicies.
                x-kubernetes-validations:
                - rule: '!has(self.folders) || !self.folders.exists(folder, folder in [''/bin'', ''/dev'', ''/etc'', ''/lib'',
                    ''/lib64'', ''/nrl-agent'', ''/opt'', ''/proc'', ''/sbin'', ''/sys'', ''/usr''])'
                  message: a folder of the system would hide files that a sandbox needs; choose another, such as /app
                  fieldPath: .folders
                description: A pool of sandboxes for code that the model writes. `{}` turns it on, and so do the reward `code`
                  and `workflow.tools`.
              warmUp:
                type: object
                properties:
                  steps:
                    type: integer
                    maximum: 1000000000
                    minimum: 1
                    description: The number of SFT steps on `data.warmUp`, before those of `training`.
                  batchSize:
                    type: integer
                    maximum: 65536
                    minimum: 1
                    description: The number of rows in a warm-up step. Defaults to `training.batchSize`.
                  learningRate:
                    type: number
                    maximum: 1
                    minimum: 0
                    description: The warm-up's learning rate, which stays constant. Defaults to `training.learningRate`.
                required:
                - steps
                description: Runs SFT before the algorithm, in the same run.
              evaluation:
                type: object
                properties:
                  everySteps:
                    type: integer
                    maximum: 1000000000
                    minimum: 1
                    default: 25
                    description: The number of steps between evaluations.
                  atStart:
                    type: boolean
                    description: If true, the model is evaluated before the first step. Defaults to true.
                  atEnd:
                    type: boolean
                    description: If true, the last step is evaluated, whatever `everySteps` is. Defaults to true.
                  run:
                    type: string
                    maxLength: 1024
                    pattern: ^((s3|gs|az)://[a-z0-9][-a-z0-9._]+[a-z0-9](/[-A-Za-z0-9_=+@][-A-Za-z0-9_.=+@]*)*/?|[^:]+)$
                    description: In the mode `evaluate`, every checkpoint of this run directory is evaluated.
                description: Says when the run evaluates on `data.eval`.
                default:
                  everySteps: 25
              buffer:
                type: object
                properties:
                  kind:
                    enum:
                    - memory
                    - files
                    - sql
                    type: string
                    default: memory
                    description: '`memory` is a queue within the run. `files` and `sql` keep every step''s completions.'
                  path:
                    type: string
                    maxLength: 1024
                    pattern: ^((s3|gs|az)://[a-z0-9][-a-z0-9._]+[a-z0-9](/[-A-Za-z0-9_=+@][-A-Za-z0-9_.=+@]*)*/?|[^:]+)$
                    description: The folder of the files, on a volume or in an object store, or the SQLite file. Defaults
                      to `buffer` or `buffer.sqlite` in the run directory.
                  url:
                    type: string
                    minLength: 1
                    maxLength: 1024
                    description: The database that `sql` uses in place of SQLite, as `postgresql://user@host/database`, with
                      no password. PostgreSQL's password is read from the variable `PGPASSWORD`.
                  urlVariable:
                    type: string
                    minLength: 1
                    maxLength: 1024
                    description: In place of `url`, names the variable that holds the whole URL, which `env` fills from a
                      Secret.
                  name:
                    type: string
                    maxLength: 63
                    pattern: ^[A-Za-z0-9][-A-Za-z0-9_.]*$
                    description: Tells apart the `sql` buffers of one database. Defaults to `default`.
                x-kubernetes-validations:
                - rule: '!(has(self.url) && self.url.matches("(?i)://[^:]*:.*@|(password|passwd|pwd|secret|token)(=|%3d)"))'
                  message: may hold no password; set PGPASSWORD from a Secret in spec.env, or use urlVariable
                  fieldPath: .url
                - rule: '!(has(self.url) && self.url.matches("^sqlite"))'
                  message: for SQLite, give its file as path
                  fieldPath: .url
                - rule: '!((self.?url.hasValue()) && !(has(self.url) && self.url.matches("^[a-z][a-z0-9_+]*://[!-~]*$")))'
                  message: must be a database's URL, such as postgresql://user@host/database
                  fieldPath: .url
                - rule: '!((self.?urlVariable.hasValue()) && !(has(self.urlVariable) && self.urlVariable.matches("^[A-Za-z_][A-Za-z0-9_]*$")))'
                  message: must be the name of a variable, such as DATABASE_URL
                  fieldPath: .urlVariable
                - rule: '!((self.?path.hasValue()) && !(self.?kind.orValue("") in ["files", "sql"]))'
                  message: 'needs kind: files or sql'
                  fieldPath: .path
                - rule: '!((self.?url.hasValue()) && !(self.?kind.orValue("") in ["sql"]))'
                  message: 'needs kind: sql'
                  fieldPath: .url
                - rule: '!((self.?urlVariable.hasValue()) && !(self.?kind.orValue("") in ["sql"]))'
                  message: 'needs kind: sql'
                  fieldPath: .urlVariable
                - rule: '!((self.?name.hasValue()) && !(self.?kind.orValue("") in ["sql"]))'
                  message: 'needs kind: sql'
                  fieldPath: .name
                - rule: '!((self.?path.hasValue()) && ((self.?url.hasValue()) || (self.?urlVariable.hasValue())))'
                  message: give one of path, url and urlVariable
                  fieldPath: .path
                - rule: '!((self.?url.hasValue()) && (self.?urlVariable.hasValue()))'
                  message: give one of path, url and urlVariable
                  fieldPath: .url
                - rule: '!((self.?kind.orValue("") in ["sql"]) && (has(self.path) && self.path.matches("^(s3|gs|az)://")))'
                  message: 'SQLite needs a file system; use kind: files, or a url'
                  fieldPath: .path
                description: Says where scored completions are kept.
                default:
                  kind: memory
              project:
                type: string
                minLength: 1
                maxLength: 63
                pattern: ^([A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?)?$
                description: Groups runs in the monitors, and in `kubectl nrl list --project`.
              monitors:
                type: object
                properties:
                  tensorboard:
                    type: object
                    properties: {}
                    description: '`{}` writes event files to `tensorboard/` in the run directory.'
                  wandb:
                    type: object
                    properties:
                      entity:
                        type: string
                        maxLength: 63
                        pattern: ^[A-Za-z0-9][-A-Za-z0-9_.]*$
                        description: The team or user. Defaults to the API key's default entity.
                      url:
                        type: string
                        maxLength: 512
                        pattern: ^https?://[^\s/@?#]+(/[^\s?#]*)?$
                        description: The address of a server of your own. Defaults to `WANDB_BASE_URL`, or to W&B's.
                      name:
                        type: string
                        minLength: 1
                        maxLength: 1024
                        description: The run's name in W&B. Defaults to the RLRun's.
                      tags:
                        type: array
                        items:
                          type: string
                          minLength: 1
                          maxLength: 64
                        minItems: 1
                        maxItems: 32
                        description: The run's tags in W&B.
                    description: Sends the metrics to Weights & Biases. Put `WANDB_API_KEY` in `spec.env`.
                  mlflow:
                    type: object
                    properties:
                      url:
                        type: string
                        maxLength: 512
                        pattern: ^https?://[^\s/@?#]+(/[^\s?#]*)?$
                        description: The address of the tracking server. Defaults to `MLFLOW_TRACKING_URI`.
                    description: Sends the metrics to MLflow. Put its token or password in `spec.env`.
                  gpus:
                    type: boolean
                    description: If true, each step's metrics have the utilization and the memory of the trainer's and the
                      engines' GPUs. Defaults to false.
                description: The experiment trackers that get the metrics, besides the run directory.
              entrypoint:
                type: array
                items:
                  type: string
                  maxLength: 32768
                  pattern: ^[^\x00]*$
                minItems: 1
                maxItems: 256
                description: Runs a Ray program of your own in place of our trainer. It lists the command and its arguments,
                  and no shell reads it.
              framework:
                type: string
                description: Names the framework that `entrypoint` starts, so that nrl tells it of the cluster and parses
                  its output.
                enum:
                - nemo-rl
              code:
                type: object
                properties:
                  snapshot:
                    type: string
                    maxLength: 64
                    pattern: ^[0-9a-f]{64}$
                    description: The SHA-256 of `code/DIGEST.tar.gz` in the storage. That is the snapshot which `kubectl nrl
                      launch` made of the project, the local data and the libraries.
                  git:
                    type: object
                    properties:
                      url:
                        type: string
                        maxLength: 512
                        pattern: ^https?://[^\s/@?#]+/[^\s?#]+$
                        description: The repository's `https://` or `http://` address, without a password.
                      revision:
                        type: string
                        maxLength: 512
                        pattern: ^\S+$
                        description: A branch, a tag or a full commit id. Defaults to the default branch. The run keeps the
                          commit that it finds at its start, and `status.commit` gives it.
                      subPath:
                        type: string
                        maxLength: 512
                        pattern: ^\.?[^/.][^/]*(/\.?[^/.][^/]*)*/?$
                        description: The project's folder in the repository. Defaults to the repository's root.
                      secretName:
                        type: string
                        maxLength: 253
                        pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                        description: A Secret with the `username` and `password`, such as a token, for a private repository.
                    required:
                    - url
                    description: Takes the project from this git repository.
                  path:
                    type: string
                    maxLength: 1024
                    pattern: ^/[^:]+$
                    description: Takes the project from this folder of the image or of a volume. No snapshot is made of it.
                  packages:
                    type: array
                    items:
                      type: string
                      maxLength: 512
                      pattern: ^[A-Za-z0-9][ -~]*$
                    maxItems: 64
                    description: Additional Python packages for every pod, as pip takes them.
                  libraries:
                    type: array
                    items:
                      type: string
                      minLength: 1
                      maxLength: 1024
                    maxItems: 8
                    description: Folders with forks of libraries, which every pod imports first.
                x-kubernetes-validations:
                - rule: '!(has(self.git) && has(self.path))'
                  message: give git or path, not both
                description: Your own code, and the packages that it needs.
              training:
                type: object
                properties:
                  backend:
                    enum:
                    - fsdp
                    - megatron
                    type: string
                    default: fsdp
                    description: The training backend. FSDP2 takes any causal model. Megatron-Core takes the Llama, Mistral,
                      Qwen, DeepSeek-V3, GLM and GPT-OSS families, and no images.
                  steps:
                    type: integer
                    maximum: 1000000000
                    minimum: 1
                    description: The number of steps to train for. Each takes one batch.
                  epochs:
                    type: number
                    maximum: 1000000
                    exclusiveMinimum: true
                    description: In place of `steps`, the number of passes over the data, rounded up to whole steps. The rows
                      that `algorithm.sampling` leaves out count too.
                    minimum: 0
                  batchSize:
                    type: integer
                    maximum: 65536
                    minimum: 1
                    default: 16
                    description: The number of prompts or rows in a step.
                  learningRate:
                    type: number
                    maximum: 1
                    minimum: 0
                    description: Adam's learning rate. With `model.lora`, the default is 1e-5.
                  schedule:
                    type: object
                    properties:
                      decay:
                        enum:
                        - none
                        - linear
                        - cosine
                        type: string
                        default: none
                        description: Says how the learning rate falls from the end of `warmUpSteps` to the last step.
                      warmUpSteps:
                        type: integer
                        maximum: 1000000000
                        minimum: 0
                        default: 0
                        description: The number of first steps in which the learning rate rises linearly.
                      startShare:
                        type: number
                        maximum: 1
                        minimum: 0
                        description: The share of `learningRate` that the first step has. The step after `warmUpSteps` is
                          then the first at the full rate. By default, step n has the share n / `warmUpSteps`.
                      finalShare:
                        type: number
                        maximum: 1
                        minimum: 0
                        default: 0.0
                        description: The share of `learningRate` at which the decay ends.
                    x-kubernetes-validations:
                    - rule: self.decay != 'none' || self.finalShare == 0.0
                      message: 'needs decay: linear or cosine'
                      fieldPath: .finalShare
                    description: The learning-rate schedule. Without one, the learning rate stays constant.
                  optimizer:
                    type: object
                    properties:
                      weightDecay:
                        type: number
                        maximum: 10
                        minimum: 0
                        default: 0.0
                        description: Each update shrinks every trained weight by this times the learning rate.
                      betas:
                        type: array
                        items:
                          type: number
                          maximum: 0.999999
                          minimum: 0
                        minItems: 2
                        maxItems: 2
                        default:
                        - 0.9
                        - 0.999
                        description: The decay rates of the running means of the gradient and of its square.
                      epsilon:
                        type: number
                        maximum: 1
                        exclusiveMinimum: true
                        default: 1.0e-08
                        description: The term that is added to Adam's denominator.
                        minimum: 0
                    description: The settings of AdamW, for the policy and the critic.
                  maxGradNorm:
                    type: number
                    exclusiveMinimum: true
                    default: 1.0
                    description: The gradient is clipped to this norm.
                    minimum: 0
                  seed:
                    type: integer
                    maximum: 4294967295
                    minimum: 0
                    default: 0
                    description: Fixes the order of the data and the sampling.
                  maxTokensPerDevice:
                    type: integer
                    maximum: 16777216
                    minimum: 1
                    default: 4096
                    description: The most tokens in a micro-batch; lower it to save memory. A longer sample gets a micro-batch
                      of its own, and is not truncated.
                  sharePrompts:
                    type: boolean
                    default: true
                    description: If true, the samples of one prompt compute it once, as a shared prefix, with the same gradient.
                      It has no effect for a prompt with images or a model with recurrent layers, nor under Megatron's `context`.
                  routerReplay:
                    type: boolean
                    default: true
                    description: If true, a mixture of experts is trained with the experts that the engine chose for each
                      token. It has no effect where the engine cannot report them.
                  freezeRouter:
                    type: boolean
                    default: false
                    description: If true, the weights of a mixture of experts' routers do not change.
                  recomputeActivations:
                    type: boolean
                    default: false
                    description: Keeps only each layer's input for the backward pass, which takes less memory and more time.
                  offload:
                    type: boolean
                    default: false
                    description: Offloads Adam's state, and a model that is not computing, to the host's memory, which takes
                      less GPU memory and more time.
                  traceSteps:
                    type: array
                    items:
                      type: integer
                      maximum: 1000000000
                      minimum: 1
                    minItems: 1
                    maxItems: 16
                    description: The steps of which PyTorch's profiler writes traces into the run directory.
                  parallelism:
                    type: object
                    properties:
                      tensor:
                        type: integer
                        maximum: 1024
                        minimum: 1
                        default: 1
                        description: 'The tensor-parallel size: this many ranks of one pod split each layer, with sequence
                          parallelism.'
                      pipeline:
                        type: integer
                        maximum: 1024
                        minimum: 1
                        default: 1
                        description: 'The pipeline-parallel size: this many ranks split the stack of layers, as evenly as
                          they can.'
                      virtualStages:
                        type: integer
                        maximum: 1024
                        minimum: 1
                        default: 1
                        description: The stages that each pipeline rank holds. Above 1, they run in Megatron's interleaved
                          schedule, in which ranks wait less and send more. It needs `pipeline` above 1.
                      context:
                        type: integer
                        maximum: 1024
                        minimum: 1
                        default: 1
                        description: This many ranks split each sample. It is Ulysses sequence parallelism with `fsdp`, and
                          context parallelism with `megatron`, where it needs Transformer Engine and bfloat16.
                      expert:
                        type: integer
                        maximum: 1024
                        minimum: 1
                        default: 1
                        description: 'The expert-parallel size: this many ranks of a stage split the experts. Above 1, `tensor`
                          does not split an expert.'
                    x-kubernetes-validations:
                    - rule: self.pipeline > 1 || self.virtualStages == 1
                      message: 'needs pipeline above 1, with backend: megatron'
                      fieldPath: .virtualStages
                    description: Says how ranks split the model. The ranks that are left over are data-parallel.
                    default:
                      tensor: 1
                      pipeline: 1
                      virtualStages: 1
                      context: 1
                      expert: 1
                x-kubernetes-validations:
                - rule: '!(has(self.steps) && has(self.epochs))'
                  message: give steps or epochs, not both
                  fieldPath: .epochs
                - rule: self.backend == 'megatron' || self.parallelism.tensor == 1
                  message: 'needs backend: megatron'
                  fieldPath: .parallelism.tensor
                - rule: self.backend == 'megatron' || self.parallelism.pipeline == 1
                  message: 'needs backend: megatron'
                  fieldPath: .parallelism.pipeline
                - rule: self.backend == 'megatron' || self.parallelism.expert == 1
                  message: 'needs backend: megatron'
                  fieldPath: .parallelism.expert
                description: The training backend, the optimizer and the length of the run.
                default:
                  backend: fsdp
                  batchSize: 16
                  maxGradNorm: 1.0
                  seed: 0
                  maxTokensPerDevice: 4096
                  sharePrompts: true
                  routerReplay: true
                  freezeRouter: false
                  recomputeActivations: false
                  offload: false
                  parallelism:
                    tensor: 1
                    pipeline: 1
                    virtualStages: 1
                    context: 1
                    expert: 1
              rollout:
                type: object
                properties:
                  engine:
                    enum:
                    - vllm
                    - transformers
                    type: string
                    default: vllm
                    description: The inference engine. `transformers` is slower, and is for machines without vLLM.
                  maxNewTokens:
                    type: integer
                    maximum: 1048576
                    minimum: 1
                    default: 512
                    description: The most tokens in a completion.
                  temperature:
                    type: number
                    maximum: 10
                    minimum: 0.01
                    default: 1.0
                    description: The sampling temperature.
                  topP:
                    type: number
                    maximum: 1
                    exclusiveMinimum: true
                    description: Samples only from the fewest likeliest tokens whose probabilities add up to this. The trainer
                      renormalizes its log-probs in the same way. Defaults to 1, which keeps all tokens.
                    minimum: 0
                  topK:
                    type: integer
                    maximum: 1048576
                    minimum: 0
                    description: Samples only from this many of the likeliest tokens, to which `topP` then applies. Defaults
                      to 0, which keeps all tokens.
                  stop:
                    type: array
                    items:
                      type: string
                      minLength: 1
                      maxLength: 1024
                    minItems: 1
                    maxItems: 16
                    description: The stop strings. A completion ends with the token that ends one of them.
                  maxStaleness:
                    type: integer
                    maximum: 64
                    minimum: 0
                    default: 0
                    description: The most steps by which the weights that sampled a completion may lag the trainer's. Above
                      0, generating overlaps training, which is then off-policy.
                  tensorParallel:
                    type: integer
                    maximum: 64
                    minimum: 1
                    default: 1
                    description: The number of GPUs of one pod that make up an engine. Without GPUs, it counts processes.
                  quantization:
                    type: string
                    description: With `fp8`, vLLM generates with block-wise FP8 weights, which it quantizes again at each
                      weight sync. It needs GPUs that have FP8. The trainer's precision stays as it is.
                    enum:
                    - fp8
                  engineArgs:
                    type: object
                    description: Additional arguments for `vllm.LLM`, such as `gpu_memory_utilization`.
                    x-kubernetes-preserve-unknown-fields: true
                  storeCompletions:
                    type: boolean
                    description: Unless this is false, `rollouts/` in the run directory gets a row for each completion.
                  maxStoredSize:
                    type: string
                    pattern: ^([0-9]*[1-9][0-9]*(\.[0-9]+)?|0?\.[0-9]*[1-9][0-9]*)([MGT]i?)$
                    maxLength: 32
                    description: Past this size, the oldest files of `rollouts/` are removed. Defaults to 10Gi.
                  weightSync:
                    type: object
                    properties:
                      method:
                        enum:
                        - auto
                        - ipc
                        - broadcast
                        - checkpoint
                        type: string
                        default: auto
                        description: Says how weights are sent. `auto` is `ipc` (shared memory) to colocated engines, `broadcast`
                          (NCCL, or gloo on CPUs) between pods, and `checkpoint` (files on the storage) where neither can
                          work.
                      everySteps:
                        type: integer
                        maximum: 65
                        minimum: 1
                        default: 1
                        description: The number of steps between syncs, which may be at most `maxStaleness` + 1.
                      bucketSize:
                        type: string
                        pattern: ^([0-9]*[1-9][0-9]*(\.[0-9]+)?|0?\.[0-9]*[1-9][0-9]*)([MGT]i?)$
                        maxLength: 32
                        default: 256Mi
                        description: The size of the buckets in which weights are sent. It grows to the model's largest weight
                          if that is more.
                      delta:
                        type: boolean
                        description: Whether only the weights that have changed are sent to `cluster.rollout`. By default
                          they are if a trial finds that quicker.
                      timeoutSeconds:
                        type: integer
                        maximum: 86400
                        minimum: 1
                        default: 600
                        description: A sync that takes longer than this counts as a stall.
                    description: Says how new weights reach the engines.
                    default:
                      method: auto
                      everySteps: 1
                      bucketSize: 256Mi
                      timeoutSeconds: 600
                x-kubernetes-validations:
                - rule: self.temperature >= 0.01
                  message: must be at least 0.01
                  fieldPath: .temperature
                - rule: self.engine == 'vllm' || self.tensorParallel == 1
                  message: 'needs engine: vllm'
                  fieldPath: .tensorParallel
                - rule: self.engine == 'vllm' || !has(self.engineArgs)
                  message: 'needs engine: vllm'
                  fieldPath: .engineArgs
                - rule: self.weightSync.everySteps <= self.maxStaleness + 1
                  message: may be at most maxStaleness + 1
                  fieldPath: .weightSync.everySteps
                description: Says how completions are sampled.
                default:
                  engine: vllm
                  maxNewTokens: 512
                  temperature: 1.0
                  maxStaleness: 0
                  tensorParallel: 1
                  weightSync:
                    method: auto
                    everySteps: 1
                    bucketSize: 256Mi
                    timeoutSeconds: 600
              cluster:
                type: object
                properties:
                  head:
                    type: object
                    properties:
                      nodeSelector:
                        type: object
                        maxLength: 32
                        description: The labels that the node must have.
                        additionalProperties:
                          type: string
                          maxLength: 63
                          pattern: ^([A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?)?$
                      tolerations:
                        type: array
                        items:
                          type: object
                          properties:
                            key:
                              type: string
                              minLength: 1
                              maxLength: 1024
                              description: The taint's key. Without one, `Exists` matches all taints.
                            operator:
                              enum:
                              - Equal
                              - Exists
                              type: string
                              description: Says how the taint is matched. Defaults to `Equal`.
                            value:
                              type: string
                              maxLength: 63
                              pattern: ^([A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?)?$
                              description: The taint's value, for `Equal`.
                            effect:
                              enum:
                              - NoSchedule
                              - PreferNoSchedule
                              - NoExecute
                              type: string
                              description: The effect to tolerate. Defaults to all.
                            tolerationSeconds:
                              type: integer
                              description: The pod stays this long under a `NoExecute` taint.
                          x-kubernetes-validations:
                          - rule: 'has(self.operator) && self.operator == ''Exists'' ? !has(self.value) || self.value == ''''
                              : has(self.key)'
                            message: 'give a key, or operator: Exists; and with Exists, give no value'
                        maxItems: 32
                        description: The taints that the pods tolerate.
                      podTemplate:
                        type: object
                        properties:
                          metadata:
                            type: object
                            description: Labels and annotations for the pods.
                            x-kubernetes-preserve-unknown-fields: true
                          spec:
                            type: object
                            description: Any fields of a pod's spec.
                            x-kubernetes-preserve-unknown-fields: true
                        description: A pod template, merged last, as `kubectl patch` would. The Ray container is named `ray`.
                      cpu:
                        x-kubernetes-int-or-string: true
                        pattern: ^([0-9]*[1-9][0-9]*(\.[0-9]+)?|0?\.[0-9]*[1-9][0-9]*)m?$
                        maxLength: 32
                        minimum: 1
                        description: The cores that each pod requests, and the threads that it computes with. Defaults to
                          1 for each GPU, 1 without GPUs, and 250m for the head and for episodes pods.
                      memory:
                        type: string
                        pattern: ^([0-9]*[1-9][0-9]*(\.[0-9]+)?|0?\.[0-9]*[1-9][0-9]*)([MGT]i?)$
                        maxLength: 32
                        description: The memory that each pod requests, and its limit. Without it there is no limit, and the
                          pod requests `status.memoryEstimate`, or lacking that 8Gi for each GPU, 4Gi without GPUs, and 2Gi
                          for the head and for episodes pods.
                    description: The pod that runs Ray's head and the driver. It has no GPUs.
                    default: {}
                  trainer:
                    type: object
                    properties:
                      nodeSelector:
                        type: object
                        maxLength: 32
                        description: The labels that the node must have.
                        additionalProperties:
                          type: string
                          maxLength: 63
                          pattern: ^([A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?)?$
                      tolerations:
                        type: array
                        items:
                          type: object
                          properties:
                            key:
                              type: string
                              minLength: 1
                              maxLength: 1024
                              description: The taint's key. Without one, `Exists` matches all taints.
                            operator:
                              enum:
                              - Equal
                              - Exists
                              type: string
                              description: Says how the taint is matched. Defaults to `Equal`.
                            value:
                              type: string
                              maxLength: 63
                              pattern: ^([A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?)?$
                              description: The taint's value, for `Equal`.
                            effect:
                              enum:
                              - NoSchedule
                              - PreferNoSchedule
                              - NoExecute
                              type: string
                              description: The effect to tolerate. Defaults to all.
                            tolerationSeconds:
                              type: integer
                              description: The pod stays this long under a `NoExecute` taint.
                          x-kubernetes-validations:
                          - rule: 'has(self.operator) && self.operator == ''Exists'' ? !has(self.value) || self.value == ''''
                              : has(self.key)'
                            message: 'give a key, or operator: Exists; and with Exists, give no value'
                        maxItems: 32
                        description: The taints that the pods tolerate.
                      podTemplate:
                        type: object
                        properties:
                          metadata:
                            type: object
                            description: Labels and annotations for the pods.
                            x-kubernetes-preserve-unknown-fields: true
                          spec:
                            type: object
                            description: Any fields of a pod's spec.
                            x-kubernetes-preserve-unknown-fields: true
                        description: A pod template, merged last, as `kubectl patch` would. The Ray container is named `ray`.
                      cpu:
                        x-kubernetes-int-or-string: true
                        pattern: ^([0-9]*[1-9][0-9]*(\.[0-9]+)?|0?\.[0-9]*[1-9][0-9]*)m?$
                        maxLength: 32
                        minimum: 1
                        description: The cores that each pod requests, and the threads that it computes with. Defaults to
                          1 for each GPU, 1 without GPUs, and 250m for the head and for episodes pods.
                      memory:
                        type: string
                        pattern: ^([0-9]*[1-9][0-9]*(\.[0-9]+)?|0?\.[0-9]*[1-9][0-9]*)([MGT]i?)$
                        maxLength: 32
                        description: The memory that each pod requests, and its limit. Without it there is no limit, and the
                          pod requests `status.memoryEstimate`, or lacking that 8Gi for each GPU, 4Gi without GPUs, and 2Gi
                          for the head and for episodes pods.
                      replicas:
                        type: integer
                        maximum: 1024
                        minimum: 1
                        default: 1
                        description: The number of pods.
                      gpus:
                        type: integer
                        maximum: 64
                        minimum: 0
                        default: 0
                        description: The number of GPUs in each pod. With none, a pod is one rank, on CPUs.
                      gpuType:
                        type: string
                        minLength: 1
                        maxLength: 63
                        pattern: ^([A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?)?$
                        description: Uses only nodes with this value of the profile's `gpuTypeLabel`, or of `nvidia.com/gpu.product`.
                      resourceClaims:
                        type: array
                        items:
                          type: string
                          maxLength: 253
                          pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                        maxItems: 8
                        description: The names of ResourceClaimTemplates. Each pod gets a claim of its own from each.
                      alternatives:
                        type: array
                        items:
                          type: object
                          properties:
                            replicas:
                              type: integer
                              maximum: 1024
                              minimum: 1
                              description: The number of pods.
                            gpus:
                              type: integer
                              maximum: 64
                              minimum: 1
                              description: The number of GPUs in each pod.
                            gpuType:
                              type: string
                              minLength: 1
                              maxLength: 63
                              pattern: ^([A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?)?$
                              description: The type of the GPUs.
                            cpu:
                              x-kubernetes-int-or-string: true
                              pattern: ^([0-9]*[1-9][0-9]*(\.[0-9]+)?|0?\.[0-9]*[1-9][0-9]*)m?$
                              maxLength: 32
                              minimum: 1
                              description: The cores that each pod requests.
                            memory:
                              type: string
                              pattern: ^([0-9]*[1-9][0-9]*(\.[0-9]+)?|0?\.[0-9]*[1-9][0-9]*)([MGT]i?)$
                              maxLength: 32
                              description: The memory that each pod requests, and its limit.
                            nodeSelector:
                              type: object
                              maxLength: 32
                              description: The labels that the node must have.
                              additionalProperties:
                                type: string
                                maxLength: 63
                                pattern: ^([A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?)?$
                            tolerations:
                              type: array
                              items:
                                type: object
                                properties:
                                  key:
                                    type: string
                                    minLength: 1
                                    maxLength: 1024
                                    description: The taint's key. Without one, `Exists` matches all taints.
                                  operator:
                                    enum:
                                    - Equal
                                    - Exists
                                    type: string
                                    description: Says how the taint is matched. Defaults to `Equal`.
                                  value:
                                    type: string
                                    maxLength: 63
                                    pattern: ^([A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?)?$
                                    description: The taint's value, for `Equal`.
                                  effect:
                                    enum:
                                    - NoSchedule
                                    - PreferNoSchedule
                                    - NoExecute
                                    type: string
                                    description: The effect to tolerate. Defaults to all.
                                  tolerationSeconds:
                                    type: integer
                                    description: The pod stays this long under a `NoExecute` taint.
                                x-kubernetes-validations:
                                - rule: 'has(self.operator) && self.operator == ''Exists'' ? !has(self.value) || self.value
                                    == '''' : has(self.key)'
                                  message: 'give a key, or operator: Exists; and with Exists, give no value'
                              maxItems: 32
                              description: The taints that the pods tolerate.
                        minItems: 1
                        maxItems: 8
                        description: Other hardware to ask for, in this order, when the pods get no nodes within `waitSeconds`.
                          After the last, the run asks for its first choice again.
                      waitSeconds:
                        type: integer
                        maximum: 1000000
                        minimum: 10
                        description: How long the pods wait for a queue, a quota or nodes before the run tries the next of
                          `alternatives`. Defaults to 600.
                    x-kubernetes-validations:
                    - rule: '!has(self.gpuType) || self.gpus > 0'
                      message: needs gpus of 1 or more
                      fieldPath: .gpuType
                    - rule: '!has(self.gpuType) || !has(self.nodeSelector) || !(''nvidia.com/gpu.product'' in self.nodeSelector)'
                      message: nodeSelector sets nvidia.com/gpu.product too
                      fieldPath: .gpuType
                    - rule: '!has(self.waitSeconds) || has(self.alternatives)'
                      message: needs alternatives
                      fieldPath: .waitSeconds
                    description: The pods that run the training workers.
                    default:
                      replicas: 1
                      gpus: 0
                  rollout:
                    type: object
                    properties:
                      nodeSelector:
                        type: object
                        maxLength: 32
                        description: The labels that the node must have.
                        additionalProperties:
                          type: string
                          maxLength: 63
                          pattern: ^([A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?)?$
                      tolerations:
                        type: array
                        items:
                          type: object
                          properties:
                            key:
                              type: string
                              minLength: 1
                              maxLength: 1024
                              description: The taint's key. Without one, `Exists` matches all taints.
                            operator:
                              enum:
                              - Equal
                              - Exists
                              type: string
                              description: Says how the taint is matched. Defaults to `Equal`.
                            value:
                              type: string
                              maxLength: 63
                              pattern: ^([A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?)?$
                              description: The taint's value, for `Equal`.
                            effect:
                              enum:
                              - NoSchedule
                              - PreferNoSchedule
                              - NoExecute
                              type: string
                              description: The effect to tolerate. Defaults to all.
                            tolerationSeconds:
                              type: integer
                              description: The pod stays this long under a `NoExecute` taint.
                          x-kubernetes-validations:
                          - rule: 'has(self.operator) && self.operator == ''Exists'' ? !has(self.value) || self.value == ''''
                              : has(self.key)'
                            message: 'give a key, or operator: Exists; and with Exists, give no value'
                        maxItems: 32
                        description: The taints that the pods tolerate.
                      podTemplate:
                        type: object
                        properties:
                          metadata:
                            type: object
                            description: Labels and annotations for the pods.
                            x-kubernetes-preserve-unknown-fields: true
                          spec:
                            type: object
                            description: Any fields of a pod's spec.
                            x-kubernetes-preserve-unknown-fields: true
                        description: A pod template, merged last, as `kubectl patch` would. The Ray container is named `ray`.
                      cpu:
                        x-kubernetes-int-or-string: true
                        pattern: ^([0-9]*[1-9][0-9]*(\.[0-9]+)?|0?\.[0-9]*[1-9][0-9]*)m?$
                        maxLength: 32
                        minimum: 1
                        description: The cores that each pod requests, and the threads that it computes with. Defaults to
                          1 for each GPU, 1 without GPUs, and 250m for the head and for episodes pods.
                      memory:
                        type: string
                        pattern: ^([0-9]*[1-9][0-9]*(\.[0-9]+)?|0?\.[0-9]*[1-9][0-9]*)([MGT]i?)$
                        maxLength: 32
                        description: The memory that each pod requests, and its limit. Without it there is no limit, and the
                          pod requests `status.memoryEstimate`, or lacking that 8Gi for each GPU, 4Gi without GPUs, and 2Gi
                          for the head and for episodes pods.
                      replicas:
                        type: integer
                        maximum: 1024
                        minimum: 1
                        default: 1
                        description: The number of pods.
                      gpus:
                        type: integer
                        maximum: 64
                        minimum: 0
                        default: 0
                        description: The number of GPUs in each pod. With none, a pod is one rank, on CPUs.
                      gpuType:
                        type: string
                        minLength: 1
                        maxLength: 63
                        pattern: ^([A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?)?$
                        description: Uses only nodes with this value of the profile's `gpuTypeLabel`, or of `nvidia.com/gpu.product`.
                      resourceClaims:
                        type: array
                        items:
                          type: string
                          maxLength: 253
                          pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                        maxItems: 8
                        description: The names of ResourceClaimTemplates. Each pod gets a claim of its own from each.
                      maxReplicas:
                        type: integer
                        maximum: 1024
                        minimum: 1
                        description: The operator adds pods up to this number while the trainer waits for rollouts, and removes
                          them down to `replicas` while the engines wait.
                      extraPods:
                        type: object
                        properties:
                          nodeSelector:
                            type: object
                            maxLength: 32
                            description: The labels that the node must have.
                            additionalProperties:
                              type: string
                              maxLength: 63
                              pattern: ^([A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?)?$
                          tolerations:
                            type: array
                            items:
                              type: object
                              properties:
                                key:
                                  type: string
                                  minLength: 1
                                  maxLength: 1024
                                  description: The taint's key. Without one, `Exists` matches all taints.
                                operator:
                                  enum:
                                  - Equal
                                  - Exists
                                  type: string
                                  description: Says how the taint is matched. Defaults to `Equal`.
                                value:
                                  type: string
                                  maxLength: 63
                                  pattern: ^([A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?)?$
                                  description: The taint's value, for `Equal`.
                                effect:
                                  enum:
                                  - NoSchedule
                                  - PreferNoSchedule
                                  - NoExecute
                                  type: string
                                  description: The effect to tolerate. Defaults to all.
                                tolerationSeconds:
                                  type: integer
                                  description: The pod stays this long under a `NoExecute` taint.
                              x-kubernetes-validations:
                              - rule: 'has(self.operator) && self.operator == ''Exists'' ? !has(self.value) || self.value
                                  == '''' : has(self.key)'
                                message: 'give a key, or operator: Exists; and with Exists, give no value'
                            maxItems: 32
                            description: The taints that the pods tolerate.
                          podTemplate:
                            type: object
                            properties:
                              metadata:
                                type: object
                                description: Labels and annotations for the pods.
                                x-kubernetes-preserve-unknown-fields: true
                              spec:
                                type: object
                                description: Any fields of a pod's spec.
                                x-kubernetes-preserve-unknown-fields: true
                            description: A pod template, merged last, as `kubectl patch` would. The Ray container is named
                              `ray`.
                        description: What the pods beyond `replicas` have besides, such as a toleration of spot nodes.
                    x-kubernetes-validations:
                    - rule: '!has(self.gpuType) || self.gpus > 0'
                      message: needs gpus of 1 or more
                      fieldPath: .gpuType
                    - rule: '!has(self.gpuType) || !has(self.nodeSelector) || !(''nvidia.com/gpu.product'' in self.nodeSelector)'
                      message: nodeSelector sets nvidia.com/gpu.product too
                      fieldPath: .gpuType
                    - rule: '!has(self.maxReplicas) || self.maxReplicas >= self.replicas'
                      message: may not be less than replicas
                      fieldPath: .maxReplicas
                    - rule: '!has(self.extraPods) || has(self.maxReplicas)'
                      message: needs maxReplicas
                      fieldPath: .extraPods
                    description: The pods that run the inference engines. Without them, the engines are colocated on the trainer's
                      devices.
                  rewards:
                    type: object
                    properties:
                      nodeSelector:
                        type: object
                        maxLength: 32
                        description: The labels that the node must have.
                        additionalProperties:
                          type: string
                          maxLength: 63
                          pattern: ^([A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?)?$
                      tolerations:
                        type: array
                        items:
                          type: object
                          properties:
                            key:
                              type: string
                              minLength: 1
                              maxLength: 1024
                              description: The taint's key. Without one, `Exists` matches all taints.
                            operator:
                              enum:
                              - Equal
                              - Exists
                              type: string
                              description: Says how the taint is matched. Defaults to `Equal`.
                            value:
                              type: string
                              maxLength: 63
                              pattern: ^([A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?)?$
                              description: The taint's value, for `Equal`.
                            effect:
                              enum:
                              - NoSchedule
                              - PreferNoSchedule
                              - NoExecute
                              type: string
                              description: The effect to tolerate. Defaults to all.
                            tolerationSeconds:
                              type: integer
                              description: The pod stays this long under a `NoExecute` taint.
                          x-kubernetes-validations:
                          - rule: 'has(self.operator) && self.operator == ''Exists'' ? !has(self.value) || self.value == ''''
                              : has(self.key)'
                            message: 'give a key, or operator: Exists; and with Exists, give no value'
                        maxItems: 32
                        description: The taints that the pods tolerate.
                      podTemplate:
                        type: object
                        properties:
                          metadata:
                            type: object
                            description: Labels and annotations for the pods.
                            x-kubernetes-preserve-unknown-fields: true
                          spec:
                            type: object
                            description: Any fields of a pod's spec.
                            x-kubernetes-preserve-unknown-fields: true
                        description: A pod template, merged last, as `kubectl patch` would. The Ray container is named `ray`.
                      cpu:
                        x-kubernetes-int-or-string: true
                        pattern: ^([0-9]*[1-9][0-9]*(\.[0-9]+)?|0?\.[0-9]*[1-9][0-9]*)m?$
                        maxLength: 32
                        minimum: 1
                        description: The cores that each pod requests, and the threads that it computes with. Defaults to
                          1 for each GPU, 1 without GPUs, and 250m for the head and for episodes pods.
                      memory:
                        type: string
                        pattern: ^([0-9]*[1-9][0-9]*(\.[0-9]+)?|0?\.[0-9]*[1-9][0-9]*)([MGT]i?)$
                        maxLength: 32
                        description: The memory that each pod requests, and its limit. Without it there is no limit, and the
                          pod requests `status.memoryEstimate`, or lacking that 8Gi for each GPU, 4Gi without GPUs, and 2Gi
                          for the head and for episodes pods.
                      replicas:
                        type: integer
                        maximum: 1024
                        minimum: 1
                        default: 1
                        description: The number of pods.
                    description: The pods that compute rewards, with a process for each whole core. They have no GPUs. Without
                      them, the head pod computes rewards.
                  episodes:
                    type: object
                    properties:
                      nodeSelector:
                        type: object
                        maxLength: 32
                        description: The labels that the node must have.
                        additionalProperties:
                          type: string
                          maxLength: 63
                          pattern: ^([A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?)?$
                      tolerations:
                        type: array
                        items:
                          type: object
                          properties:
                            key:
                              type: string
                              minLength: 1
                              maxLength: 1024
                              description: The taint's key. Without one, `Exists` matches all taints.
                            operator:
                              enum:
                              - Equal
                              - Exists
                              type: string
                              description: Says how the taint is matched. Defaults to `Equal`.
                            value:
                              type: string
                              maxLength: 63
                              pattern: ^([A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?)?$
                              description: The taint's value, for `Equal`.
                            effect:
                              enum:
                              - NoSchedule
                              - PreferNoSchedule
                              - NoExecute
                              type: string
                              description: The effect to tolerate. Defaults to all.
                            tolerationSeconds:
                              type: integer
                              description: The pod stays this long under a `NoExecute` taint.
                          x-kubernetes-validations:
                          - rule: 'has(self.operator) && self.operator == ''Exists'' ? !has(self.value) || self.value == ''''
                              : has(self.key)'
                            message: 'give a key, or operator: Exists; and with Exists, give no value'
                        maxItems: 32
                        description: The taints that the pods tolerate.
                      podTemplate:
                        type: object
                        properties:
                          metadata:
                            type: object
                            description: Labels and annotations for the pods.
                            x-kubernetes-preserve-unknown-fields: true
                          spec:
                            type: object
                            description: Any fields of a pod's spec.
                            x-kubernetes-preserve-unknown-fields: true
                        description: A pod template, merged last, as `kubectl patch` would. The Ray container is named `ray`.
                      cpu:
                        x-kubernetes-int-or-string: true
                        pattern: ^([0-9]*[1-9][0-9]*(\.[0-9]+)?|0?\.[0-9]*[1-9][0-9]*)m?$
                        maxLength: 32
                        minimum: 1
                        description: The cores that each pod requests, and the threads that it computes with. Defaults to
                          1 for each GPU, 1 without GPUs, and 250m for the head and for episodes pods.
                      memory:
                        type: string
                        pattern: ^([0-9]*[1-9][0-9]*(\.[0-9]+)?|0?\.[0-9]*[1-9][0-9]*)([MGT]i?)$
                        maxLength: 32
                        description: The memory that each pod requests, and its limit. Without it there is no limit, and the
                          pod requests `status.memoryEstimate`, or lacking that 8Gi for each GPU, 4Gi without GPUs, and 2Gi
                          for the head and for episodes pods.
                      replicas:
                        type: integer
                        maximum: 1024
                        minimum: 1
                        default: 1
                        description: The number of pods.
                    description: The pods that run workflows and their tools, and play environments, with a process for each
                      whole core. They have no GPUs. A run with a workflow or an environment has one by default.
                  auxiliary:
                    type: object
                    properties:
                      nodeSelector:
                        type: object
                        maxLength: 32
                        description: The labels that the node must have.
                        additionalProperties:
                          type: string
                          maxLength: 63
                          pattern: ^([A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?)?$
                      tolerations:
                        type: array
                        items:
                          type: object
                          properties:
                            key:
                              type: string
                              minLength: 1
                              maxLength: 1024
                              description: The taint's key. Without one, `Exists` matches all taints.
                            operator:
                              enum:
                              - Equal
                              - Exists
                              type: string
                              description: Says how the taint is matched. Defaults to `Equal`.
                            value:
                              type: string
                              maxLength: 63
                              pattern: ^([A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?)?$
                              description: The taint's value, for `Equal`.
                            effect:
                              enum:
                              - NoSchedule
                              - PreferNoSchedule
                              - NoExecute
                              type: string
                              description: The effect to tolerate. Defaults to all.
                            tolerationSeconds:
                              type: integer
                              description: The pod stays this long under a `NoExecute` taint.
                          x-kubernetes-validations:
                          - rule: 'has(self.operator) && self.operator == ''Exists'' ? !has(self.value) || self.value == ''''
                              : has(self.key)'
                            message: 'give a key, or operator: Exists; and with Exists, give no value'
                        maxItems: 32
                        description: The taints that the pods tolerate.
                      podTemplate:
                        type: object
                        properties:
                          metadata:
                            type: object
                            description: Labels and annotations for the pods.
                            x-kubernetes-preserve-unknown-fields: true
                          spec:
                            type: object
                            description: Any fields of a pod's spec.
                            x-kubernetes-preserve-unknown-fields: true
                        description: A pod template, merged last, as `kubectl patch` would. The Ray container is named `ray`.
                      cpu:
                        x-kubernetes-int-or-string: true
                        pattern: ^([0-9]*[1-9][0-9]*(\.[0-9]+)?|0?\.[0-9]*[1-9][0-9]*)m?$
                        maxLength: 32
                        minimum: 1
                        description: The cores that each pod requests, and the threads that it computes with. Defaults to
                          1 for each GPU, 1 without GPUs, and 250m for the head and for episodes pods.
                      memory:
                        type: string
                        pattern: ^([0-9]*[1-9][0-9]*(\.[0-9]+)?|0?\.[0-9]*[1-9][0-9]*)([MGT]i?)$
                        maxLength: 32
                        description: The memory that each pod requests, and its limit. Without it there is no limit, and the
                          pod requests `status.memoryEstimate`, or lacking that 8Gi for each GPU, 4Gi without GPUs, and 2Gi
                          for the head and for episodes pods.
                      replicas:
                        type: integer
                        maximum: 1024
                        minimum: 1
                        default: 1
                        description: The number of pods.
                      gpus:
                        type: integer
                        maximum: 64
                        minimum: 0
                        default: 0
                        description: The number of GPUs in each pod. With none, a pod is one rank, on CPUs.
                      gpuType:
                        type: string
                        minLength: 1
                        maxLength: 63
                        pattern: ^([A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?)?$
                        description: Uses only nodes with this value of the profile's `gpuTypeLabel`, or of `nvidia.com/gpu.product`.
                      resourceClaims:
                        type: array
                        items:
                          type: string
                          maxLength: 253
                          pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                        maxItems: 8
                        description: The names of ResourceClaimTemplates. Each pod gets a claim of its own from each.
                    x-kubernetes-validations:
                    - rule: '!has(self.gpuType) || self.gpus > 0'
                      message: needs gpus of 1 or more
                      fieldPath: .gpuType
                    - rule: '!has(self.gpuType) || !has(self.nodeSelector) || !(''nvidia.com/gpu.product'' in self.nodeSelector)'
                      message: nodeSelector sets nvidia.com/gpu.product too
                      fieldPath: .gpuType
                    description: The pods that serve `auxiliaryModels`. Without them, in a run without GPUs, a trainer pod
                      does.
                  topology:
                    type: object
                    properties:
                      key:
                        type: string
                        maxLength: 317
                        pattern: ^([a-z0-9]([-a-z0-9.]*[a-z0-9])?/)?[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?$
                        description: The node label that names a topology domain, such as a rack or an NVLink domain. Defaults
                          to the profile's.
                      segment:
                        type: integer
                        maximum: 1024
                        minimum: 1
                        description: Each segment of this many trainer pods, in the order of their ranks, stays in one domain.
                          Without it, all trainer, rollout and auxiliary pods do.
                    description: Keeps workers close to each other.
                  computeDomain:
                    type: boolean
                    description: Joins the pods with GPUs in a ComputeDomain, for NVLink between nodes.
                x-kubernetes-validations:
                - rule: '!has(self.topology) || !has(self.topology.segment) || self.trainer.replicas % self.topology.segment
                    == 0'
                  message: must divide the trainer's replicas
                  fieldPath: .topology.segment
                - rule: '!has(self.computeDomain) || !self.computeDomain || self.trainer.gpus > 0 || (has(self.rollout) &&
                    self.rollout.gpus > 0) || (has(self.auxiliary) && self.auxiliary.gpus > 0)'
                  message: needs pods with GPUs
                  fieldPath: .computeDomain
                description: The pods of the run, and their hardware.
                default:
                  head: {}
                  trainer:
                    replicas: 1
                    gpus: 0
              checkpoints:
                type: object
                properties:
                  everySteps:
                    type: integer
                    maximum: 1000000000
                    minimum: 1
                    default: 25
                    description: The number of steps between checkpoints. A stop and the last step also save one.
                  everyMinutes:
                    type: number
                    exclusiveMinimum: true
                    default: 30.0
                    description: A step also saves a checkpoint if the last one is at least this many minutes old.
                    minimum: 0
                  keep:
                    type: integer
                    maximum: 1000000
                    minimum: 1
                    default: 3
                    description: This many of the newest checkpoints are kept.
                  keepBest:
                    type: boolean
                    default: true
                    description: If true, the best checkpoint is kept too, to go back to after a collapse.
                  bestCount:
                    type: integer
                    maximum: 1000000
                    minimum: 1
                    description: The number of best checkpoints that `keepBest` keeps. Defaults to 1.
                  best:
                    type: object
                    properties:
                      metric:
                        type: string
                        maxLength: 512
                        pattern: ^\S+$
                        default: reward
                        description: A step's or an evaluation's metric. Its value at the saved step counts.
                      mode:
                        enum:
                        - max
                        - min
                        type: string
                        description: Says whether more or less is better. Defaults to `min` for a loss and for `teacherKl`,
                          and otherwise to `max`.
                    description: Says what makes a checkpoint the best. Defaults to the step's `reward`, or its `loss` for
                      sft, its `accuracy` for dpo and reward-model, and its `teacherKl` for distill. With `data.curriculum`
                      it is the first evaluation set's `reward`, or else the newest.
                  background:
                    type: boolean
                    default: true
                    description: Training goes on while a checkpoint is written, from a copy in the trainer pods' memory of
                      12 bytes a parameter in all. False makes training wait instead.
                  gracePeriodSeconds:
                    type: integer
                    maximum: 86400
                    minimum: 10
                    default: 600
                    description: An evicted or deleted pod may stay this long, and leaves once the run has saved. After a
                      stop or an eviction, a training step that would take over a quarter of this is abandoned, and the step
                      before is saved.
                description: Says when checkpoints are saved, and which are kept.
                default:
                  everySteps: 25
                  everyMinutes: 30.0
                  keep: 3
                  keepBest: true
                  background: true
                  gracePeriodSeconds: 600
              storage:
                type: object
                properties:
                  claimName:
                    type: string
                    maxLength: 253
                    pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                    description: A PersistentVolumeClaim for the run directory and the model cache, at `/workspace` in every
                      pod. It needs ReadWriteMany if the pods are on several nodes.
                  uri:
                    type: string
                    maxLength: 512
                    pattern: ^(s3|gs|az)://[a-z0-9][-a-z0-9._]+[a-z0-9](/[-A-Za-z0-9_=+@][-A-Za-z0-9_.=+@]*)*/?$
                    description: 'In place of a claim, names an object store: `s3://BUCKET/PREFIX`, `gs://BUCKET/PREFIX` or
                      `az://CONTAINER/PREFIX`. Each pod then fetches the model for itself.'
                  secretName:
                    type: string
                    maxLength: 253
                    pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                    description: A Secret for `uri`, whose keys become variables, such as `AWS_ACCESS_KEY_ID` and `AWS_SECRET_ACCESS_KEY`,
                      `GOOGLE_CREDENTIALS` or `AZURE_STORAGE_CONNECTION_STRING`. Without it, the pods use their own cloud
                      identity.
                x-kubernetes-validations:
                - rule: '[has(self.claimName), has(self.uri)].exists_one(given, given)'
                  message: give exactly one of claimName, uri
                - rule: '!has(self.secretName) || has(self.uri)'
                  message: needs uri
                  fieldPath: .secretName
                description: The storage that holds the run directory. Defaults to the profile's.
              resumeFrom:
                type: object
                properties:
                  path:
                    type: string
                    maxLength: 1024
                    pattern: ^((s3|gs|az)://[a-z0-9][-a-z0-9._]+[a-z0-9](/[-A-Za-z0-9_=+@][-A-Za-z0-9_.=+@]*)*/?|[^:]+)$
                    description: A checkpoint of another run, or a run directory for its newest checkpoint.
                  state:
                    enum:
                    - full
                    - weights
                    type: string
                    default: full
                    description: '`full` continues at the checkpoint''s step, with its optimizer, data position and metrics.
                      `weights` begins at step 1, and the data and the algorithm may differ.'
                required:
                - path
                description: Starts the run from a checkpoint of another run.
              retries:
                type: object
                properties:
                  infrastructure:
                    type: integer
                    maximum: 10000
                    minimum: 0
                    default: 10
                    description: The most restarts after a lost pod, node or process, a GPU fault, a stall or a storage error.
                      A preemption does not count. A run that has ended and is resumed counts from 0 again.
                  application:
                    type: integer
                    maximum: 10000
                    minimum: 0
                    default: 2
                    description: The most restarts after an exception, non-finite gradients or running out of memory.
                  backoffSeconds:
                    type: integer
                    maximum: 3600
                    minimum: 0
                    default: 10
                    description: The wait after a second failure with no new checkpoint. It doubles with each further one,
                      up to five minutes. The first restart is at once.
                description: Limits how often the run restarts after a failure.
                default:
                  infrastructure: 10
                  application: 2
                  backoffSeconds: 10
              deadlines:
                type: object
                properties:
                  startSeconds:
                    type: integer
                    maximum: 31622400
                    minimum: 1
                    default: 3600
                    description: 'Limits the time from an attempt''s start until it trains: the preflight, scheduling, images
                      and loading. The time in a queue does not count.'
                  gangSeconds:
                    type: integer
                    maximum: 31622400
                    minimum: 5
                    default: 600
                    description: A run with only some of its pods on nodes releases them after this long, or up to half as
                      long again, and then tries anew.
                  stallSeconds:
                    type: integer
                    maximum: 31622400
                    minimum: 5
                    default: 1800
                    description: The longest time in which no completion, no micro-batch, no phase of a step and no save ends.
                      Then every process's stack is recorded, and the run restarts.
                  runSeconds:
                    type: integer
                    maximum: 31622400
                    minimum: 1
                    description: Limits the time of all attempts together, except while the run is stopped, queued or has
                      ended. Then the run saves, and fails.
                description: Limits how long the run may take to start, to make progress and to finish.
                default:
                  startSeconds: 3600
                  gangSeconds: 600
                  stallSeconds: 1800
              ttlSecondsAfterFinished:
                type: integer
                maximum: 1000000000
                minimum: 0
                description: Deletes the RLRun this long after it ends. Its run directory stays.
              keepClusterSeconds:
                type: integer
                maximum: 86400
                minimum: 1
                description: The pods stay for this long after the run ends, with their GPUs, for `launch --replace`.
              debug:
                type: boolean
                default: false
                description: If true, `breakpoint()` and uncaught exceptions pause until `kubectl nrl debug` attaches.
              env:
                type: array
                items:
                  type: object
                  properties:
                    name:
                      type: string
                      maxLength: 253
                      pattern: ^[-._a-zA-Z][-._a-zA-Z0-9]*$
                      description: The variable's name.
                    value:
                      type: string
                      maxLength: 32768
                      description: 'The variable''s value, as written: `$(NAME)` is not expanded.'
                    valueFrom:
                      type: object
                      properties:
                        secretKeyRef:
                          type: object
                          properties:
                            name:
                              type: string
                              maxLength: 253
                              pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                              description: The object's name, in the run's namespace.
                            optional:
                              type: boolean
                              description: If true, the pod starts even if the object is missing.
                            key:
                              type: string
                              minLength: 1
                              maxLength: 1024
                              description: The key to read.
                          required:
                          - name
                          - key
                          description: Reads a key of a Secret.
                        configMapKeyRef:
                          type: object
                          properties:
                            name:
                              type: string
                              maxLength: 253
                              pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                              description: The object's name, in the run's namespace.
                            optional:
                              type: boolean
                              description: If true, the pod starts even if the object is missing.
                            key:
                              type: string
                              minLength: 1
                              maxLength: 1024
                              description: The key to read.
                          required:
                          - name
                          - key
                          description: Reads a key of a ConfigMap.
                        fieldRef:
                          type: object
                          properties:
                            fieldPath:
                              type: string
                              minLength: 1
                              maxLength: 1024
                              description: A field of the pod, such as `spec.nodeName`.
                          required:
                          - fieldPath
                          description: Reads a field of the pod.
                      x-kubernetes-validations:
                      - rule: '[has(self.secretKeyRef), has(self.configMapKeyRef), has(self.fieldRef)].exists_one(given, given)'
                        message: give exactly one of secretKeyRef, configMapKeyRef, fieldRef
                      description: Reads the value from elsewhere, in place of `value`.
                  required:
                  - name
                  x-kubernetes-validations:
                  - rule: '!(has(self.value) && has(self.valueFrom))'
                    message: give value or valueFrom, not both
                  - rule: '!(self.name in [''RAY_AUTH_MODE'', ''RAY_AUTH_TOKEN''])'
                    message: the operator sets this variable
                    fieldPath: .name
                maxItems: 64
                description: Environment variables for the driver and all workers.
              envFrom:
                type: array
                items:
                  type: object
                  properties:
                    secretRef:
                      type: object
                      properties:
                        name:
                          type: string
                          maxLength: 253
                          pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                          description: The object's name, in the run's namespace.
                        optional:
                          type: boolean
                          description: If true, the pod starts even if the object is missing.
                      required:
                      - name
                      description: A Secret whose keys become variables.
                    configMapRef:
                      type: object
                      properties:
                        name:
                          type: string
                          maxLength: 253
                          pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                          description: The object's name, in the run's namespace.
                        optional:
                          type: boolean
                          description: If true, the pod starts even if the object is missing.
                      required:
                      - name
                      description: A ConfigMap whose keys become variables.
                    prefix:
                      type: string
                      maxLength: 253
                      pattern: ^[-._a-zA-Z][-._a-zA-Z0-9]*$
                      description: The text to put before each key.
                  x-kubernetes-validations:
                  - rule: '[has(self.secretRef), has(self.configMapRef)].exists_one(given, given)'
                    message: give exactly one of secretRef, configMapRef
                maxItems: 16
                description: The Secrets and ConfigMaps whose keys become environment variables.
              mounts:
                type: array
                items:
                  type: object
                  properties:
                    mountPath:
                      type: string
                      maxLength: 1024
                      pattern: ^/[^:]+$
                      description: The path at which the volume appears.
                    name:
                      type: string
                      maxLength: 50
                      pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                      description: A suffix for the name of the volume in the pod.
                    subPath:
                      type: string
                      minLength: 1
                      maxLength: 1024
                      description: Mounts only this path of the volume.
                    readOnly:
                      type: boolean
                      description: If true, the volume refuses writes.
                    persistentVolumeClaim:
                      type: object
                      properties:
                        claimName:
                          type: string
                          maxLength: 253
                          pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                          description: A PersistentVolumeClaim in the run's namespace.
                      required:
                      - claimName
                      description: Mounts a PersistentVolumeClaim.
                    configMap:
                      type: object
                      properties:
                        name:
                          type: string
                          maxLength: 253
                          pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                          description: The object's name, in the run's namespace.
                        optional:
                          type: boolean
                          description: If true, the pod starts even if the object is missing.
                      required:
                      - name
                      description: Mounts a ConfigMap, with a file for each key.
                    secret:
                      type: object
                      properties:
                        secretName:
                          type: string
                          maxLength: 253
                          pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                          description: A Secret in the run's namespace.
                        optional:
                          type: boolean
                          description: If true, the pod starts even if the Secret is missing.
                      required:
                      - secretName
                      description: Mounts a Secret, with a file for each key.
                    emptyDir:
                      type: object
                      properties:
                        medium:
                          type: string
                          description: '`Memory` makes the volume a RAM disk.'
                          enum:
                          - Memory
                        sizeLimit:
                          type: string
                          pattern: ^([0-9]*[1-9][0-9]*(\.[0-9]+)?|0?\.[0-9]*[1-9][0-9]*)([MGT]i?)$
                          maxLength: 32
                          description: The most that the volume may hold.
                      description: Mounts scratch space that is removed with the pod.
                  required:
                  - mountPath
                  x-kubernetes-validations:
                  - rule: '[has(self.persistentVolumeClaim), has(self.configMap), has(self.secret), has(self.emptyDir)].exists_one(given,
                      given)'
                    message: give exactly one of persistentVolumeClaim, configMap, secret, emptyDir
                  - rule: '!self.mountPath.matches(''^(/workspace/*|(/nrl|/tmp/ray)(/.*)?)$'')'
                    message: the operator mounts this path
                    fieldPath: .mountPath
                maxItems: 16
                description: Additional volumes to mount in every pod.
              fsGroup:
                type: integer
                maximum: 2147483647
                minimum: 1
                description: Kubernetes gives every file of the pods' writable claims to this group, and lets it write. It
                  is for a new volume that root owns, and not for a share that others use. Defaults to the profile's, or to
                  none.
              image:
                type: string
                maxLength: 512
                pattern: ^\S+$
                description: The trainer's image. Defaults to the chart's, for CUDA or CPUs as the run needs.
              profile:
                type: string
                maxLength: 53
                pattern: ^[a-z]([-a-z0-9]*[a-z0-9])?$
                description: The site's RLProfile. Defaults to the one named `default`, if it exists.
              queue:
                type: string
                minLength: 1
                maxLength: 63
                pattern: ^([A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?)?$
                description: Kueue's LocalQueue, or a queue of Volcano, KAI or YuniKorn. Defaults to the profile's.
              priority:
                type: string
                minLength: 1
                maxLength: 63
                pattern: ^([A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?)?$
                description: A WorkloadPriorityClass in a queue of Kueue, and otherwise a PriorityClass. Defaults to the profile's.
              services:
                type: array
                items:
                  type: object
                  properties:
                    nodeSelector:
                      type: object
                      maxLength: 32
                      description: The labels that the node must have.
                      additionalProperties:
                        type: string
                        maxLength: 63
                        pattern: ^([A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?)?$
                    tolerations:
                      type: array
                      items:
                        type: object
                        properties:
                          key:
                            type: string
                            minLength: 1
                            maxLength: 1024
                            description: The taint's key. Without one, `Exists` matches all taints.
                          operator:
                            enum:
                            - Equal
                            - Exists
                            type: string
                            description: Says how the taint is matched. Defaults to `Equal`.
                          value:
                            type: string
                            maxLength: 63
                            pattern: ^([A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?)?$
                            description: The taint's value, for `Equal`.
                          effect:
                            enum:
                            - NoSchedule
                            - PreferNoSchedule
                            - NoExecute
                            type: string
                            description: The effect to tolerate. Defaults to all.
                          tolerationSeconds:
                            type: integer
                            description: The pod stays this long under a `NoExecute` taint.
                        x-kubernetes-validations:
                        - rule: 'has(self.operator) && self.operator == ''Exists'' ? !has(self.value) || self.value == ''''
                            : has(self.key)'
                          message: 'give a key, or operator: Exists; and with Exists, give no value'
                      maxItems: 32
                      description: The taints that the pods tolerate.
                    podTemplate:
                      type: object
                      properties:
                        metadata:
                          type: object
                          description: Labels and annotations for the pods.
                          x-kubernetes-preserve-unknown-fields: true
                        spec:
                          type: object
                          description: Any fields of a pod's spec.
                          x-kubernetes-preserve-unknown-fields: true
                      description: A pod template, merged last, as `kubectl patch` would. The Ray container is named `ray`.
                    name:
                      type: string
                      maxLength: 20
                      pattern: ^[a-z]([-a-z0-9]*[a-z0-9])?$
                      description: The service's name. The run finds one named `sandbox` at the address in `NRL_SANDBOX_URL`.
                    image:
                      type: string
                      maxLength: 512
                      pattern: ^\S+$
                      description: The service's image, which must run as a user other than root.
                    command:
                      type: array
                      items:
                        type: string
                        maxLength: 32768
                        pattern: ^[^\x00]*$
                      minItems: 1
                      maxItems: 64
                      description: The command and its arguments, which no shell reads. Defaults to the image's.
                    port:
                      type: integer
                      maximum: 65535
                      minimum: 1
                      description: The port that the service listens on.
                    readyPath:
                      type: string
                      maxLength: 1024
                      pattern: ^/[^:]+$
                      description: The service is ready once this path responds over HTTP. By default it is ready once the
                        port is open.
                    replicas:
                      type: integer
                      maximum: 64
                      minimum: 1
                      default: 1
                      description: The number of pods behind the service's address.
                    cpu:
                      x-kubernetes-int-or-string: true
                      pattern: ^([0-9]*[1-9][0-9]*(\.[0-9]+)?|0?\.[0-9]*[1-9][0-9]*)m?$
                      maxLength: 32
                      minimum: 1
                      description: The cores that each pod requests. Defaults to 250m.
                    memory:
                      type: string
                      pattern: ^([0-9]*[1-9][0-9]*(\.[0-9]+)?|0?\.[0-9]*[1-9][0-9]*)([MGT]i?)$
                      maxLength: 32
                      default: 1Gi
                      description: The memory that each pod requests, and its limit.
                    env:
                      type: array
                      items:
                        type: object
                        properties:
                          name:
                            type: string
                            maxLength: 253
                            pattern: ^[-._a-zA-Z][-._a-zA-Z0-9]*$
                            description: The variable's name.
                          value:
                            type: string
                            maxLength: 32768
                            description: 'The variable''s value, as written: `$(NAME)` is not expanded.'
                          valueFrom:
                            type: object
                            properties:
                              secretKeyRef:
                                type: object
                                properties:
                                  name:
                                    type: string
                                    maxLength: 253
                                    pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                                    description: The object's name, in the run's namespace.
                                  optional:
                                    type: boolean
                                    description: If true, the pod starts even if the object is missing.
                                  key:
                                    type: string
                                    minLength: 1
                                    maxLength: 1024
                                    description: The key to read.
                                required:
                                - name
                                - key
                                description: Reads a key of a Secret.
                              configMapKeyRef:
                                type: object
                                properties:
                                  name:
                                    type: string
                                    maxLength: 253
                                    pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                                    description: The object's name, in the run's namespace.
                                  optional:
                                    type: boolean
                                    description: If true, the pod starts even if the object is missing.
                                  key:
                                    type: string
                                    minLength: 1
                                    maxLength: 1024
                                    description: The key to read.
                                required:
                                - name
                                - key
                                description: Reads a key of a ConfigMap.
                              fieldRef:
                                type: object
                                properties:
                                  fieldPath:
                                    type: string
                                    minLength: 1
                                    maxLength: 1024
                                    description: A field of the pod, such as `spec.nodeName`.
                                required:
                                - fieldPath
                                description: Reads a field of the pod.
                            x-kubernetes-validations:
                            - rule: '[has(self.secretKeyRef), has(self.configMapKeyRef), has(self.fieldRef)].exists_one(given,
                                given)'
                              message: give exactly one of secretKeyRef, configMapKeyRef, fieldRef
                            description: Reads the value from elsewhere, in place of `value`.
                        required:
                        - name
                        x-kubernetes-validations:
                        - rule: '!(has(self.value) && has(self.valueFrom))'
                          message: give value or valueFrom, not both
                        - rule: '!(self.name in [''RAY_AUTH_MODE'', ''RAY_AUTH_TOKEN''])'
                          message: the operator sets this variable
                          fieldPath: .name
                      maxItems: 32
                      description: The service's environment variables. It gets none of the run's.
                    allowEgress:
                      type: boolean
                      default: false
                      description: Lets the service open connections, also to DNS. Otherwise it can only respond to the run.
                  required:
                  - name
                  - image
                  - port
                minItems: 1
                maxItems: 8
                description: Servers, such as a sandbox, that are ready before the job starts and are removed with it.
              sweep:
                type: object
                properties:
                  maxRunning:
                    type: integer
                    maximum: 10000
                    minimum: 1
                    description: The run waits, with no pods, while this many runs with its label `nrl.dev/sweep` are active.
                  stopLosers:
                    type: object
                    properties:
                      atSteps:
                        type: array
                        items:
                          type: integer
                          maximum: 1000000000
                          minimum: 1
                        minItems: 1
                        maxItems: 8
                        description: The runs are compared by their first evaluation from each of these steps on. The metric
                          is `checkpoints.best` if that is an evaluation's, and otherwise the first set's reward, loss or
                          accuracy.
                      keepShare:
                        type: number
                        maximum: 1
                        exclusiveMinimum: true
                        default: 0.5
                        description: A run goes on while it is in this best share of the runs that have reached the step,
                          rounded up.
                        minimum: 0
                    required:
                    - atSteps
                    description: Stops the run, with a checkpoint, once others of its sweep have done better.
                description: Limits how many runs of a sweep are active at once, and stops those that lose.
              resume:
                type: object
                properties:
                  count:
                    type: integer
                    maximum: 1000000000
                    minimum: 1
                    description: Raise it to resume, with no other change, a run that has ended or that its sweep has stopped.
                  rewind:
                    type: object
                    properties:
                      step:
                        type: integer
                        maximum: 1000000000
                        minimum: 0
                        description: The run goes on from the checkpoint of this step. Once that has loaded, it deletes the
                          checkpoints, metrics and samples of all later steps.
                      count:
                        type: integer
                        maximum: 1000000000
                        minimum: 1
                        default: 1
                        description: Raise it to go back to the same step once more.
                    required:
                    - step
                    description: Takes the run back to an earlier step. Each new value is carried out once.
                description: Resumes a run that has ended, or takes it back. `kubectl nrl resume` sets it.
              suspend:
                type: boolean
                default: false
                description: True saves a checkpoint and frees the pods; false resumes.
            x-kubernetes-validations:
            - rule: '(has(self.cluster.rollout) ? self.cluster.rollout.gpus : self.cluster.trainer.gpus) % self.rollout.tensorParallel
                == 0'
              message: must divide the GPUs of a pod
              fieldPath: .rollout.tensorParallel
            - rule: self.rollout.maxStaleness == 0 || has(self.cluster.rollout) || self.cluster.trainer.gpus == 0
              message: needs cluster.rollout, since engines that share GPUs sleep while the trainer learns
              fieldPath: .rollout.maxStaleness
            - rule: self.rollout.weightSync.method != 'ipc' || !has(self.cluster.rollout)
              message: ipc cannot reach the pods of cluster.rollout
              fieldPath: .rollout.weightSync.method
            - rule: self.rollout.weightSync.method != 'broadcast' || (self.cluster.trainer.gpus > 0) == (has(self.cluster.rollout)
                && self.cluster.rollout.gpus > 0)
              message: broadcast needs GPUs of their own on both sides, or none at all
              fieldPath: .rollout.weightSync.method
            - rule: '!((self.?cluster.?rollout.?maxReplicas.hasValue()) && (self.?entrypoint.hasValue()))'
              message: only our trainer reads this, and entrypoint takes its place; remove it
              fieldPath: .cluster.rollout.maxReplicas
            - rule: '!((self.?cluster.?rollout.hasValue()) && (self.?framework.hasValue()))'
              message: nemo-rl shares out its nodes by itself; count them all in cluster.trainer
              fieldPath: .cluster.rollout
            - rule: '!((self.?cluster.?rollout.hasValue()) && (self.?algorithm.?name.orValue("") in ["sft", "dpo", "reward-model"]))'
              message: sft, dpo and reward-model sample no completions; remove it
              fieldPath: .cluster.rollout
            - rule: '!((self.?cluster.?rollout.hasValue()) && ((self.?algorithm.?name.orValue("") in ["sft", "dpo", "reward-model"])
                || ((self.?mode.orValue("") in ["learn"]) && !(self.?data.?eval.hasValue()))))'
              message: the mode learn samples only for data.eval; remove it
              fieldPath: .cluster.rollout
            - rule: '!((self.?cluster.?rollout.?maxReplicas.hasValue()) && (self.?mode.orValue("train") != "train"))'
              message: needs the mode train
              fieldPath: .cluster.rollout.maxReplicas
            - rule: '!((self.?cluster.?rollout.hasValue()) && (!(self.?mode.orValue("") in ["train", "learn"]) && !(((self.?resumeFrom.hasValue())
                || (self.?evaluation.?run.hasValue())) || (self.?model.?fromRun.hasValue()))))'
              message: without a trainer to run, the engines take the pods of cluster.trainer; remove it
              fieldPath: .cluster.rollout
            - rule: '!((self.?rollout.?quantization.hasValue()) && !((self.?cluster.?rollout.?gpus.orValue(0) > 0) || (!(self.?cluster.?rollout.hasValue())
                && (self.?cluster.?trainer.?gpus.orValue(0) > 0))))'
              message: needs engines with GPUs
              fieldPath: .rollout.quantization
            - rule: '!((self.?rollout.?weightSync.?delta.orValue(false) in [true]) && ((!(self.?cluster.?rollout.hasValue())
                || ((self.?model.?lora.hasValue()) || (self.?rollout.?quantization.hasValue()))) || (self.?model.?dtype.orValue("")
                in ["float32"])))'
              message: needs cluster.rollout and bfloat16, without LoRA or quantization
              fieldPath: .rollout.weightSync.delta
            - rule: '!(((self.?auxiliaryModels.hasValue()) && !(self.?cluster.?auxiliary.hasValue())) && ((self.?cluster.?trainer.?gpus.orValue(0)
                > 0) || (self.?cluster.?rollout.?gpus.orValue(0) > 0)))'
              message: required for auxiliaryModels in a run with GPUs, which the policy fills
              fieldPath: .cluster.auxiliary
            description: The experiment and the hardware.
          status:
            type: object
            properties:
              phase:
                description: Says where the run is in its life.
                enum:
                - Pending
                - Queued
                - Starting
                - Running
                - Recovering
                - Suspending
                - Suspended
                - Succeeded
                - Failed
                type: string
              message:
                type: string
                description: Says in one line what the run is doing or waiting for.
              problems:
                type: array
                items:
                  type: string
                maxItems: 16
                description: All problems that the last attempt's checks found.
              diagnosis:
                type: object
                properties:
                  signature:
                    type: string
                    description: The fault's heading on the troubleshooting page.
                  cause:
                    type: string
                    description: Says what is wrong.
                  remedy:
                    type: string
                    description: Says what to do about it.
                required:
                - signature
                - cause
                - remedy
                description: The cause and the remedy of a known fault, until the run trains again.
              paused:
                type: array
                items:
                  type: object
                  properties:
                    who:
                      type: string
                      description: The process, such as `Rank 1`.
                    where:
                      type: string
                      description: The file, the line and the function in which the process is paused.
                    exception:
                      type: string
                      description: The exception that was raised, unless the process is at a breakpoint.
                    attached:
                      type: boolean
                      default: false
                      description: It is true while a debugger is attached.
                    address:
                      type: string
                      description: The IP address of the process's pod. It is unset for the head.
                    pid:
                      type: integer
                      description: The process's id in its pod.
                  required:
                  - who
                  - where
                  - pid
                maxItems: 16
                description: The processes that wait for `kubectl nrl debug`.
              observedGeneration:
                type: integer
                description: The generation of the spec that this status reflects.
              conditions:
                type: array
                items:
                  type: object
                  properties:
                    type:
                      type: string
                      description: 'The type is `Complete`, `Failed` or `Suspended`; kstatus''s `Ready`, `Reconciling` or
                        `Stalled`; or a warning: `LogprobGapHigh` (that metric is over 0.2), `SaveFailed` (the last save failed),
                        `CheckpointDamaged` (a checkpoint was skipped), `GracePeriodShort` (a micro-batch and a save take
                        over half of the grace period), `ProgressUnreadable` (an entrypoint reported a line that makes no
                        sense), `MonitorDown` (one of `spec.monitors` gets no metrics), `RewardErrorsHigh` (over 10% of the
                        last step or evaluation could not be scored), `LearningSignalMissing` (the last 5 steps had none),
                        `Collapsed` (the reward or the loss is far worse than it was), or `IsolationUnenforced` (a sandbox
                        could open a connection that its NetworkPolicies forbid).'
                    status:
                      enum:
                      - 'True'
                      - 'False'
                      type: string
                      description: Says whether the condition holds.
                    reason:
                      type: string
                      description: The reason, in one word.
                    message:
                      type: string
                      description: The details, while the condition holds.
                    lastTransitionTime:
                      type: string
                      format: date-time
                      description: The time at which the condition last changed.
                  required:
                  - type
                  - status
                  - reason
                  - message
                  - lastTransitionTime
                maxItems: 24
                description: The run's conditions, which `kubectl wait` can wait for.
              progress:
                type: object
                properties:
                  step:
                    type: integer
                    description: The last finished step.
                  totalSteps:
                    type: integer
                    description: The step at which the run ends, if that is known.
                  metrics:
                    type: object
                    description: Up to 100 metrics from that step's line of `metrics.jsonl`, rounded.
                    additionalProperties:
                      type: number
                  curve:
                    type: array
                    items:
                      type: number
                    maxItems: 60
                    description: The reward or the loss so far, as the means of equal ranges of steps.
                  curveOf:
                    type: string
                    description: It is `loss` if the curve shows the loss, as for SFT, DPO and a warm-up.
                  secondsLeft:
                    type: integer
                    description: The time until the run ends, estimated from the last ten steps.
                  trainedSeconds:
                    type: integer
                    default: 0
                    description: The time that this run put into these steps.
                  idle:
                    type: object
                    properties:
                      trainer:
                        type: number
                        description: The share in which the trainer's devices neither learned nor generated.
                      rollout:
                        type: number
                        description: The share in which an engine on the rollout pods had no request, on average.
                      waitingForRollouts:
                        type: number
                        description: The share in which the trainer waited for completions.
                      advice:
                        type: string
                        description: Names the one setting that would cut the idle time most.
                      engines:
                        type: integer
                        description: The number of engines in those steps.
                      steps:
                        type: integer
                        description: The number of those steps.
                      seconds:
                        type: number
                        description: The time that they took.
                    required:
                    - trainer
                    - waitingForRollouts
                    - engines
                    - steps
                    - seconds
                    description: Says how much of the latest steps' time was idle.
                required:
                - step
                description: Says how far training has come.
              evaluations:
                type: array
                items:
                  type: object
                  properties:
                    step:
                      type: integer
                      description: The step whose weights were evaluated.
                    metrics:
                      type: object
                      description: Up to 100 metrics from that step's line of `evaluations.jsonl`, rounded.
                      additionalProperties:
                        type: number
                  required:
                  - step
                  - metrics
                maxItems: 10
                description: The first evaluation and the latest ones, oldest first.
              bestEvaluation:
                type: object
                properties:
                  step:
                    type: integer
                    description: The step whose weights did best.
                  metric:
                    type: string
                    description: '`spec.checkpoints.best` if that is an evaluation''s metric, and otherwise the first set''s
                      main one.'
                  value:
                    type: number
                    description: The metric's value at that step.
                required:
                - step
                - metric
                - value
                description: The best of all evaluations so far.
              runDirectory:
                type: string
                description: The run directory, as the run's pods see it.
              checkpoints:
                type: array
                items:
                  type: object
                  properties:
                    step:
                      type: integer
                      description: The step that the checkpoint holds.
                    path:
                      type: string
                      description: The checkpoint's folder, as the run's pods see it.
                    best:
                      type: boolean
                      description: It is true for the best checkpoint by `spec.checkpoints.best`.
                    trainedSeconds:
                      type: integer
                      default: 0
                      description: The time that this run put into its steps.
                  required:
                  - step
                  - path
                maxItems: 20
                description: The complete checkpoints, newest first.
              saveAnswer:
                type: object
                properties:
                  request:
                    type: string
                    description: The value of the annotation `nrl.dev/checkpoint-request` that this responds to.
                  step:
                    type: integer
                    description: The step that was to be saved.
                  error:
                    type: string
                    description: The reason why the step was not saved.
                required:
                - request
                - step
                description: The response to the last `kubectl nrl checkpoint`.
              logs:
                type: object
                properties:
                  path:
                    type: string
                    description: The newest attempt's log file, as the run's pods see it.
                  tail:
                    type: array
                    items:
                      type: string
                    maxItems: 20
                    description: The log's last lines.
                required:
                - path
                description: The newest attempt's log.
              profile:
                type: object
                properties:
                  name:
                    type: string
                    description: The name of the RLProfile.
                  spec:
                    type: object
                    description: The profile's spec when the run was last launched or resumed.
                    x-kubernetes-preserve-unknown-fields: true
                required:
                - name
                - spec
                description: The copy of the profile that the run uses.
              memoryEstimate:
                type: object
                properties:
                  head:
                    type: string
                    pattern: ^([0-9]*[1-9][0-9]*(\.[0-9]+)?|0?\.[0-9]*[1-9][0-9]*)([MGT]i?)$
                    maxLength: 32
                    description: The estimate for the head pod.
                  trainer:
                    type: string
                    pattern: ^([0-9]*[1-9][0-9]*(\.[0-9]+)?|0?\.[0-9]*[1-9][0-9]*)([MGT]i?)$
                    maxLength: 32
                    description: The estimate for each trainer pod.
                  rollout:
                    type: string
                    pattern: ^([0-9]*[1-9][0-9]*(\.[0-9]+)?|0?\.[0-9]*[1-9][0-9]*)([MGT]i?)$
                    maxLength: 32
                    description: The estimate for each rollout pod.
                  episodes:
                    type: string
                    pattern: ^([0-9]*[1-9][0-9]*(\.[0-9]+)?|0?\.[0-9]*[1-9][0-9]*)([MGT]i?)$
                    maxLength: 32
                    description: The estimate for each episodes pod.
                  auxiliary:
                    type: string
                    pattern: ^([0-9]*[1-9][0-9]*(\.[0-9]+)?|0?\.[0-9]*[1-9][0-9]*)([MGT]i?)$
                    maxLength: 32
                    description: The estimate for each auxiliary pod.
                description: The host memory that the preflight advises. Pods without `memory` request it.
              diskEstimate:
                type: object
                properties:
                  head:
                    type: string
                    pattern: ^([0-9]*[1-9][0-9]*(\.[0-9]+)?|0?\.[0-9]*[1-9][0-9]*)([MGT]i?)$
                    maxLength: 32
                    description: The estimate for the head pod.
                  trainer:
                    type: string
                    pattern: ^([0-9]*[1-9][0-9]*(\.[0-9]+)?|0?\.[0-9]*[1-9][0-9]*)([MGT]i?)$
                    maxLength: 32
                    description: The estimate for each trainer pod.
                  rollout:
                    type: string
                    pattern: ^([0-9]*[1-9][0-9]*(\.[0-9]+)?|0?\.[0-9]*[1-9][0-9]*)([MGT]i?)$
                    maxLength: 32
                    description: The estimate for each rollout pod.
                  episodes:
                    type: string
                    pattern: ^([0-9]*[1-9][0-9]*(\.[0-9]+)?|0?\.[0-9]*[1-9][0-9]*)([MGT]i?)$
                    maxLength: 32
                    description: The estimate for each episodes pod.
                  auxiliary:
                    type: string
                    pattern: ^([0-9]*[1-9][0-9]*(\.[0-9]+)?|0?\.[0-9]*[1-9][0-9]*)([MGT]i?)$
                    maxLength: 32
                    description: The estimate for each auxiliary pod.
                description: With `storage.uri`, the disk that each pod needs for its downloads, and requests.
              memoryAdjustments:
                type: array
                items:
                  type: object
                  properties:
                    field:
                      type: string
                      description: The field under `spec`, such as `training.maxTokensPerDevice`.
                    value:
                      type: string
                      description: The value that the run uses in its place, as JSON text.
                    attempt:
                      type: integer
                      description: The attempt that ran out of memory.
                  required:
                  - field
                  - value
                  - attempt
                maxItems: 16
                description: The settings that the run has changed after running out of GPU memory, oldest first.
              clusterId:
                type: string
                description: The UID of the namespace kube-system, by which `prune` knows this cluster's run directories.
              queue:
                type: string
                description: The run's own queue, or its profile's.
              reader:
                type: object
                properties:
                  image:
                    type: string
                    description: The operator's image.
                  imagePullSecrets:
                    type: array
                    items:
                      type: string
                    maxItems: 64
                    description: The Secrets that are needed to pull the image.
                  serviceAccountName:
                    type: string
                    description: The ServiceAccount that the chart gives to runs.
                  pod:
                    type: object
                    description: The fields that the chart and the profile add to the reader pod's spec.
                    x-kubernetes-preserve-unknown-fields: true
                  metadata:
                    type: object
                    description: The labels and annotations that the chart and the profile add to the reader pod.
                    x-kubernetes-preserve-unknown-fields: true
                required:
                - image
                description: Describes the pod that the plugin starts to read the storage.
              attempts:
                type: array
                items:
                  type: object
                  properties:
                    number:
                      type: integer
                      description: The attempt's number, from 1. Each resume and each restart is a new attempt.
                    specHash:
                      type: string
                      description: Identifies the spec that the attempt runs.
                    startedAt:
                      type: string
                      format: date-time
                      description: The time at which the attempt began to wait for its pods.
                    restart:
                      type: boolean
                      default: false
                      description: It is true if the attempt follows a failure or a preemption.
                    cluster:
                      type: integer
                      description: The number of the attempt that this one's RayCluster was made for.
                    alternative:
                      type: integer
                      description: The index in `spec.cluster.trainer.alternatives` of its hardware, if it is there.
                    unplacedAt:
                      type: string
                      format: date-time
                      description: In a run with alternatives, the time since which its trainer pods lack nodes.
                    resumedFrom:
                      type: integer
                      description: The step of the newest checkpoint at the attempt's start.
                    checked:
                      type: boolean
                      default: false
                      description: It is true once the preflight pod has passed, or if none is needed.
                    queuedAt:
                      type: string
                      format: date-time
                      description: The time since which the attempt waits in a queue, if it does.
                    queuedSeconds:
                      type: integer
                      description: The length of its earlier waits in a queue.
                    waitingAt:
                      type: string
                      format: date-time
                      description: The time since which the attempt waits for a quota, nodes, an image or its preflight, if
                        it does.
                    waitingSeconds:
                      type: integer
                      description: The length of its earlier waits of that kind.
                    downloadedAt:
                      type: string
                      format: date-time
                      description: The time at which a download last made progress.
                    partialSince:
                      type: string
                      format: date-time
                      description: The time since which only some of the attempt's pods are on nodes.
                    giveBacks:
                      type: integer
                      description: The number of times that the attempt has released such a partial set of pods.
                    restsUntil:
                      type: string
                      format: date-time
                      description: The time at which the attempt asks again for the pods that it released.
                    head:
                      type: object
                      properties:
                        uid:
                          type: string
                          description: The pod's UID.
                        restarts:
                          type: integer
                          description: The number of restarts of the pod's Ray container.
                      required:
                      - uid
                      - restarts
                      description: The head that the job was submitted to. Any other head has lost the job.
                    trainers:
                      type: string
                      description: Identifies the trainer pods at the time of submission.
                    spotNodes:
                      type: array
                      items:
                        type: string
                      maxItems: 256
                      description: Up to 256 spot nodes that the job cannot do without, while the attempt is open.
                    submitted:
                      type: boolean
                      default: false
                      description: It is true once Ray has confirmed the job.
                    trainingAt:
                      type: string
                      format: date-time
                      description: The time at which the attempt had loaded everything.
                    step:
                      type: integer
                      description: The attempt's last finished step, once it trains.
                    stopRequestedAt:
                      type: string
                      format: date-time
                      description: The time at which the attempt was asked to stop.
                    endedAt:
                      type: string
                      format: date-time
                      description: The time at which the attempt ended.
                    endedGeneration:
                      type: integer
                      description: The run's generation when the attempt ended.
                    outcome:
                      enum:
                      - Succeeded
                      - Failed
                      - Stopped
                      type: string
                      description: Says how the attempt ended.
                    cause:
                      description: The cause of the attempt's end, unless it succeeded or a user stopped it.
                      enum:
                      - Preempted
                      - Yielded
                      - KeyReplaced
                      - HardwareUnavailable
                      - NodeLost
                      - PodLost
                      - Crashed
                      - GpuFault
                      - Stalled
                      - Storage
                      - CannotSave
                      - StartTimeout
                      - OutOfHostMemory
                      - OutOfGpuMemory
                      - NonFiniteLoss
                      - Exception
                      - BadInput
                      - BadSetup
                      - DeadlineExceeded
                      type: string
                    message:
                      type: string
                      description: Says why the attempt ended.
                    node:
                      type: string
                      description: The node on which the failure happened.
                    lastLines:
                      type: array
                      items:
                        type: string
                      maxItems: 8
                      description: The end of the exception's traceback.
                    signature:
                      type: string
                      description: The name of the known fault that ended the attempt.
                    retryAt:
                      type: string
                      format: date-time
                      description: The time at which the next attempt may begin, if there is to be one.
                  required:
                  - number
                  - specHash
                  - startedAt
                  - cluster
                maxItems: 20
                description: The latest attempts, oldest first.
              retries:
                type: object
                properties:
                  infrastructure:
                    type: integer
                    default: 0
                    description: The retries used of `spec.retries.infrastructure`.
                  application:
                    type: integer
                    default: 0
                    description: The retries used of `spec.retries.application`.
                description: The retries that the run has used.
              avoidedNodes:
                type: array
                items:
                  type: string
                maxItems: 32
                description: The nodes on which a GPU failed. The run avoids them until it is stopped.
              rolloutPods:
                type: integer
                description: The number of rollout pods that are ready.
              rolloutScaling:
                type: object
                properties:
                  extraPods:
                    type: integer
                    description: The number of pods that the run asks for beyond `cluster.rollout.replicas`.
                  reason:
                    type: string
                    description: Says why the number changed.
                  changedAt:
                    type: string
                    format: date-time
                    description: The time at which it changed.
                  stepSeconds:
                    type: number
                    description: The time of a step before pods were added.
                required:
                - extraPods
                - reason
                - changedAt
                description: With `spec.cluster.rollout.maxReplicas`, the last change of size and its reason.
              commit:
                type: string
                description: The commit of `spec.code.git` that the run is pinned to.
              keptCluster:
                type: object
                properties:
                  until:
                    type: string
                    format: date-time
                    description: The time at which the pods are deleted.
                  released:
                    type: boolean
                    default: false
                    description: It is true once the cluster waits for the next run of this name.
                required:
                - until
                description: Describes the pods that stay although the run has stopped or ended.
              podUid:
                type: string
                description: The label `nrl.dev/uid` of its pods, if it took them over from an earlier run.
              sourceDirectory:
                type: string
                description: The directory of the run that `spec.model.fromRun` names, once the wait is over.
              sweep:
                type: object
                properties:
                  scores:
                    type: array
                    items:
                      type: object
                      properties:
                        step:
                          type: integer
                          description: That step.
                        value:
                          type: number
                          description: The metric's value in the first evaluation from that step on.
                      required:
                      - step
                      - value
                    maxItems: 16
                    description: The run's results so far, the earliest first.
                  stopped:
                    type: string
                    description: Says why the sweep has stopped the run, while it is so.
                  stoppedAtCount:
                    type: integer
                    description: '`spec.resume.count` when the sweep stopped the run, which it does only once.'
                description: Says how the run compares within its sweep.
              endedSpec:
                type: object
                properties:
                  hash:
                    type: string
                    description: Identifies the fields of which a change would resume the run.
                  steps:
                    type: integer
                    description: The most `spec.training.steps` that the run has finished.
                  epochs:
                    type: number
                    description: The most `spec.training.epochs` that it has finished.
                  resumeCount:
                    type: integer
                    default: 0
                    description: The value of `spec.resume.count`.
                  rewind:
                    type: string
                    description: The step and the count of `spec.resume.rewind`.
                required:
                - hash
                description: Describes the spec of a run that has ended.
              usage:
                type: object
                properties:
                  gpuHours:
                    type: number
                    default: 0
                    description: The GPU hours of all pods, for as long as they were on nodes.
                  heldSeconds:
                    type: integer
                    default: 0
                    description: The time in which a trainer or a rollout pod was on a node.
                  goodput:
                    type: number
                    description: The share of that time that went into steps which were not lost.
                  activeSeconds:
                    type: integer
                    default: 0
                    description: The time that counts towards `spec.deadlines.runSeconds`.
                  gpus:
                    type: integer
                    description: The number of GPUs held now. It is unset while no worker pod is on a node.
                  countedAt:
                    type: string
                    format: date-time
                    description: The time up to which the usage is counted.
                required:
                - countedAt
                description: Says what the run has cost, over all attempts.
            description: What the run is doing, and what it has made.
            default:
              observedGeneration: -1
        x-kubernetes-validations:
        - rule: has(self.spec.cluster.rollout) == has(oldSelf.spec.cluster.rollout) || (oldSelf.spec.suspend || oldSelf.?status.?phase.orValue('')
            in ['Succeeded', 'Failed', 'Suspended'])
          message: can be added or removed only while the run is stopped or has ended; see kubectl nrl resume --help
          fieldPath: .spec.cluster.rollout
        - rule: '!(has(self.spec.cluster.rollout) && has(oldSelf.spec.cluster.rollout)) || ((has(self.spec.cluster.rollout.nodeSelector)
            ? has(oldSelf.spec.cluster.rollout.nodeSelector) && self.spec.cluster.rollout.nodeSelector == oldSelf.spec.cluster.rollout.nodeSelector
            : !has(oldSelf.spec.cluster.rollout.nodeSelector)) && (has(self.spec.cluster.rollout.tolerations) ? has(oldSelf.spec.cluster.rollout.tolerations)
            && self.spec.cluster.rollout.tolerations == oldSelf.spec.cluster.rollout.tolerations : !has(oldSelf.spec.cluster.rollout.tolerations))
            && (has(self.spec.cluster.rollout.podTemplate) ? has(oldSelf.spec.cluster.rollout.podTemplate) && self.spec.cluster.rollout.podTemplate
            == oldSelf.spec.cluster.rollout.podTemplate : !has(oldSelf.spec.cluster.rollout.podTemplate)) && (has(self.spec.cluster.rollout.cpu)
            ? has(oldSelf.spec.cluster.rollout.cpu) && self.spec.cluster.rollout.cpu == oldSelf.spec.cluster.rollout.cpu :
            !has(oldSelf.spec.cluster.rollout.cpu)) && (has(self.spec.cluster.rollout.memory) ? has(oldSelf.spec.cluster.rollout.memory)
            && self.spec.cluster.rollout.memory == oldSelf.spec.cluster.rollout.memory : !has(oldSelf.spec.cluster.rollout.memory))
            && (has(self.spec.cluster.rollout.gpus) ? has(oldSelf.spec.cluster.rollout.gpus) && self.spec.cluster.rollout.gpus
            == oldSelf.spec.cluster.rollout.gpus : !has(oldSelf.spec.cluster.rollout.gpus)) && (has(self.spec.cluster.rollout.gpuType)
            ? has(oldSelf.spec.cluster.rollout.gpuType) && self.spec.cluster.rollout.gpuType == oldSelf.spec.cluster.rollout.gpuType
            : !has(oldSelf.spec.cluster.rollout.gpuType)) && (has(self.spec.cluster.rollout.resourceClaims) ? has(oldSelf.spec.cluster.rollout.resourceClaims)
            && self.spec.cluster.rollout.resourceClaims == oldSelf.spec.cluster.rollout.resourceClaims : !has(oldSelf.spec.cluster.rollout.resourceClaims))
            && (has(self.spec.cluster.rollout.maxReplicas) ? has(oldSelf.spec.cluster.rollout.maxReplicas) && self.spec.cluster.rollout.maxReplicas
            == oldSelf.spec.cluster.rollout.maxReplicas : !has(oldSelf.spec.cluster.rollout.maxReplicas)) && (has(self.spec.cluster.rollout.extraPods)
            ? has(oldSelf.spec.cluster.rollout.extraPods) && self.spec.cluster.rollout.extraPods == oldSelf.spec.cluster.rollout.extraPods
            : !has(oldSelf.spec.cluster.rollout.extraPods))) || (oldSelf.spec.suspend || oldSelf.?status.?phase.orValue('''')
            in [''Succeeded'', ''Failed'', ''Suspended''])'
          message: all but replicas can change only while the run is stopped or has ended; see kubectl nrl resume --help
          fieldPath: .spec.cluster.rollout
        - rule: '!(has(self.spec.cluster.rollout) && has(oldSelf.spec.cluster.rollout)) || !(has(oldSelf.spec.queue) || oldSelf.?status.?queue.hasValue())
            || self.spec.cluster.rollout.replicas == oldSelf.spec.cluster.rollout.replicas || (oldSelf.spec.suspend || oldSelf.?status.?phase.orValue('''')
            in [''Succeeded'', ''Failed'', ''Suspended''])'
          message: a run with a queue was admitted at its size; stop it, scale it, and resume it
          fieldPath: .spec.cluster.rollout.replicas
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: rlruns.nrl.dev
  annotations:
    helm.sh/resource-policy: keep
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
    - apiGroups:
      - nrl.dev
      apiVersions:
      - v1alpha1
      resources:
      - rlruns
      operations:
      - CREATE
      - UPDATE
  matchConditions:
  - name: spec-is-new
    expression: oldObject == null || object.spec != oldObject.spec
  variables:
  - name: faultsFrom0
    expression: |-
      [
      (object.spec.training.backend != 'megatron' || object.spec.training.parallelism.context == 1 || (object.spec.cluster.trainer.gpus > 0 && object.spec.model.dtype != 'float32')) ? '' : "spec.training.parallelism.context: with megatron it needs Transformer Engine, and so GPUs and bfloat16; use 1, or fsdp",
      (object.spec.cluster.trainer.replicas * (object.spec.cluster.trainer.gpus > 0 ? object.spec.cluster.trainer.gpus : 1) % (object.spec.training.parallelism.tensor * object.spec.training.parallelism.pipeline * object.spec.training.parallelism.context) == 0) ? '' : "spec.training.parallelism: tensor \u00d7 pipeline \u00d7 context must divide the trainer's GPUs",
      (object.spec.cluster.trainer.gpus % (object.spec.training.parallelism.tensor) == 0) ? '' : "spec.training.parallelism: tensor must divide the GPUs of a trainer pod",
      (object.spec.cluster.trainer.replicas * (object.spec.cluster.trainer.gpus > 0 ? object.spec.cluster.trainer.gpus : 1) % (object.spec.training.parallelism.expert * object.spec.training.parallelism.pipeline) == 0) ? '' : "spec.training.parallelism: expert \u00d7 pipeline must divide the trainer's GPUs",
      (has(object.spec.entrypoint) || !has(object.spec.algorithm.groupSize) || object.spec.training.batchSize * object.spec.algorithm.groupSize * (object.spec.training.parallelism.tensor * object.spec.training.parallelism.pipeline * object.spec.training.parallelism.context) >= object.spec.cluster.trainer.replicas * (object.spec.cluster.trainer.gpus > 0 ? object.spec.cluster.trainer.gpus : 1)) ? '' : "spec.training.batchSize: batchSize \u00d7 groupSize must be at least the number of data-parallel ranks",
      (!has(object.spec.entrypoint) || object.spec.entrypoint[0] != '') ? '' : "spec.entrypoint: must begin with a command",
      (!(!(object.spec.?entrypoint.hasValue()) && !(object.spec.?model.hasValue()))) ? '' : "spec.model: required without entrypoint",
      (!((object.spec.?model.hasValue()) && (object.spec.?entrypoint.hasValue()))) ? '' : "spec.model: only our trainer reads this, and entrypoint takes its place; remove it",
      (!((object.spec.?algorithm.?clip.?dual.hasValue()) && (object.spec.?entrypoint.hasValue()))) ? '' : "spec.algorithm.clip.dual: only our trainer reads this, and entrypoint takes its place; remove it",
      (!((object.spec.?algorithm.?updates.?miniBatchSize.hasValue()) && (object.spec.?entrypoint.hasValue()))) ? '' : "spec.algorithm.updates.miniBatchSize: only our trainer reads this, and entrypoint takes its place; remove it",
      (!((object.spec.?algorithm.?roundSize.hasValue()) && (object.spec.?entrypoint.hasValue()))) ? '' : "spec.algorithm.roundSize: only our trainer reads this, and entrypoint takes its place; remove it",
      (!((object.spec.?algorithm.?filterMetric.hasValue()) && (object.spec.?entrypoint.hasValue()))) ? '' : "spec.algorithm.filterMetric: only our trainer reads this, and entrypoint takes its place; remove it",
      (!((object.spec.?algorithm.?expert.hasValue()) && (object.spec.?entrypoint.hasValue()))) ? '' : "spec.algorithm.expert: only our trainer reads this, and entrypoint takes its place; remove it",
      (!((object.spec.?algorithm.?importanceSampling.hasValue()) && (object.spec.?entrypoint.hasValue()))) ? '' : "spec.algorithm.importanceSampling: only our trainer reads this, and entrypoint takes its place; remove it",
      (!((object.spec.?algorithm.?importanceCap.hasValue()) && (object.spec.?entrypoint.hasValue()))) ? '' : "spec.algorithm.importanceCap: only our trainer reads this, and entrypoint takes its place; remove it",
      (!((object.spec.?algorithm.?teacher.hasValue()) && (object.spec.?entrypoint.hasValue()))) ? '' : "spec.algorithm.teacher: only our trainer reads this, and entrypoint takes its place; remove it",
      (!((object.spec.?data.hasValue()) && (object.spec.?entrypoint.hasValue()))) ? '' : "spec.data: only our trainer reads this, and entrypoint takes its place; remove it",
      (!((object.spec.?rewards.hasValue()) && (object.spec.?entrypoint.hasValue()))) ? '' : "spec.rewards: only our trainer reads this, and entrypoint takes its place; remove it",
      (!((object.spec.?auxiliaryModels.hasValue()) && (object.spec.?entrypoint.hasValue()))) ? '' : "spec.auxiliaryModels: only our trainer reads this, and entrypoint takes its place; remove it",
      (!((object.spec.?workflow.hasValue()) && (object.spec.?entrypoint.hasValue()))) ? '' : "spec.workflow: only our trainer reads this, and entrypoint takes its place; remove it"
      ]
  - name: faultsFrom20
    expression: |-
      [
      (!((object.spec.?environment.hasValue()) && (object.spec.?entrypoint.hasValue()))) ? '' : "spec.environment: only our trainer reads this, and entrypoint takes its place; remove it",
      (!((object.spec.?sandbox.hasValue()) && (object.spec.?entrypoint.hasValue()))) ? '' : "spec.sandbox: only our trainer reads this, and entrypoint takes its place; remove it",
      (!((object.spec.?warmUp.hasValue()) && (object.spec.?entrypoint.hasValue()))) ? '' : "spec.warmUp: only our trainer reads this, and entrypoint takes its place; remove it",
      (!((object.spec.?evaluation.?atStart.hasValue()) && (object.spec.?entrypoint.hasValue()))) ? '' : "spec.evaluation.atStart: only our trainer reads this, and entrypoint takes its place; remove it",
      (!((object.spec.?evaluation.?atEnd.hasValue()) && (object.spec.?entrypoint.hasValue()))) ? '' : "spec.evaluation.atEnd: only our trainer reads this, and entrypoint takes its place; remove it",
      (!((object.spec.?evaluation.?run.hasValue()) && (object.spec.?entrypoint.hasValue()))) ? '' : "spec.evaluation.run: only our trainer reads this, and entrypoint takes its place; remove it",
      (!((object.spec.?buffer.?path.hasValue()) && (object.spec.?entrypoint.hasValue()))) ? '' : "spec.buffer.path: only our trainer reads this, and entrypoint takes its place; remove it",
      (!((object.spec.?buffer.?url.hasValue()) && (object.spec.?entrypoint.hasValue()))) ? '' : "spec.buffer.url: only our trainer reads this, and entrypoint takes its place; remove it",
      (!((object.spec.?buffer.?urlVariable.hasValue()) && (object.spec.?entrypoint.hasValue()))) ? '' : "spec.buffer.urlVariable: only our trainer reads this, and entrypoint takes its place; remove it",
      (!((object.spec.?buffer.?name.hasValue()) && (object.spec.?entrypoint.hasValue()))) ? '' : "spec.buffer.name: only our trainer reads this, and entrypoint takes its place; remove it",
      (!((object.spec.?monitors.hasValue()) && (object.spec.?entrypoint.hasValue()))) ? '' : "spec.monitors: only our trainer reads this, and entrypoint takes its place; remove it",
      (!((object.spec.?training.?epochs.hasValue()) && (object.spec.?entrypoint.hasValue()))) ? '' : "spec.training.epochs: only our trainer reads this, and entrypoint takes its place; remove it",
      (!((object.spec.?training.?schedule.hasValue()) && (object.spec.?entrypoint.hasValue()))) ? '' : "spec.training.schedule: only our trainer reads this, and entrypoint takes its place; remove it",
      (!((object.spec.?training.?optimizer.hasValue()) && (object.spec.?entrypoint.hasValue()))) ? '' : "spec.training.optimizer: only our trainer reads this, and entrypoint takes its place; remove it",
      (!((object.spec.?training.?traceSteps.hasValue()) && (object.spec.?entrypoint.hasValue()))) ? '' : "spec.training.traceSteps: only our trainer reads this, and entrypoint takes its place; remove it",
      (!((object.spec.?rollout.?topP.hasValue()) && (object.spec.?entrypoint.hasValue()))) ? '' : "spec.rollout.topP: only our trainer reads this, and entrypoint takes its place; remove it",
      (!((object.spec.?rollout.?topK.hasValue()) && (object.spec.?entrypoint.hasValue()))) ? '' : "spec.rollout.topK: only our trainer reads this, and entrypoint takes its place; remove it",
      (!((object.spec.?rollout.?stop.hasValue()) && (object.spec.?entrypoint.hasValue()))) ? '' : "spec.rollout.stop: only our trainer reads this, and entrypoint takes its place; remove it",
      (!((object.spec.?rollout.?quantization.hasValue()) && (object.spec.?entrypoint.hasValue()))) ? '' : "spec.rollout.quantization: only our trainer reads this, and entrypoint takes its place; remove it",
      (!((object.spec.?rollout.?engineArgs.hasValue()) && (object.spec.?entrypoint.hasValue()))) ? '' : "spec.rollout.engineArgs: only our trainer reads this, and entrypoint takes its place; remove it"
      ]
  - name: faultsFrom40
    expression: |-
      [
      (!((object.spec.?rollout.?storeCompletions.hasValue()) && (object.spec.?entrypoint.hasValue()))) ? '' : "spec.rollout.storeCompletions: only our trainer reads this, and entrypoint takes its place; remove it",
      (!((object.spec.?rollout.?maxStoredSize.hasValue()) && (object.spec.?entrypoint.hasValue()))) ? '' : "spec.rollout.maxStoredSize: only our trainer reads this, and entrypoint takes its place; remove it",
      (!((object.spec.?rollout.?weightSync.?delta.hasValue()) && (object.spec.?entrypoint.hasValue()))) ? '' : "spec.rollout.weightSync.delta: only our trainer reads this, and entrypoint takes its place; remove it",
      (!((object.spec.?cluster.?rewards.hasValue()) && (object.spec.?entrypoint.hasValue()))) ? '' : "spec.cluster.rewards: only our trainer reads this, and entrypoint takes its place; remove it",
      (!((object.spec.?cluster.?episodes.hasValue()) && (object.spec.?entrypoint.hasValue()))) ? '' : "spec.cluster.episodes: only our trainer reads this, and entrypoint takes its place; remove it",
      (!((object.spec.?cluster.?auxiliary.hasValue()) && (object.spec.?entrypoint.hasValue()))) ? '' : "spec.cluster.auxiliary: only our trainer reads this, and entrypoint takes its place; remove it",
      (!((object.spec.?checkpoints.?bestCount.hasValue()) && (object.spec.?entrypoint.hasValue()))) ? '' : "spec.checkpoints.bestCount: only our trainer reads this, and entrypoint takes its place; remove it",
      (!((object.spec.?checkpoints.?best.hasValue()) && (object.spec.?entrypoint.hasValue()))) ? '' : "spec.checkpoints.best: only our trainer reads this, and entrypoint takes its place; remove it",
      (!((object.spec.?resumeFrom.hasValue()) && (object.spec.?entrypoint.hasValue()))) ? '' : "spec.resumeFrom: only our trainer reads this, and entrypoint takes its place; remove it",
      (!((object.spec.?resume.?rewind.hasValue()) && (object.spec.?entrypoint.hasValue()))) ? '' : "spec.resume.rewind: only our trainer reads this, and entrypoint takes its place; remove it",
      (!((object.spec.?mode.orValue("train") != "train") && (object.spec.?entrypoint.hasValue()))) ? '' : "spec.mode: only our trainer reads this, and entrypoint takes its place; remove it",
      (!((object.spec.?algorithm.?name.orValue("grpo") != "grpo") && (object.spec.?entrypoint.hasValue()))) ? '' : "spec.algorithm.name: only our trainer reads this, and entrypoint takes its place; remove it",
      (!((object.spec.?algorithm.?groupSize.orValue(8) != 8) && (object.spec.?entrypoint.hasValue()))) ? '' : "spec.algorithm.groupSize: only our trainer reads this, and entrypoint takes its place; remove it",
      (!((object.spec.?algorithm.?advantage.orValue("group-normalized") != "group-normalized") && (object.spec.?entrypoint.hasValue()))) ? '' : "spec.algorithm.advantage: only our trainer reads this, and entrypoint takes its place; remove it",
      (!((object.spec.?algorithm.?loss.orValue("clipped") != "clipped") && (object.spec.?entrypoint.hasValue()))) ? '' : "spec.algorithm.loss: only our trainer reads this, and entrypoint takes its place; remove it",
      (!((object.spec.?algorithm.?aggregation.orValue("token-mean") != "token-mean") && (object.spec.?entrypoint.hasValue()))) ? '' : "spec.algorithm.aggregation: only our trainer reads this, and entrypoint takes its place; remove it",
      (!((object.spec.?algorithm.?clip.?low.orValue(0.2) != 0.2) && (object.spec.?entrypoint.hasValue()))) ? '' : "spec.algorithm.clip.low: only our trainer reads this, and entrypoint takes its place; remove it",
      (!((object.spec.?algorithm.?clip.?high.orValue(0.2) != 0.2) && (object.spec.?entrypoint.hasValue()))) ? '' : "spec.algorithm.clip.high: only our trainer reads this, and entrypoint takes its place; remove it",
      (!((object.spec.?algorithm.?kl.?coefficient.orValue(0.0) != 0.0) && (object.spec.?entrypoint.hasValue()))) ? '' : "spec.algorithm.kl.coefficient: only our trainer reads this, and entrypoint takes its place; remove it",
      (!((object.spec.?algorithm.?kl.?estimator.orValue("k3") != "k3") && (object.spec.?entrypoint.hasValue()))) ? '' : "spec.algorithm.kl.estimator: only our trainer reads this, and entrypoint takes its place; remove it"
      ]
  - name: faultsFrom60
    expression: |-
      [
      (!((object.spec.?algorithm.?kl.?inReward.orValue(false) != false) && (object.spec.?entrypoint.hasValue()))) ? '' : "spec.algorithm.kl.inReward: only our trainer reads this, and entrypoint takes its place; remove it",
      (!((object.spec.?algorithm.?entropyBonus.orValue(0.0) != 0.0) && (object.spec.?entrypoint.hasValue()))) ? '' : "spec.algorithm.entropyBonus: only our trainer reads this, and entrypoint takes its place; remove it",
      (!((object.spec.?algorithm.?updates.?passes.orValue(1) != 1) && (object.spec.?entrypoint.hasValue()))) ? '' : "spec.algorithm.updates.passes: only our trainer reads this, and entrypoint takes its place; remove it",
      (!((object.spec.?algorithm.?updates.?miniBatches.orValue(1) != 1) && (object.spec.?entrypoint.hasValue()))) ? '' : "spec.algorithm.updates.miniBatches: only our trainer reads this, and entrypoint takes its place; remove it",
      (!((object.spec.?algorithm.?sampling.orValue("all") != "all") && (object.spec.?entrypoint.hasValue()))) ? '' : "spec.algorithm.sampling: only our trainer reads this, and entrypoint takes its place; remove it",
      (!((object.spec.?algorithm.?overlongPenalty.?share.orValue(0.0) != 0.0) && (object.spec.?entrypoint.hasValue()))) ? '' : "spec.algorithm.overlongPenalty.share: only our trainer reads this, and entrypoint takes its place; remove it",
      (!((object.spec.?algorithm.?overlongPenalty.?factor.orValue(1.0) != 1.0) && (object.spec.?entrypoint.hasValue()))) ? '' : "spec.algorithm.overlongPenalty.factor: only our trainer reads this, and entrypoint takes its place; remove it",
      (!((object.spec.?algorithm.?maskCutOff.orValue(false) != false) && (object.spec.?entrypoint.hasValue()))) ? '' : "spec.algorithm.maskCutOff: only our trainer reads this, and entrypoint takes its place; remove it",
      (!((object.spec.?evaluation.?everySteps.orValue(25) != 25) && (object.spec.?entrypoint.hasValue()))) ? '' : "spec.evaluation.everySteps: only our trainer reads this, and entrypoint takes its place; remove it",
      (!((object.spec.?buffer.?kind.orValue("memory") != "memory") && (object.spec.?entrypoint.hasValue()))) ? '' : "spec.buffer.kind: only our trainer reads this, and entrypoint takes its place; remove it",
      (!((object.spec.?training.?backend.orValue("fsdp") != "fsdp") && (object.spec.?entrypoint.hasValue()))) ? '' : "spec.training.backend: only our trainer reads this, and entrypoint takes its place; remove it",
      (!((object.spec.?training.?steps.orValue(100) != 100) && (object.spec.?entrypoint.hasValue()))) ? '' : "spec.training.steps: only our trainer reads this, and entrypoint takes its place; remove it",
      (!((object.spec.?training.?batchSize.orValue(16) != 16) && (object.spec.?entrypoint.hasValue()))) ? '' : "spec.training.batchSize: only our trainer reads this, and entrypoint takes its place; remove it",
      (!((object.spec.?training.?learningRate.orValue(1e-06) != 1e-06) && (object.spec.?entrypoint.hasValue()))) ? '' : "spec.training.learningRate: only our trainer reads this, and entrypoint takes its place; remove it",
      (!((object.spec.?training.?maxGradNorm.orValue(1.0) != 1.0) && (object.spec.?entrypoint.hasValue()))) ? '' : "spec.training.maxGradNorm: only our trainer reads this, and entrypoint takes its place; remove it",
      (!((object.spec.?training.?seed.orValue(0) != 0) && (object.spec.?entrypoint.hasValue()))) ? '' : "spec.training.seed: only our trainer reads this, and entrypoint takes its place; remove it",
      (!((object.spec.?training.?maxTokensPerDevice.orValue(4096) != 4096) && (object.spec.?entrypoint.hasValue()))) ? '' : "spec.training.maxTokensPerDevice: only our trainer reads this, and entrypoint takes its place; remove it",
      (!((object.spec.?training.?sharePrompts.orValue(true) != true) && (object.spec.?entrypoint.hasValue()))) ? '' : "spec.training.sharePrompts: only our trainer reads this, and entrypoint takes its place; remove it",
      (!((object.spec.?training.?routerReplay.orValue(true) != true) && (object.spec.?entrypoint.hasValue()))) ? '' : "spec.training.routerReplay: only our trainer reads this, and entrypoint takes its place; remove it",
      (!((object.spec.?training.?freezeRouter.orValue(false) != false) && (object.spec.?entrypoint.hasValue()))) ? '' : "spec.training.freezeRouter: only our trainer reads this, and entrypoint takes its place; remove it"
      ]
  - name: faultsFrom80
    expression: |-
      [
      (!((object.spec.?training.?recomputeActivations.orValue(false) != false) && (object.spec.?entrypoint.hasValue()))) ? '' : "spec.training.recomputeActivations: only our trainer reads this, and entrypoint takes its place; remove it",
      (!((object.spec.?training.?offload.orValue(false) != false) && (object.spec.?entrypoint.hasValue()))) ? '' : "spec.training.offload: only our trainer reads this, and entrypoint takes its place; remove it",
      (!((object.spec.?training.?parallelism.?tensor.orValue(1) != 1) && (object.spec.?entrypoint.hasValue()))) ? '' : "spec.training.parallelism.tensor: only our trainer reads this, and entrypoint takes its place; remove it",
      (!((object.spec.?training.?parallelism.?pipeline.orValue(1) != 1) && (object.spec.?entrypoint.hasValue()))) ? '' : "spec.training.parallelism.pipeline: only our trainer reads this, and entrypoint takes its place; remove it",
      (!((object.spec.?training.?parallelism.?virtualStages.orValue(1) != 1) && (object.spec.?entrypoint.hasValue()))) ? '' : "spec.training.parallelism.virtualStages: only our trainer reads this, and entrypoint takes its place; remove it",
      (!((object.spec.?training.?parallelism.?context.orValue(1) != 1) && (object.spec.?entrypoint.hasValue()))) ? '' : "spec.training.parallelism.context: only our trainer reads this, and entrypoint takes its place; remove it",
      (!((object.spec.?training.?parallelism.?expert.orValue(1) != 1) && (object.spec.?entrypoint.hasValue()))) ? '' : "spec.training.parallelism.expert: only our trainer reads this, and entrypoint takes its place; remove it",
      (!((object.spec.?rollout.?engine.orValue("vllm") != "vllm") && (object.spec.?entrypoint.hasValue()))) ? '' : "spec.rollout.engine: only our trainer reads this, and entrypoint takes its place; remove it",
      (!((object.spec.?rollout.?maxNewTokens.orValue(512) != 512) && (object.spec.?entrypoint.hasValue()))) ? '' : "spec.rollout.maxNewTokens: only our trainer reads this, and entrypoint takes its place; remove it",
      (!((object.spec.?rollout.?temperature.orValue(1.0) != 1.0) && (object.spec.?entrypoint.hasValue()))) ? '' : "spec.rollout.temperature: only our trainer reads this, and entrypoint takes its place; remove it",
      (!((object.spec.?rollout.?maxStaleness.orValue(0) != 0) && (object.spec.?entrypoint.hasValue()))) ? '' : "spec.rollout.maxStaleness: only our trainer reads this, and entrypoint takes its place; remove it",
      (!((object.spec.?rollout.?tensorParallel.orValue(1) != 1) && (object.spec.?entrypoint.hasValue()))) ? '' : "spec.rollout.tensorParallel: only our trainer reads this, and entrypoint takes its place; remove it",
      (!((object.spec.?rollout.?weightSync.?method.orValue("auto") != "auto") && (object.spec.?entrypoint.hasValue()))) ? '' : "spec.rollout.weightSync.method: only our trainer reads this, and entrypoint takes its place; remove it",
      (!((object.spec.?rollout.?weightSync.?everySteps.orValue(1) != 1) && (object.spec.?entrypoint.hasValue()))) ? '' : "spec.rollout.weightSync.everySteps: only our trainer reads this, and entrypoint takes its place; remove it",
      (!((object.spec.?rollout.?weightSync.?bucketSize.orValue("256Mi") != "256Mi") && (object.spec.?entrypoint.hasValue()))) ? '' : "spec.rollout.weightSync.bucketSize: only our trainer reads this, and entrypoint takes its place; remove it",
      (!((object.spec.?rollout.?weightSync.?timeoutSeconds.orValue(600) != 600) && (object.spec.?entrypoint.hasValue()))) ? '' : "spec.rollout.weightSync.timeoutSeconds: only our trainer reads this, and entrypoint takes its place; remove it",
      (!((object.spec.?checkpoints.?everySteps.orValue(25) != 25) && (object.spec.?entrypoint.hasValue()))) ? '' : "spec.checkpoints.everySteps: only our trainer reads this, and entrypoint takes its place; remove it",
      (!((object.spec.?checkpoints.?everyMinutes.orValue(30.0) != 30.0) && (object.spec.?entrypoint.hasValue()))) ? '' : "spec.checkpoints.everyMinutes: only our trainer reads this, and entrypoint takes its place; remove it",
      (!((object.spec.?checkpoints.?keep.orValue(3) != 3) && (object.spec.?entrypoint.hasValue()))) ? '' : "spec.checkpoints.keep: only our trainer reads this, and entrypoint takes its place; remove it",
      (!((object.spec.?checkpoints.?keepBest.orValue(true) != true) && (object.spec.?entrypoint.hasValue()))) ? '' : "spec.checkpoints.keepBest: only our trainer reads this, and entrypoint takes its place; remove it"
      ]
  - name: faultsFrom100
    expression: |-
      [
      (!((object.spec.?checkpoints.?background.orValue(true) != true) && (object.spec.?entrypoint.hasValue()))) ? '' : "spec.checkpoints.background: only our trainer reads this, and entrypoint takes its place; remove it",
      (!((object.spec.?debug.orValue(false) != false) && (object.spec.?entrypoint.hasValue()))) ? '' : "spec.debug: only our trainer reads this, and entrypoint takes its place; remove it",
      (!((object.spec.?framework.hasValue()) && !(object.spec.?entrypoint.hasValue()))) ? '' : "spec.framework: needs entrypoint",
      (!((object.spec.?framework.hasValue()) && (object.spec.?storage.?uri.hasValue()))) ? '' : "spec.storage.uri: nemo-rl writes to a file system; use claimName",
      (!((object.spec.?algorithm.?name.orValue("") in ["sft", "dpo", "reward-model"]) && ((object.spec.?mode.orValue("") in ["generate"]) || (object.spec.?mode.orValue("") in ["learn"])))) ? '' : "spec.mode: generate and learn need an RL algorithm",
      (!(((!(object.spec.?entrypoint.hasValue()) && (object.spec.?data.hasValue())) && (object.spec.?mode.orValue("") in ["train", "generate"])) && !((object.spec.?data.?train.hasValue()) || (object.spec.?data.?mixture.hasValue())))) ? '' : "spec.data.train: required, or else data.mixture",
      (!((!(object.spec.?entrypoint.hasValue()) && !(object.spec.?data.hasValue())) && !(object.spec.?mode.orValue("") in ["learn"]))) ? '' : "spec.data: required without entrypoint",
      (!((object.spec.?mode.orValue("") in ["learn"]) && ((object.spec.?data.?train.hasValue()) || (object.spec.?data.?mixture.hasValue())))) ? '' : "spec.data: the mode learn takes its rows from the buffer; remove train or mixture",
      (!((object.spec.?mode.orValue("") in ["evaluate"]) && !(object.spec.?data.?eval.hasValue()))) ? '' : "spec.data.eval: required in the mode evaluate",
      (!((object.spec.?data.?eval.hasValue()) && (object.spec.?mode.orValue("") in ["generate"]))) ? '' : "spec.data.eval: the mode generate changes no weights; use evaluate",
      (!((object.spec.?data.?curriculum.hasValue()) && (((object.spec.?algorithm.?name.orValue("") in ["sft", "dpo", "reward-model"]) || (object.spec.?mode.orValue("train") != "train")) || ((object.spec.?algorithm.?teacher.hasValue()) || (object.spec.?data.?mixture.hasValue() && object.spec.data.mixture.exists(item, has(item.teacher))))))) ? '' : "spec.data.curriculum: is only for RL in the mode train, and not with a teacher, who has something to teach on every row; remove it",
      (!(((((!(object.spec.?entrypoint.hasValue()) && !(object.spec.?algorithm.?name.orValue("") in ["sft", "dpo", "reward-model"])) && !(((object.spec.?rewards.hasValue()) || (object.spec.?workflow.?name.hasValue())) || (object.spec.?environment.hasValue()))) && (object.spec.?mode.orValue("") in ["train", "generate"])) && !(object.spec.?data.?mixture.hasValue() && object.spec.data.mixture.all(item, has(item.rewards) || has(item.workflow) || has(item.environment)))) && !(object.spec.?algorithm.?name.orValue("") in ["distill"]))) ? '' : "spec.rewards: required for RL, unless a workflow or each source gives its own",
      (!(((!(object.spec.?algorithm.?name.orValue("") in ["sft", "dpo", "reward-model"]) && !(((object.spec.?rewards.hasValue()) || (object.spec.?workflow.?name.hasValue())) || (object.spec.?environment.hasValue()))) && (object.spec.?data.?eval.hasValue())) && !(object.spec.?data.?eval.hasValue() && object.spec.data.eval.all(item, has(item.rewards) || has(item.workflow) || has(item.environment))))) ? '' : "spec.rewards: required for data.eval, unless a workflow or each set gives its own",
      (!((((object.spec.?rewards.hasValue()) && !((object.spec.?mode.orValue("") in ["train", "generate"]) && !(object.spec.?data.?mixture.hasValue() && object.spec.data.mixture.all(item, has(item.rewards))))) && !((object.spec.?data.?eval.hasValue()) && !(object.spec.?data.?eval.hasValue() && object.spec.data.eval.all(item, has(item.rewards))))) && ((object.spec.?data.?mixture.hasValue() && object.spec.data.mixture.all(item, has(item.rewards))) || (object.spec.?data.?eval.hasValue() && object.spec.data.eval.all(item, has(item.rewards)))))) ? '' : "spec.rewards: would score nothing, since each set has its own in their place; add them to those lists",
      (!((object.spec.?data.?replyPrefix.hasValue()) && (object.spec.?algorithm.?name.orValue("") in ["sft", "dpo", "reward-model"]))) ? '' : "spec.data.replyPrefix: sft, dpo and reward-model sample no completions; remove it",
      (!((object.spec.?rewards.hasValue()) && (object.spec.?algorithm.?name.orValue("") in ["sft", "dpo", "reward-model"]))) ? '' : "spec.rewards: sft, dpo and reward-model sample no completions; remove it",
      (!((object.spec.?workflow.hasValue()) && (object.spec.?algorithm.?name.orValue("") in ["sft", "dpo", "reward-model"]))) ? '' : "spec.workflow: sft, dpo and reward-model sample no completions; remove it",
      (!((object.spec.?environment.hasValue()) && (object.spec.?algorithm.?name.orValue("") in ["sft", "dpo", "reward-model"]))) ? '' : "spec.environment: sft, dpo and reward-model sample no completions; remove it",
      (!((object.spec.?sandbox.hasValue()) && (object.spec.?algorithm.?name.orValue("") in ["sft", "dpo", "reward-model"]))) ? '' : "spec.sandbox: sft, dpo and reward-model sample no completions; remove it",
      (!((object.spec.?rollout.?topP.hasValue()) && (object.spec.?algorithm.?name.orValue("") in ["sft", "dpo", "reward-model"]))) ? '' : "spec.rollout.topP: sft, dpo and reward-model sample no completions; remove it"
      ]
  - name: faultsFrom120
    expression: |-
      [
      (!((object.spec.?rollout.?topK.hasValue()) && (object.spec.?algorithm.?name.orValue("") in ["sft", "dpo", "reward-model"]))) ? '' : "spec.rollout.topK: sft, dpo and reward-model sample no completions; remove it",
      (!((object.spec.?rollout.?stop.hasValue()) && (object.spec.?algorithm.?name.orValue("") in ["sft", "dpo", "reward-model"]))) ? '' : "spec.rollout.stop: sft, dpo and reward-model sample no completions; remove it",
      (!((object.spec.?rollout.?quantization.hasValue()) && (object.spec.?algorithm.?name.orValue("") in ["sft", "dpo", "reward-model"]))) ? '' : "spec.rollout.quantization: sft, dpo and reward-model sample no completions; remove it",
      (!((object.spec.?rollout.?engineArgs.hasValue()) && (object.spec.?algorithm.?name.orValue("") in ["sft", "dpo", "reward-model"]))) ? '' : "spec.rollout.engineArgs: sft, dpo and reward-model sample no completions; remove it",
      (!((object.spec.?rollout.?storeCompletions.hasValue()) && (object.spec.?algorithm.?name.orValue("") in ["sft", "dpo", "reward-model"]))) ? '' : "spec.rollout.storeCompletions: sft, dpo and reward-model sample no completions; remove it",
      (!((object.spec.?rollout.?maxStoredSize.hasValue()) && (object.spec.?algorithm.?name.orValue("") in ["sft", "dpo", "reward-model"]))) ? '' : "spec.rollout.maxStoredSize: sft, dpo and reward-model sample no completions; remove it",
      (!((object.spec.?training.?routerReplay.orValue(true) != true) && (object.spec.?algorithm.?name.orValue("") in ["sft", "dpo", "reward-model"]))) ? '' : "spec.training.routerReplay: sft, dpo and reward-model sample no completions; remove it",
      (!((object.spec.?rollout.?engine.orValue("vllm") != "vllm") && (object.spec.?algorithm.?name.orValue("") in ["sft", "dpo", "reward-model"]))) ? '' : "spec.rollout.engine: sft, dpo and reward-model sample no completions; remove it",
      (!((object.spec.?rollout.?maxNewTokens.orValue(512) != 512) && (object.spec.?algorithm.?name.orValue("") in ["sft", "dpo", "reward-model"]))) ? '' : "spec.rollout.maxNewTokens: sft, dpo and reward-model sample no completions; remove it",
      (!((object.spec.?rollout.?temperature.orValue(1.0) != 1.0) && (object.spec.?algorithm.?name.orValue("") in ["sft", "dpo", "reward-model"]))) ? '' : "spec.rollout.temperature: sft, dpo and reward-model sample no completions; remove it",
      (!((object.spec.?rollout.?maxStaleness.orValue(0) != 0) && (object.spec.?algorithm.?name.orValue("") in ["sft", "dpo", "reward-model"]))) ? '' : "spec.rollout.maxStaleness: sft, dpo and reward-model sample no completions; remove it",
      (!((object.spec.?rollout.?tensorParallel.orValue(1) != 1) && (object.spec.?algorithm.?name.orValue("") in ["sft", "dpo", "reward-model"]))) ? '' : "spec.rollout.tensorParallel: sft, dpo and reward-model sample no completions; remove it",
      (!((object.spec.?rollout.?weightSync.?method.orValue("auto") != "auto") && (object.spec.?algorithm.?name.orValue("") in ["sft", "dpo", "reward-model"]))) ? '' : "spec.rollout.weightSync.method: sft, dpo and reward-model sample no completions; remove it",
      (!((object.spec.?rollout.?weightSync.?everySteps.orValue(1) != 1) && (object.spec.?algorithm.?name.orValue("") in ["sft", "dpo", "reward-model"]))) ? '' : "spec.rollout.weightSync.everySteps: sft, dpo and reward-model sample no completions; remove it",
      (!((object.spec.?rollout.?weightSync.?bucketSize.orValue("256Mi") != "256Mi") && (object.spec.?algorithm.?name.orValue("") in ["sft", "dpo", "reward-model"]))) ? '' : "spec.rollout.weightSync.bucketSize: sft, dpo and reward-model sample no completions; remove it",
      (!((object.spec.?rollout.?weightSync.?timeoutSeconds.orValue(600) != 600) && (object.spec.?algorithm.?name.orValue("") in ["sft", "dpo", "reward-model"]))) ? '' : "spec.rollout.weightSync.timeoutSeconds: sft, dpo and reward-model sample no completions; remove it",
      (!((object.spec.?algorithm.?name.orValue("") in ["sft", "dpo", "reward-model"]) && (object.spec.?data.?mixture.hasValue() && object.spec.data.mixture.exists(item, has(item.rewards))))) ? '' : "spec.data.mixture: has rewards, but sft, dpo and reward-model sample no completions; remove it",
      (!((object.spec.?algorithm.?name.orValue("") in ["sft", "dpo", "reward-model"]) && (object.spec.?data.?mixture.hasValue() && object.spec.data.mixture.exists(item, has(item.workflow))))) ? '' : "spec.data.mixture: has workflow, but sft, dpo and reward-model sample no completions; remove it",
      (!((object.spec.?algorithm.?name.orValue("") in ["sft", "dpo", "reward-model"]) && (object.spec.?data.?mixture.hasValue() && object.spec.data.mixture.exists(item, has(item.environment))))) ? '' : "spec.data.mixture: has environment, but sft, dpo and reward-model sample no completions; remove it",
      (!((object.spec.?algorithm.?name.orValue("") in ["sft", "dpo", "reward-model"]) && (object.spec.?data.?mixture.hasValue() && object.spec.data.mixture.exists(item, has(item.teacher))))) ? '' : "spec.data.mixture: has teacher, but sft, dpo and reward-model sample no completions; remove it"
      ]
  - name: faultsFrom140
    expression: |-
      [
      (!((object.spec.?algorithm.?name.orValue("") in ["sft", "dpo", "reward-model"]) && (object.spec.?data.?eval.hasValue() && object.spec.data.eval.exists(item, has(item.rewards))))) ? '' : "spec.data.eval: has rewards, but sft, dpo and reward-model sample no completions; remove it",
      (!((object.spec.?algorithm.?name.orValue("") in ["sft", "dpo", "reward-model"]) && (object.spec.?data.?eval.hasValue() && object.spec.data.eval.exists(item, has(item.workflow))))) ? '' : "spec.data.eval: has workflow, but sft, dpo and reward-model sample no completions; remove it",
      (!((object.spec.?algorithm.?name.orValue("") in ["sft", "dpo", "reward-model"]) && (object.spec.?data.?eval.hasValue() && object.spec.data.eval.exists(item, has(item.environment))))) ? '' : "spec.data.eval: has environment, but sft, dpo and reward-model sample no completions; remove it",
      (!((object.spec.?algorithm.?name.orValue("") in ["sft", "dpo", "reward-model"]) && (object.spec.?data.?eval.hasValue() && object.spec.data.eval.exists(item, has(item.samples))))) ? '' : "spec.data.eval: has samples, but sft, dpo and reward-model sample no completions; remove it",
      (!((object.spec.?algorithm.?name.orValue("") in ["sft", "dpo", "reward-model"]) && (object.spec.?data.?eval.hasValue() && object.spec.data.eval.exists(item, has(item.temperature))))) ? '' : "spec.data.eval: has temperature, but sft, dpo and reward-model sample no completions; remove it",
      (!((object.spec.?algorithm.?name.orValue("") in ["sft", "dpo", "reward-model"]) && (object.spec.?data.?eval.hasValue() && object.spec.data.eval.exists(item, has(item.topP))))) ? '' : "spec.data.eval: has topP, but sft, dpo and reward-model sample no completions; remove it",
      (!((object.spec.?algorithm.?name.orValue("") in ["sft", "dpo", "reward-model"]) && (object.spec.?data.?eval.hasValue() && object.spec.data.eval.exists(item, has(item.topK))))) ? '' : "spec.data.eval: has topK, but sft, dpo and reward-model sample no completions; remove it",
      (!((object.spec.?algorithm.?name.orValue("") in ["sft", "dpo", "reward-model"]) && (object.spec.?data.?eval.hasValue() && object.spec.data.eval.exists(item, has(item.maxNewTokens))))) ? '' : "spec.data.eval: has maxNewTokens, but sft, dpo and reward-model sample no completions; remove it",
      (!((object.spec.?algorithm.?name.orValue("") in ["sft", "dpo", "reward-model"]) && (object.spec.?data.?eval.hasValue() && object.spec.data.eval.exists(item, has(item.passAt))))) ? '' : "spec.data.eval: has passAt, but sft, dpo and reward-model sample no completions; remove it",
      (!((object.spec.?algorithm.?name.orValue("") in ["sft", "dpo", "reward-model"]) && (object.spec.?data.?eval.hasValue() && object.spec.data.eval.exists(item, has(item.passLabel))))) ? '' : "spec.data.eval: has passLabel, but sft, dpo and reward-model sample no completions; remove it",
      (!((object.spec.?algorithm.?name.orValue("") in ["sft", "dpo", "reward-model"]) && (object.spec.?data.?eval.hasValue() && object.spec.data.eval.exists(item, has(item.passReward))))) ? '' : "spec.data.eval: has passReward, but sft, dpo and reward-model sample no completions; remove it",
      (!((object.spec.?data.?replyPrefix.hasValue()) && ((object.spec.?algorithm.?name.orValue("") in ["sft", "dpo", "reward-model"]) || ((object.spec.?mode.orValue("") in ["learn"]) && !(object.spec.?data.?eval.hasValue()))))) ? '' : "spec.data.replyPrefix: the mode learn samples only for data.eval; remove it",
      (!((object.spec.?rewards.hasValue()) && ((object.spec.?algorithm.?name.orValue("") in ["sft", "dpo", "reward-model"]) || ((object.spec.?mode.orValue("") in ["learn"]) && !(object.spec.?data.?eval.hasValue()))))) ? '' : "spec.rewards: the mode learn samples only for data.eval; remove it",
      (!((object.spec.?workflow.hasValue()) && ((object.spec.?algorithm.?name.orValue("") in ["sft", "dpo", "reward-model"]) || ((object.spec.?mode.orValue("") in ["learn"]) && !(object.spec.?data.?eval.hasValue()))))) ? '' : "spec.workflow: the mode learn samples only for data.eval; remove it",
      (!((object.spec.?environment.hasValue()) && ((object.spec.?algorithm.?name.orValue("") in ["sft", "dpo", "reward-model"]) || ((object.spec.?mode.orValue("") in ["learn"]) && !(object.spec.?data.?eval.hasValue()))))) ? '' : "spec.environment: the mode learn samples only for data.eval; remove it",
      (!((object.spec.?sandbox.hasValue()) && ((object.spec.?algorithm.?name.orValue("") in ["sft", "dpo", "reward-model"]) || ((object.spec.?mode.orValue("") in ["learn"]) && !(object.spec.?data.?eval.hasValue()))))) ? '' : "spec.sandbox: the mode learn samples only for data.eval; remove it",
      (!((object.spec.?rollout.?topP.hasValue()) && ((object.spec.?algorithm.?name.orValue("") in ["sft", "dpo", "reward-model"]) || ((object.spec.?mode.orValue("") in ["learn"]) && !(object.spec.?data.?eval.hasValue()))))) ? '' : "spec.rollout.topP: the mode learn samples only for data.eval; remove it",
      (!((object.spec.?rollout.?topK.hasValue()) && ((object.spec.?algorithm.?name.orValue("") in ["sft", "dpo", "reward-model"]) || ((object.spec.?mode.orValue("") in ["learn"]) && !(object.spec.?data.?eval.hasValue()))))) ? '' : "spec.rollout.topK: the mode learn samples only for data.eval; remove it",
      (!((object.spec.?rollout.?stop.hasValue()) && ((object.spec.?algorithm.?name.orValue("") in ["sft", "dpo", "reward-model"]) || ((object.spec.?mode.orValue("") in ["learn"]) && !(object.spec.?data.?eval.hasValue()))))) ? '' : "spec.rollout.stop: the mode learn samples only for data.eval; remove it",
      (!((object.spec.?rollout.?quantization.hasValue()) && ((object.spec.?algorithm.?name.orValue("") in ["sft", "dpo", "reward-model"]) || ((object.spec.?mode.orValue("") in ["learn"]) && !(object.spec.?data.?eval.hasValue()))))) ? '' : "spec.rollout.quantization: the mode learn samples only for data.eval; remove it"
      ]
  - name: faultsFrom160
    expression: |-
      [
      (!((object.spec.?rollout.?engineArgs.hasValue()) && ((object.spec.?algorithm.?name.orValue("") in ["sft", "dpo", "reward-model"]) || ((object.spec.?mode.orValue("") in ["learn"]) && !(object.spec.?data.?eval.hasValue()))))) ? '' : "spec.rollout.engineArgs: the mode learn samples only for data.eval; remove it",
      (!((object.spec.?rollout.?storeCompletions.hasValue()) && ((object.spec.?algorithm.?name.orValue("") in ["sft", "dpo", "reward-model"]) || ((object.spec.?mode.orValue("") in ["learn"]) && !(object.spec.?data.?eval.hasValue()))))) ? '' : "spec.rollout.storeCompletions: the mode learn samples only for data.eval; remove it",
      (!((object.spec.?rollout.?maxStoredSize.hasValue()) && ((object.spec.?algorithm.?name.orValue("") in ["sft", "dpo", "reward-model"]) || ((object.spec.?mode.orValue("") in ["learn"]) && !(object.spec.?data.?eval.hasValue()))))) ? '' : "spec.rollout.maxStoredSize: the mode learn samples only for data.eval; remove it",
      (!((object.spec.?training.?routerReplay.orValue(true) != true) && ((object.spec.?algorithm.?name.orValue("") in ["sft", "dpo", "reward-model"]) || ((object.spec.?mode.orValue("") in ["learn"]) && !(object.spec.?data.?eval.hasValue()))))) ? '' : "spec.training.routerReplay: the mode learn samples only for data.eval; remove it",
      (!((object.spec.?rollout.?engine.orValue("vllm") != "vllm") && ((object.spec.?algorithm.?name.orValue("") in ["sft", "dpo", "reward-model"]) || ((object.spec.?mode.orValue("") in ["learn"]) && !(object.spec.?data.?eval.hasValue()))))) ? '' : "spec.rollout.engine: the mode learn samples only for data.eval; remove it",
      (!((object.spec.?rollout.?maxNewTokens.orValue(512) != 512) && ((object.spec.?algorithm.?name.orValue("") in ["sft", "dpo", "reward-model"]) || ((object.spec.?mode.orValue("") in ["learn"]) && !(object.spec.?data.?eval.hasValue()))))) ? '' : "spec.rollout.maxNewTokens: the mode learn samples only for data.eval; remove it",
      (!((object.spec.?rollout.?temperature.orValue(1.0) != 1.0) && ((object.spec.?algorithm.?name.orValue("") in ["sft", "dpo", "reward-model"]) || ((object.spec.?mode.orValue("") in ["learn"]) && !(object.spec.?data.?eval.hasValue()))))) ? '' : "spec.rollout.temperature: the mode learn samples only for data.eval; remove it",
      (!((object.spec.?rollout.?maxStaleness.orValue(0) != 0) && ((object.spec.?algorithm.?name.orValue("") in ["sft", "dpo", "reward-model"]) || ((object.spec.?mode.orValue("") in ["learn"]) && !(object.spec.?data.?eval.hasValue()))))) ? '' : "spec.rollout.maxStaleness: the mode learn samples only for data.eval; remove it",
      (!((object.spec.?rollout.?tensorParallel.orValue(1) != 1) && ((object.spec.?algorithm.?name.orValue("") in ["sft", "dpo", "reward-model"]) || ((object.spec.?mode.orValue("") in ["learn"]) && !(object.spec.?data.?eval.hasValue()))))) ? '' : "spec.rollout.tensorParallel: the mode learn samples only for data.eval; remove it",
      (!((object.spec.?rollout.?weightSync.?method.orValue("auto") != "auto") && ((object.spec.?algorithm.?name.orValue("") in ["sft", "dpo", "reward-model"]) || ((object.spec.?mode.orValue("") in ["learn"]) && !(object.spec.?data.?eval.hasValue()))))) ? '' : "spec.rollout.weightSync.method: the mode learn samples only for data.eval; remove it",
      (!((object.spec.?rollout.?weightSync.?everySteps.orValue(1) != 1) && ((object.spec.?algorithm.?name.orValue("") in ["sft", "dpo", "reward-model"]) || ((object.spec.?mode.orValue("") in ["learn"]) && !(object.spec.?data.?eval.hasValue()))))) ? '' : "spec.rollout.weightSync.everySteps: the mode learn samples only for data.eval; remove it",
      (!((object.spec.?rollout.?weightSync.?bucketSize.orValue("256Mi") != "256Mi") && ((object.spec.?algorithm.?name.orValue("") in ["sft", "dpo", "reward-model"]) || ((object.spec.?mode.orValue("") in ["learn"]) && !(object.spec.?data.?eval.hasValue()))))) ? '' : "spec.rollout.weightSync.bucketSize: the mode learn samples only for data.eval; remove it",
      (!((object.spec.?rollout.?weightSync.?timeoutSeconds.orValue(600) != 600) && ((object.spec.?algorithm.?name.orValue("") in ["sft", "dpo", "reward-model"]) || ((object.spec.?mode.orValue("") in ["learn"]) && !(object.spec.?data.?eval.hasValue()))))) ? '' : "spec.rollout.weightSync.timeoutSeconds: the mode learn samples only for data.eval; remove it",
      (!((object.spec.?algorithm.?groupSize.hasValue()) && (object.spec.?mode.orValue("") in ["learn"]))) ? '' : "spec.algorithm.groupSize: the buffer's writer chose it; remove it",
      (!(((object.spec.?mode.orValue("") in ["evaluate"]) && (object.spec.?algorithm.?name.orValue("") in ["dpo"])) && !(((object.spec.?resumeFrom.hasValue()) || (object.spec.?evaluation.?run.hasValue())) || (object.spec.?model.?fromRun.hasValue())))) ? '' : "spec.mode: dpo would hold the model against itself; name what was trained from it in resumeFrom or evaluation.run",
      (!((object.spec.?algorithm.?expert.hasValue()) && !(object.spec.?mode.orValue("") in ["train", "learn"]))) ? '' : "spec.algorithm.expert: needs the mode train or learn",
      (!((object.spec.?warmUp.hasValue()) && !(object.spec.?mode.orValue("") in ["train", "learn"]))) ? '' : "spec.warmUp: needs the mode train or learn",
      (!((object.spec.?training.?schedule.hasValue()) && !(object.spec.?mode.orValue("") in ["train", "learn"]))) ? '' : "spec.training.schedule: needs the mode train or learn",
      (!((object.spec.?checkpoints.?best.hasValue()) && !(object.spec.?mode.orValue("") in ["train", "learn"]))) ? '' : "spec.checkpoints.best: needs the mode train or learn",
      (!((object.spec.?resume.?rewind.hasValue()) && !(object.spec.?mode.orValue("") in ["train", "learn"]))) ? '' : "spec.resume.rewind: needs the mode train or learn"
      ]
  - name: faultsFrom180
    expression: |-
      [
      (!((object.spec.?warmUp.hasValue()) && !(object.spec.?data.?warmUp.hasValue()))) ? '' : "spec.warmUp: needs data.warmUp",
      (!((object.spec.?data.?warmUp.hasValue()) && !(object.spec.?warmUp.hasValue()))) ? '' : "spec.data.warmUp: needs warmUp",
      (!((object.spec.?algorithm.?expert.hasValue()) && !(object.spec.?data.?expert.hasValue()))) ? '' : "spec.algorithm.expert: needs data.expert",
      (!((object.spec.?data.?expert.hasValue()) && !(object.spec.?algorithm.?expert.hasValue()))) ? '' : "spec.data.expert: needs algorithm.expert",
      (!((object.spec.?warmUp.hasValue()) && (object.spec.?algorithm.?name.orValue("") in ["sft"]))) ? '' : "spec.warmUp: is SFT itself; remove it",
      (!((object.spec.?warmUp.hasValue()) && (object.spec.?algorithm.?name.orValue("") in ["reward-model"]))) ? '' : "spec.warmUp: a reward model predicts no tokens; run sft by itself first",
      (!((object.spec.?model.?lora.hasValue()) && (object.spec.?algorithm.?name.orValue("") in ["reward-model"]))) ? '' : "spec.model.lora: a reward model is trained whole, with its new head; remove it",
      (!((object.spec.?evaluation.?run.hasValue()) && !(object.spec.?mode.orValue("") in ["evaluate"]))) ? '' : "spec.evaluation.run: needs the mode evaluate",
      (!((object.spec.?evaluation.?run.hasValue()) && (object.spec.?resumeFrom.hasValue()))) ? '' : "spec.evaluation.run: give it or resumeFrom, not both",
      (!((object.spec.?evaluation.?everySteps.orValue(25) != 25) && !((object.spec.?data.?eval.hasValue()) && (object.spec.?mode.orValue("") in ["train", "learn"])))) ? '' : "spec.evaluation.everySteps: needs data.eval, and the mode train or learn",
      (!(((object.spec.?mode.orValue("") in ["generate"]) || (object.spec.?mode.orValue("") in ["learn"])) && !(object.spec.?buffer.?kind.orValue("") in ["files", "sql"]))) ? '' : "spec.buffer.kind: must be files or sql in the modes generate and learn",
      (!((object.spec.?buffer.?kind.orValue("") in ["files", "sql"]) && ((object.spec.?algorithm.?name.orValue("") in ["sft", "dpo", "reward-model"]) || (object.spec.?mode.orValue("") in ["evaluate"])))) ? '' : "spec.buffer.kind: only RL's training completions go to a buffer; remove it",
      (!((object.spec.?rollout.?quantization.hasValue()) && (object.spec.?rollout.?engine.orValue("") in ["transformers"]))) ? '' : "spec.rollout.quantization: needs engine: vllm",
      (!((object.spec.?rollout.?quantization.hasValue()) && (object.spec.?model.?dtype.orValue("") in ["float32"]))) ? '' : "spec.rollout.quantization: needs model.dtype: auto or bfloat16",
      (!((object.spec.?rollout.?quantization.hasValue()) && (object.spec.?model.?lora.hasValue()))) ? '' : "spec.rollout.quantization: does not work with model.lora",
      (!((object.spec.?rollout.?maxStaleness.orValue(0) > 0) && (object.spec.?mode.orValue("train") != "train"))) ? '' : "spec.rollout.maxStaleness: needs the mode train, in which generating overlaps learning",
      (!(object.spec.?auxiliaryModels.hasValue() && object.spec.auxiliaryModels.exists(a, !object.spec.auxiliaryModels.exists_one(b, a.name == b.name)))) ? '' : "spec.auxiliaryModels: give each its own name",
      (!((object.spec.?auxiliaryModels.hasValue()) && (!(((object.spec.?rewards.hasValue()) || (object.spec.?data.?mixture.hasValue() && object.spec.data.mixture.exists(item, has(item.rewards)))) || (object.spec.?data.?eval.hasValue() && object.spec.data.eval.exists(item, has(item.rewards)))) && !((object.spec.?algorithm.?teacher.hasValue()) || (object.spec.?data.?mixture.hasValue() && object.spec.data.mixture.exists(item, has(item.teacher))))))) ? '' : "spec.auxiliaryModels: the run has no reward or teacher to use them; remove it",
      (!((object.spec.?cluster.?rewards.hasValue()) && !(((object.spec.?rewards.hasValue()) || (object.spec.?data.?mixture.hasValue() && object.spec.data.mixture.exists(item, has(item.rewards)))) || (object.spec.?data.?eval.hasValue() && object.spec.data.eval.exists(item, has(item.rewards)))))) ? '' : "spec.cluster.rewards: there are no rewards to run there; remove it",
      (!((object.spec.?cluster.?auxiliary.hasValue()) && !(object.spec.?auxiliaryModels.hasValue()))) ? '' : "spec.cluster.auxiliary: needs auxiliaryModels"
      ]
  - name: faultsFrom200
    expression: |-
      [
      (!(((object.spec.?auxiliaryModels.hasValue()) && (object.spec.?cluster.?auxiliary.hasValue())) && (object.spec.cluster.auxiliary.gpus % object.spec.auxiliaryModels.map(model, int(model.tensorParallel)).sum() != 0))) ? '' : "spec.cluster.auxiliary.gpus: each pod serves every model, so this must be a multiple of the sum of their tensorParallel",
      (!((object.spec.?rewards.hasValue()) && object.spec.rewards.exists(r, r.name in ["reward-model", "judge"] && !(has(object.spec.auxiliaryModels) && (!has(r.model) || object.spec.auxiliaryModels.exists(m, m.name == r.model)))))) ? '' : "spec.rewards: has a reward whose model is not named in auxiliaryModels",
      (!((object.spec.?data.?mixture.hasValue()) && object.spec.data.mixture.exists(s, has(s.rewards) && s.rewards.exists(r, r.name in ["reward-model", "judge"] && !(has(object.spec.auxiliaryModels) && (!has(r.model) || object.spec.auxiliaryModels.exists(m, m.name == r.model))))))) ? '' : "spec.data.mixture: has a reward whose model is not named in auxiliaryModels",
      (!((object.spec.?data.?eval.hasValue()) && object.spec.data.eval.exists(s, has(s.rewards) && s.rewards.exists(r, r.name in ["reward-model", "judge"] && !(has(object.spec.auxiliaryModels) && (!has(r.model) || object.spec.auxiliaryModels.exists(m, m.name == r.model))))))) ? '' : "spec.data.eval: has a reward whose model is not named in auxiliaryModels",
      (!(((((((object.spec.?algorithm.?name.orValue("") in ["distill"]) || (object.spec.?algorithm.?advantage.orValue("") in ["none"])) && !(object.spec.?mode.orValue("") in ["evaluate"])) || (object.spec.?data.?mixture.hasValue() && object.spec.data.mixture.exists(item, has(item.teacher)))) || ((object.spec.?algorithm.?teacherTopK.hasValue()) || (object.spec.?algorithm.?teacherWeight.hasValue()))) && !(object.spec.?algorithm.?teacher.hasValue())) && !(object.spec.?data.?mixture.hasValue() && object.spec.data.mixture.all(item, has(item.teacher))))) ? '' : "spec.algorithm.teacher: required for distillation, unless each source of data.mixture names its own",
      (!((object.spec.?algorithm.?teacher.hasValue()) && (!(has(object.spec.auxiliaryModels) && object.spec.auxiliaryModels.exists(m, m.name == object.spec.algorithm.teacher))))) ? '' : "spec.algorithm.teacher: names a teacher that auxiliaryModels lacks",
      (!((object.spec.?data.?mixture.hasValue()) && (object.spec.data.mixture.exists(s, has(s.teacher) && !(has(object.spec.auxiliaryModels) && object.spec.auxiliaryModels.exists(m, m.name == s.teacher)))))) ? '' : "spec.data.mixture: names a teacher that auxiliaryModels lacks",
      (!((object.spec.?data.?mixture.hasValue() && object.spec.data.mixture.exists(item, has(item.teacher))) && (object.spec.?mode.orValue("") in ["generate"]))) ? '' : "spec.data.mixture: has a teacher, but only the run that learns asks one; give it there as algorithm.teacher",
      (!((((object.spec.?algorithm.?name.orValue("") in ["distill"]) && (object.spec.?algorithm.?groupSize.orValue(0) in [1])) && (((((object.spec.?rewards.hasValue()) || (object.spec.?workflow.hasValue())) || (object.spec.?environment.hasValue())) || (object.spec.?data.?mixture.hasValue() && object.spec.data.mixture.exists(item, has(item.rewards) || has(item.workflow) || has(item.environment)))) || (object.spec.?mode.orValue("") in ["learn"]))) && (!(object.spec.?algorithm.?advantage.hasValue()) || (object.spec.?algorithm.?advantage.orValue("") in ["group-normalized", "group-centered", "leave-one-out", "leave-one-out-normalized"])))) ? '' : "spec.algorithm.groupSize: must be 2 or more to learn from the rewards too; to only measure them, set algorithm.advantage: none",
      (!((object.spec.?environment.hasValue()) && (object.spec.?workflow.hasValue()))) ? '' : "spec.environment: give it or workflow, not both",
      (!((object.spec.?workflow.hasValue()) && ((((object.spec.?data.?mixture.hasValue()) || (object.spec.?data.?eval.hasValue())) && !((object.spec.?data.?train.hasValue()) || ((object.spec.?data.?mixture.hasValue()) && !(object.spec.?data.?mixture.hasValue() && object.spec.data.mixture.all(item, has(item.workflow) || has(item.environment)))))) && !((object.spec.?data.?eval.hasValue()) && !(object.spec.?data.?eval.hasValue() && object.spec.data.eval.all(item, has(item.workflow) || has(item.environment))))))) ? '' : "spec.workflow: would play nothing, since each set has its own",
      (!((object.spec.?environment.hasValue()) && ((((object.spec.?data.?mixture.hasValue()) || (object.spec.?data.?eval.hasValue())) && !((object.spec.?data.?train.hasValue()) || ((object.spec.?data.?mixture.hasValue()) && !(object.spec.?data.?mixture.hasValue() && object.spec.data.mixture.all(item, has(item.workflow) || has(item.environment)))))) && !((object.spec.?data.?eval.hasValue()) && !(object.spec.?data.?eval.hasValue() && object.spec.data.eval.all(item, has(item.workflow) || has(item.environment))))))) ? '' : "spec.environment: would play nothing, since each set has its own",
      (!((object.spec.?data.?overlong.orValue("") in ["truncate-left"]) && ((((object.spec.?workflow.hasValue()) || (object.spec.?environment.hasValue())) || (object.spec.?data.?mixture.hasValue() && object.spec.data.mixture.exists(item, has(item.workflow) || has(item.environment)))) || (object.spec.?data.?eval.hasValue() && object.spec.data.eval.exists(item, has(item.workflow) || has(item.environment)))))) ? '' : "spec.data.overlong: a workflow gets a row's whole messages, which truncate-left cannot cut; use drop",
      (!((object.spec.?cluster.?episodes.hasValue()) && !((((object.spec.?workflow.hasValue()) || (object.spec.?environment.hasValue())) || (object.spec.?data.?mixture.hasValue() && object.spec.data.mixture.exists(item, has(item.workflow) || has(item.environment)))) || (object.spec.?data.?eval.hasValue() && object.spec.data.eval.exists(item, has(item.workflow) || has(item.environment)))))) ? '' : "spec.cluster.episodes: the run has no workflow or environment to run there; remove it",
      (!((object.spec.?sandbox.hasValue()) && (!((((object.spec.?workflow.hasValue()) || (object.spec.?environment.hasValue())) || (object.spec.?data.?mixture.hasValue() && object.spec.data.mixture.exists(item, has(item.workflow) || has(item.environment)))) || (object.spec.?data.?eval.hasValue() && object.spec.data.eval.exists(item, has(item.workflow) || has(item.environment)))) && !(((object.spec.?rewards.hasValue()) || (object.spec.?data.?mixture.hasValue() && object.spec.data.mixture.exists(item, has(item.rewards)))) || (object.spec.?data.?eval.hasValue() && object.spec.data.eval.exists(item, has(item.rewards))))))) ? '' : "spec.sandbox: the run has no workflow or reward to use it; remove it",
      (!(((object.spec.?mode.orValue("") in ["learn"]) && (object.spec.?buffer.?kind.orValue("") in ["files", "sql"])) && !(((object.spec.?buffer.?path.hasValue()) || (object.spec.?buffer.?url.hasValue())) || (object.spec.?buffer.?urlVariable.hasValue())))) ? '' : "spec.buffer: the mode learn needs path, url or urlVariable, to find what another run wrote",
      (!(((object.spec.?buffer.?kind.orValue("") in ["sql"]) && (object.spec.?storage.?uri.hasValue())) && !(((object.spec.?buffer.?path.hasValue()) || (object.spec.?buffer.?url.hasValue())) || (object.spec.?buffer.?urlVariable.hasValue())))) ? '' : "spec.buffer.path: SQLite cannot be in the object store of storage.uri; use kind: files, a url, or a path on a volume",
      (!(((object.spec.?buffer.?url.hasValue()) || (object.spec.?buffer.?urlVariable.hasValue())) && (has(object.spec.env) && object.spec.env.exists(item, has(item.value) && (item.name == 'PGPASSWORD' || (has(object.spec.buffer.urlVariable) && item.name == object.spec.buffer.urlVariable)))))) ? '' : "spec.env: PGPASSWORD and buffer.urlVariable may have no value here; use valueFrom, or with --local export them",
      (!((object.spec.?sweep.?stopLosers.hasValue()) && !((object.spec.?data.?eval.hasValue()) && (object.spec.?mode.orValue("") in ["train", "learn"])))) ? '' : "spec.sweep.stopLosers: compares evaluations during training, so it needs data.eval, and the mode train or learn",
      (!has(object.spec.env) || object.spec.env.all(a, object.spec.env.exists_one(b, a.name == b.name))) ? '' : "spec.env: each name may be given once"
      ]
  - name: faultsFrom220
    expression: |-
      [
      (!has(object.spec.mounts) || object.spec.mounts.all(a, object.spec.mounts.exists_one(b, a.mountPath == b.mountPath))) ? '' : "spec.mounts: each mountPath may be given once",
      (!has(object.spec.services) || object.spec.services.all(a, object.spec.services.exists_one(b, a.name == b.name))) ? '' : "spec.services: each name may be given once",
      (oldObject == null || (has(object.spec.mode) ? has(oldObject.spec.mode) && object.spec.mode == oldObject.spec.mode : !has(oldObject.spec.mode))) ? '' : "spec.mode: cannot change; launch a new run",
      (oldObject == null || (has(object.spec.model) ? has(oldObject.spec.model) && object.spec.model == oldObject.spec.model : !has(oldObject.spec.model))) ? '' : "spec.model: cannot change; launch a new run",
      (oldObject == null || (has(object.spec.algorithm.name) ? has(oldObject.spec.algorithm.name) && object.spec.algorithm.name == oldObject.spec.algorithm.name : !has(oldObject.spec.algorithm.name))) ? '' : "spec.algorithm.name: cannot change; launch a new run",
      (oldObject == null || (has(object.spec.data) ? has(oldObject.spec.data) && object.spec.data == oldObject.spec.data : !has(oldObject.spec.data))) ? '' : "spec.data: cannot change; launch a new run",
      (oldObject == null || (has(object.spec.storage) ? has(oldObject.spec.storage) && object.spec.storage == oldObject.spec.storage : !has(oldObject.spec.storage))) ? '' : "spec.storage: cannot change; launch a new run",
      (oldObject == null || (has(object.spec.resumeFrom) ? has(oldObject.spec.resumeFrom) && object.spec.resumeFrom == oldObject.spec.resumeFrom : !has(oldObject.spec.resumeFrom))) ? '' : "spec.resumeFrom: cannot change; launch a new run",
      (oldObject == null || (has(object.spec.algorithm) ? has(oldObject.spec.algorithm) && object.spec.algorithm == oldObject.spec.algorithm : !has(oldObject.spec.algorithm)) || (oldObject.spec.suspend || oldObject.?status.?phase.orValue('') in ['Succeeded', 'Failed', 'Suspended'])) ? '' : "spec.algorithm: can change only while the run is stopped or has ended; see kubectl nrl resume --help",
      (oldObject == null || (has(object.spec.rewards) ? has(oldObject.spec.rewards) && object.spec.rewards == oldObject.spec.rewards : !has(oldObject.spec.rewards)) || (oldObject.spec.suspend || oldObject.?status.?phase.orValue('') in ['Succeeded', 'Failed', 'Suspended'])) ? '' : "spec.rewards: can change only while the run is stopped or has ended; see kubectl nrl resume --help",
      (oldObject == null || (has(object.spec.auxiliaryModels) ? has(oldObject.spec.auxiliaryModels) && object.spec.auxiliaryModels == oldObject.spec.auxiliaryModels : !has(oldObject.spec.auxiliaryModels)) || (oldObject.spec.suspend || oldObject.?status.?phase.orValue('') in ['Succeeded', 'Failed', 'Suspended'])) ? '' : "spec.auxiliaryModels: can change only while the run is stopped or has ended; see kubectl nrl resume --help",
      (oldObject == null || (has(object.spec.workflow) ? has(oldObject.spec.workflow) && object.spec.workflow == oldObject.spec.workflow : !has(oldObject.spec.workflow)) || (oldObject.spec.suspend || oldObject.?status.?phase.orValue('') in ['Succeeded', 'Failed', 'Suspended'])) ? '' : "spec.workflow: can change only while the run is stopped or has ended; see kubectl nrl resume --help",
      (oldObject == null || (has(object.spec.environment) ? has(oldObject.spec.environment) && object.spec.environment == oldObject.spec.environment : !has(oldObject.spec.environment)) || (oldObject.spec.suspend || oldObject.?status.?phase.orValue('') in ['Succeeded', 'Failed', 'Suspended'])) ? '' : "spec.environment: can change only while the run is stopped or has ended; see kubectl nrl resume --help",
      (oldObject == null || (has(object.spec.sandbox) ? has(oldObject.spec.sandbox) && object.spec.sandbox == oldObject.spec.sandbox : !has(oldObject.spec.sandbox)) || (oldObject.spec.suspend || oldObject.?status.?phase.orValue('') in ['Succeeded', 'Failed', 'Suspended'])) ? '' : "spec.sandbox: can change only while the run is stopped or has ended; see kubectl nrl resume --help",
      (oldObject == null || (has(object.spec.warmUp) ? has(oldObject.spec.warmUp) && object.spec.warmUp == oldObject.spec.warmUp : !has(oldObject.spec.warmUp)) || (oldObject.spec.suspend || oldObject.?status.?phase.orValue('') in ['Succeeded', 'Failed', 'Suspended'])) ? '' : "spec.warmUp: can change only while the run is stopped or has ended; see kubectl nrl resume --help",
      (oldObject == null || (has(object.spec.evaluation) ? has(oldObject.spec.evaluation) && object.spec.evaluation == oldObject.spec.evaluation : !has(oldObject.spec.evaluation)) || (oldObject.spec.suspend || oldObject.?status.?phase.orValue('') in ['Succeeded', 'Failed', 'Suspended'])) ? '' : "spec.evaluation: can change only while the run is stopped or has ended; see kubectl nrl resume --help",
      (oldObject == null || (has(object.spec.buffer) ? has(oldObject.spec.buffer) && object.spec.buffer == oldObject.spec.buffer : !has(oldObject.spec.buffer)) || (oldObject.spec.suspend || oldObject.?status.?phase.orValue('') in ['Succeeded', 'Failed', 'Suspended'])) ? '' : "spec.buffer: can change only while the run is stopped or has ended; see kubectl nrl resume --help",
      (oldObject == null || (has(object.spec.project) ? has(oldObject.spec.project) && object.spec.project == oldObject.spec.project : !has(oldObject.spec.project)) || (oldObject.spec.suspend || oldObject.?status.?phase.orValue('') in ['Succeeded', 'Failed', 'Suspended'])) ? '' : "spec.project: can change only while the run is stopped or has ended; see kubectl nrl resume --help",
      (oldObject == null || (has(object.spec.monitors) ? has(oldObject.spec.monitors) && object.spec.monitors == oldObject.spec.monitors : !has(oldObject.spec.monitors)) || (oldObject.spec.suspend || oldObject.?status.?phase.orValue('') in ['Succeeded', 'Failed', 'Suspended'])) ? '' : "spec.monitors: can change only while the run is stopped or has ended; see kubectl nrl resume --help",
      (oldObject == null || (has(object.spec.entrypoint) ? has(oldObject.spec.entrypoint) && object.spec.entrypoint == oldObject.spec.entrypoint : !has(oldObject.spec.entrypoint)) || (oldObject.spec.suspend || oldObject.?status.?phase.orValue('') in ['Succeeded', 'Failed', 'Suspended'])) ? '' : "spec.entrypoint: can change only while the run is stopped or has ended; see kubectl nrl resume --help"
      ]
  - name: faultsFrom240
    expression: |-
      [
      (oldObject == null || (has(object.spec.framework) ? has(oldObject.spec.framework) && object.spec.framework == oldObject.spec.framework : !has(oldObject.spec.framework)) || (oldObject.spec.suspend || oldObject.?status.?phase.orValue('') in ['Succeeded', 'Failed', 'Suspended'])) ? '' : "spec.framework: can change only while the run is stopped or has ended; see kubectl nrl resume --help",
      (oldObject == null || (has(object.spec.code) ? has(oldObject.spec.code) && object.spec.code == oldObject.spec.code : !has(oldObject.spec.code)) || (oldObject.spec.suspend || oldObject.?status.?phase.orValue('') in ['Succeeded', 'Failed', 'Suspended'])) ? '' : "spec.code: can change only while the run is stopped or has ended; see kubectl nrl resume --help",
      (oldObject == null || (has(object.spec.training) ? has(oldObject.spec.training) && object.spec.training == oldObject.spec.training : !has(oldObject.spec.training)) || (oldObject.spec.suspend || oldObject.?status.?phase.orValue('') in ['Succeeded', 'Failed', 'Suspended'])) ? '' : "spec.training: can change only while the run is stopped or has ended; see kubectl nrl resume --help",
      (oldObject == null || (has(object.spec.rollout) ? has(oldObject.spec.rollout) && object.spec.rollout == oldObject.spec.rollout : !has(oldObject.spec.rollout)) || (oldObject.spec.suspend || oldObject.?status.?phase.orValue('') in ['Succeeded', 'Failed', 'Suspended'])) ? '' : "spec.rollout: can change only while the run is stopped or has ended; see kubectl nrl resume --help",
      (oldObject == null || (has(object.spec.cluster.head) ? has(oldObject.spec.cluster.head) && object.spec.cluster.head == oldObject.spec.cluster.head : !has(oldObject.spec.cluster.head)) || (oldObject.spec.suspend || oldObject.?status.?phase.orValue('') in ['Succeeded', 'Failed', 'Suspended'])) ? '' : "spec.cluster.head: can change only while the run is stopped or has ended; see kubectl nrl resume --help",
      (oldObject == null || (has(object.spec.cluster.trainer) ? has(oldObject.spec.cluster.trainer) && object.spec.cluster.trainer == oldObject.spec.cluster.trainer : !has(oldObject.spec.cluster.trainer)) || (oldObject.spec.suspend || oldObject.?status.?phase.orValue('') in ['Succeeded', 'Failed', 'Suspended'])) ? '' : "spec.cluster.trainer: can change only while the run is stopped or has ended; see kubectl nrl resume --help",
      (oldObject == null || (has(object.spec.cluster.rewards) ? has(oldObject.spec.cluster.rewards) && object.spec.cluster.rewards == oldObject.spec.cluster.rewards : !has(oldObject.spec.cluster.rewards)) || (oldObject.spec.suspend || oldObject.?status.?phase.orValue('') in ['Succeeded', 'Failed', 'Suspended'])) ? '' : "spec.cluster.rewards: can change only while the run is stopped or has ended; see kubectl nrl resume --help",
      (oldObject == null || (has(object.spec.cluster.episodes) ? has(oldObject.spec.cluster.episodes) && object.spec.cluster.episodes == oldObject.spec.cluster.episodes : !has(oldObject.spec.cluster.episodes)) || (oldObject.spec.suspend || oldObject.?status.?phase.orValue('') in ['Succeeded', 'Failed', 'Suspended'])) ? '' : "spec.cluster.episodes: can change only while the run is stopped or has ended; see kubectl nrl resume --help",
      (oldObject == null || (has(object.spec.cluster.auxiliary) ? has(oldObject.spec.cluster.auxiliary) && object.spec.cluster.auxiliary == oldObject.spec.cluster.auxiliary : !has(oldObject.spec.cluster.auxiliary)) || (oldObject.spec.suspend || oldObject.?status.?phase.orValue('') in ['Succeeded', 'Failed', 'Suspended'])) ? '' : "spec.cluster.auxiliary: can change only while the run is stopped or has ended; see kubectl nrl resume --help",
      (oldObject == null || (has(object.spec.cluster.topology) ? has(oldObject.spec.cluster.topology) && object.spec.cluster.topology == oldObject.spec.cluster.topology : !has(oldObject.spec.cluster.topology)) || (oldObject.spec.suspend || oldObject.?status.?phase.orValue('') in ['Succeeded', 'Failed', 'Suspended'])) ? '' : "spec.cluster.topology: can change only while the run is stopped or has ended; see kubectl nrl resume --help",
      (oldObject == null || (has(object.spec.cluster.computeDomain) ? has(oldObject.spec.cluster.computeDomain) && object.spec.cluster.computeDomain == oldObject.spec.cluster.computeDomain : !has(oldObject.spec.cluster.computeDomain)) || (oldObject.spec.suspend || oldObject.?status.?phase.orValue('') in ['Succeeded', 'Failed', 'Suspended'])) ? '' : "spec.cluster.computeDomain: can change only while the run is stopped or has ended; see kubectl nrl resume --help",
      (oldObject == null || (has(object.spec.checkpoints) ? has(oldObject.spec.checkpoints) && object.spec.checkpoints == oldObject.spec.checkpoints : !has(oldObject.spec.checkpoints)) || (oldObject.spec.suspend || oldObject.?status.?phase.orValue('') in ['Succeeded', 'Failed', 'Suspended'])) ? '' : "spec.checkpoints: can change only while the run is stopped or has ended; see kubectl nrl resume --help",
      (oldObject == null || (has(object.spec.deadlines) ? has(oldObject.spec.deadlines) && object.spec.deadlines == oldObject.spec.deadlines : !has(oldObject.spec.deadlines)) || (oldObject.spec.suspend || oldObject.?status.?phase.orValue('') in ['Succeeded', 'Failed', 'Suspended'])) ? '' : "spec.deadlines: can change only while the run is stopped or has ended; see kubectl nrl resume --help",
      (oldObject == null || (has(object.spec.debug) ? has(oldObject.spec.debug) && object.spec.debug == oldObject.spec.debug : !has(oldObject.spec.debug)) || (oldObject.spec.suspend || oldObject.?status.?phase.orValue('') in ['Succeeded', 'Failed', 'Suspended'])) ? '' : "spec.debug: can change only while the run is stopped or has ended; see kubectl nrl resume --help",
      (oldObject == null || (has(object.spec.env) ? has(oldObject.spec.env) && object.spec.env == oldObject.spec.env : !has(oldObject.spec.env)) || (oldObject.spec.suspend || oldObject.?status.?phase.orValue('') in ['Succeeded', 'Failed', 'Suspended'])) ? '' : "spec.env: can change only while the run is stopped or has ended; see kubectl nrl resume --help",
      (oldObject == null || (has(object.spec.envFrom) ? has(oldObject.spec.envFrom) && object.spec.envFrom == oldObject.spec.envFrom : !has(oldObject.spec.envFrom)) || (oldObject.spec.suspend || oldObject.?status.?phase.orValue('') in ['Succeeded', 'Failed', 'Suspended'])) ? '' : "spec.envFrom: can change only while the run is stopped or has ended; see kubectl nrl resume --help",
      (oldObject == null || (has(object.spec.mounts) ? has(oldObject.spec.mounts) && object.spec.mounts == oldObject.spec.mounts : !has(oldObject.spec.mounts)) || (oldObject.spec.suspend || oldObject.?status.?phase.orValue('') in ['Succeeded', 'Failed', 'Suspended'])) ? '' : "spec.mounts: can change only while the run is stopped or has ended; see kubectl nrl resume --help",
      (oldObject == null || (has(object.spec.fsGroup) ? has(oldObject.spec.fsGroup) && object.spec.fsGroup == oldObject.spec.fsGroup : !has(oldObject.spec.fsGroup)) || (oldObject.spec.suspend || oldObject.?status.?phase.orValue('') in ['Succeeded', 'Failed', 'Suspended'])) ? '' : "spec.fsGroup: can change only while the run is stopped or has ended; see kubectl nrl resume --help",
      (oldObject == null || (has(object.spec.image) ? has(oldObject.spec.image) && object.spec.image == oldObject.spec.image : !has(oldObject.spec.image)) || (oldObject.spec.suspend || oldObject.?status.?phase.orValue('') in ['Succeeded', 'Failed', 'Suspended'])) ? '' : "spec.image: can change only while the run is stopped or has ended; see kubectl nrl resume --help",
      (oldObject == null || (has(object.spec.profile) ? has(oldObject.spec.profile) && object.spec.profile == oldObject.spec.profile : !has(oldObject.spec.profile)) || (oldObject.spec.suspend || oldObject.?status.?phase.orValue('') in ['Succeeded', 'Failed', 'Suspended'])) ? '' : "spec.profile: can change only while the run is stopped or has ended; see kubectl nrl resume --help"
      ]
  - name: faultsFrom260
    expression: |-
      [
      (oldObject == null || (has(object.spec.queue) ? has(oldObject.spec.queue) && object.spec.queue == oldObject.spec.queue : !has(oldObject.spec.queue)) || (oldObject.spec.suspend || oldObject.?status.?phase.orValue('') in ['Succeeded', 'Failed', 'Suspended'])) ? '' : "spec.queue: can change only while the run is stopped or has ended; see kubectl nrl resume --help",
      (oldObject == null || (has(object.spec.priority) ? has(oldObject.spec.priority) && object.spec.priority == oldObject.spec.priority : !has(oldObject.spec.priority)) || (oldObject.spec.suspend || oldObject.?status.?phase.orValue('') in ['Succeeded', 'Failed', 'Suspended'])) ? '' : "spec.priority: can change only while the run is stopped or has ended; see kubectl nrl resume --help",
      (oldObject == null || (has(object.spec.services) ? has(oldObject.spec.services) && object.spec.services == oldObject.spec.services : !has(oldObject.spec.services)) || (oldObject.spec.suspend || oldObject.?status.?phase.orValue('') in ['Succeeded', 'Failed', 'Suspended'])) ? '' : "spec.services: can change only while the run is stopped or has ended; see kubectl nrl resume --help",
      (oldObject == null || (has(object.spec.resume) ? has(oldObject.spec.resume) && object.spec.resume == oldObject.spec.resume : !has(oldObject.spec.resume)) || (oldObject.spec.suspend || oldObject.?status.?phase.orValue('') in ['Succeeded', 'Failed', 'Suspended'])) ? '' : "spec.resume: can change only while the run is stopped or has ended; see kubectl nrl resume --help"
      ]
  - name: faults
    expression: (variables.faultsFrom0 + variables.faultsFrom20 + variables.faultsFrom40 + variables.faultsFrom60 + variables.faultsFrom80
      + variables.faultsFrom100 + variables.faultsFrom120 + variables.faultsFrom140 + variables.faultsFrom160 + variables.faultsFrom180
      + variables.faultsFrom200 + variables.faultsFrom220 + variables.faultsFrom240 + variables.faultsFrom260).filter(fault,
      fault != '').join(' | ')
  validations:
  - expression: variables.faults == ''
    messageExpression: 'size(variables.faults) <= 5000 ? variables.faults : variables.faults.substring(0, 5000)'
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: rlruns.nrl.dev
  annotations:
    helm.sh/resource-policy: keep
spec:
  policyName: rlruns.nrl.dev
  validationActions:
  - Deny
---
# Generated from crds/nrl_api by `make generate`. Do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: rlprofiles.nrl.dev
  annotations:
    helm.sh/resource-policy: keep
spec:
  group: nrl.dev
  names:
    kind: RLProfile
    plural: rlprofiles
    singular: rlprofile
  scope: Cluster
  versions:
  - name: v1alpha1
    served: true
    storage: true
    additionalPrinterColumns:
    - name: Queue
      type: string
      jsonPath: .spec.queue
    - name: Pod-Security
      type: string
      jsonPath: .spec.podSecurity
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    schema:
      openAPIV3Schema:
        type: object
        description: The settings of a site, which apply to all RLRuns that name it.
        required:
        - spec
        properties:
          apiVersion:
            type: string
          kind:
            type: string
          metadata:
            type: object
            properties:
              name:
                type: string
                pattern: ^[a-z]([-a-z0-9]*[a-z0-9])?$
                maxLength: 53
          spec:
            type: object
            properties:
              nodeSelector:
                type: object
                maxLength: 32
                description: The labels that the node must have.
                additionalProperties:
                  type: string
                  maxLength: 63
                  pattern: ^([A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?)?$
              tolerations:
                type: array
                items:
                  type: object
                  properties:
                    key:
                      type: string
                      minLength: 1
                      maxLength: 1024
                      description: The taint's key. Without one, `Exists` matches all taints.
                    operator:
                      enum:
                      - Equal
                      - Exists
                      type: string
                      description: Says how the taint is matched. Defaults to `Equal`.
                    value:
                      type: string
                      maxLength: 63
                      pattern: ^([A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?)?$
                      description: The taint's value, for `Equal`.
                    effect:
                      enum:
                      - NoSchedule
                      - PreferNoSchedule
                      - NoExecute
                      type: string
                      description: The effect to tolerate. Defaults to all.
                    tolerationSeconds:
                      type: integer
                      description: The pod stays this long under a `NoExecute` taint.
                  x-kubernetes-validations:
                  - rule: 'has(self.operator) && self.operator == ''Exists'' ? !has(self.value) || self.value == '''' : has(self.key)'
                    message: 'give a key, or operator: Exists; and with Exists, give no value'
                maxItems: 32
                description: The taints that the pods tolerate.
              podTemplate:
                type: object
                properties:
                  metadata:
                    type: object
                    description: Labels and annotations for the pods.
                    x-kubernetes-preserve-unknown-fields: true
                  spec:
                    type: object
                    description: Any fields of a pod's spec.
                    x-kubernetes-preserve-unknown-fields: true
                description: A pod template, merged last, as `kubectl patch` would. The Ray container is named `ray`.
              image:
                type: string
                maxLength: 512
                pattern: ^\S+$
                description: The trainer's image. Defaults to the chart's.
              cpuImage:
                type: string
                maxLength: 512
                pattern: ^\S+$
                description: The trainer's image for runs without GPUs. Defaults to `image`.
              imagePullSecrets:
                type: array
                items:
                  type: string
                  maxLength: 253
                  pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                maxItems: 16
                description: The names of pull Secrets that exist in each namespace with runs, in addition to the chart's.
              gpuPods:
                type: object
                properties:
                  nodeSelector:
                    type: object
                    maxLength: 32
                    description: The labels that the node must have.
                    additionalProperties:
                      type: string
                      maxLength: 63
                      pattern: ^([A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?)?$
                  tolerations:
                    type: array
                    items:
                      type: object
                      properties:
                        key:
                          type: string
                          minLength: 1
                          maxLength: 1024
                          description: The taint's key. Without one, `Exists` matches all taints.
                        operator:
                          enum:
                          - Equal
                          - Exists
                          type: string
                          description: Says how the taint is matched. Defaults to `Equal`.
                        value:
                          type: string
                          maxLength: 63
                          pattern: ^([A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?)?$
                          description: The taint's value, for `Equal`.
                        effect:
                          enum:
                          - NoSchedule
                          - PreferNoSchedule
                          - NoExecute
                          type: string
                          description: The effect to tolerate. Defaults to all.
                        tolerationSeconds:
                          type: integer
                          description: The pod stays this long under a `NoExecute` taint.
                      x-kubernetes-validations:
                      - rule: 'has(self.operator) && self.operator == ''Exists'' ? !has(self.value) || self.value == ''''
                          : has(self.key)'
                        message: 'give a key, or operator: Exists; and with Exists, give no value'
                    maxItems: 32
                    description: The taints that the pods tolerate.
                  podTemplate:
                    type: object
                    properties:
                      metadata:
                        type: object
                        description: Labels and annotations for the pods.
                        x-kubernetes-preserve-unknown-fields: true
                      spec:
                        type: object
                        description: Any fields of a pod's spec.
                        x-kubernetes-preserve-unknown-fields: true
                    description: A pod template, merged last, as `kubectl patch` would. The Ray container is named `ray`.
                description: Additional placement for the pods with GPUs.
              gpuTypeLabel:
                type: string
                maxLength: 317
                pattern: ^([a-z0-9]([-a-z0-9.]*[a-z0-9])?/)?[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?$
                default: nvidia.com/gpu.product
                description: The node label whose value a run's `gpuType` gives.
              rdma:
                type: object
                properties:
                  resources:
                    type: object
                    maxProperties: 16
                    description: The number of each device that a pod with GPUs requests.
                    additionalProperties:
                      type: integer
                      maximum: 1024
                      minimum: 1
                  resourcesPerGpu:
                    type: object
                    maxProperties: 16
                    description: The number of each device that a pod requests for each of its GPUs.
                    additionalProperties:
                      type: integer
                      maximum: 1024
                      minimum: 1
                description: Gives InfiniBand, RoCE or EFA devices to the pods with GPUs.
              podSecurity:
                enum:
                - restricted
                - baseline
                - privileged
                type: string
                default: restricted
                description: The Pod Security level that a namespace must allow for this profile.
              env:
                type: array
                items:
                  type: object
                  properties:
                    name:
                      type: string
                      maxLength: 253
                      pattern: ^[-._a-zA-Z][-._a-zA-Z0-9]*$
                      description: The variable's name.
                    value:
                      type: string
                      maxLength: 32768
                      description: 'The variable''s value, as written: `$(NAME)` is not expanded.'
                    valueFrom:
                      type: object
                      properties:
                        secretKeyRef:
                          type: object
                          properties:
                            name:
                              type: string
                              maxLength: 253
                              pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                              description: The object's name, in the run's namespace.
                            optional:
                              type: boolean
                              description: If true, the pod starts even if the object is missing.
                            key:
                              type: string
                              minLength: 1
                              maxLength: 1024
                              description: The key to read.
                          required:
                          - name
                          - key
                          description: Reads a key of a Secret.
                        configMapKeyRef:
                          type: object
                          properties:
                            name:
                              type: string
                              maxLength: 253
                              pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                              description: The object's name, in the run's namespace.
                            optional:
                              type: boolean
                              description: If true, the pod starts even if the object is missing.
                            key:
                              type: string
                              minLength: 1
                              maxLength: 1024
                              description: The key to read.
                          required:
                          - name
                          - key
                          description: Reads a key of a ConfigMap.
                        fieldRef:
                          type: object
                          properties:
                            fieldPath:
                              type: string
                              minLength: 1
                              maxLength: 1024
                              description: A field of the pod, such as `spec.nodeName`.
                          required:
                          - fieldPath
                          description: Reads a field of the pod.
                      x-kubernetes-validations:
                      - rule: '[has(self.secretKeyRef), has(self.configMapKeyRef), has(self.fieldRef)].exists_one(given, given)'
                        message: give exactly one of secretKeyRef, configMapKeyRef, fieldRef
                      description: Reads the value from elsewhere, in place of `value`.
                  required:
                  - name
                  x-kubernetes-validations:
                  - rule: '!(has(self.value) && has(self.valueFrom))'
                    message: give value or valueFrom, not both
                  - rule: '!(self.name in [''RAY_AUTH_MODE'', ''RAY_AUTH_TOKEN''])'
                    message: the operator sets this variable
                    fieldPath: .name
                maxItems: 64
                description: Environment variables for every run, such as NCCL's settings.
              modelCache:
                type: object
                properties:
                  claimName:
                    type: string
                    maxLength: 253
                    pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                    description: The name of a claim that exists in each namespace with runs.
                  subPath:
                    type: string
                    maxLength: 512
                    pattern: ^\.?[^/.][^/]*(/\.?[^/.][^/]*)*/?$
                    description: The cache's folder in the claim.
                  readOnly:
                    type: boolean
                    default: false
                    description: If true, runs take models from the cache, and download those that it lacks to their own storage.
                required:
                - claimName
                description: The volume that keeps downloads from the hub. Defaults to the run's storage.
              requestDisk:
                type: boolean
                description: If true, the pods of a run with an object store request `ephemeral-storage` for their downloads.
                  By default they do, except in a queue of Kueue.
              mirrors:
                type: object
                properties:
                  huggingFace:
                    type: string
                    maxLength: 512
                    pattern: ^https?://[^\s/@?#]+(/[^\s?#]*)?$
                    description: A mirror of the Hugging Face hub, for models and data sets.
                  python:
                    type: string
                    maxLength: 512
                    pattern: ^https?://[^\s/@?#]+(/[^\s?#]*)?$
                    description: A package index, for `spec.code.packages`.
                description: The servers to download from in place of the public ones.
              caBundle:
                type: object
                properties:
                  configMap:
                    type: string
                    maxLength: 253
                    pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                    description: The name of a ConfigMap that exists in each namespace with runs.
                  key:
                    type: string
                    maxLength: 512
                    pattern: ^\S+$
                    default: ca.crt
                    description: The ConfigMap's key that holds the certificates, in PEM.
                required:
                - configMap
                description: All certificates to trust, in place of the image's.
              user:
                type: object
                properties:
                  uid:
                    type: integer
                    maximum: 2147483647
                    minimum: 1
                    description: The user that the pods run as.
                  gid:
                    type: integer
                    maximum: 2147483647
                    minimum: 0
                    description: The group that the pods run as.
                required:
                - uid
                - gid
                description: The user and the group that the pods run as. Both default to 1000.
              assignedUser:
                type: boolean
                default: false
                description: If true, pods name no user or group, so that the cluster assigns them, as OpenShift does.
              fsGroup:
                type: integer
                maximum: 2147483647
                minimum: 1
                description: The `fsGroup` of runs that name none.
              serviceAccountName:
                type: string
                maxLength: 253
                pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                description: The pods' ServiceAccount, for access to cloud storage. They still get no token for Kubernetes.
              storage:
                type: object
                properties:
                  claimName:
                    type: string
                    maxLength: 253
                    pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                    description: A PersistentVolumeClaim for the run directory and the model cache, at `/workspace` in every
                      pod. It needs ReadWriteMany if the pods are on several nodes.
                  uri:
                    type: string
                    maxLength: 512
                    pattern: ^(s3|gs|az)://[a-z0-9][-a-z0-9._]+[a-z0-9](/[-A-Za-z0-9_=+@][-A-Za-z0-9_.=+@]*)*/?$
                    description: 'In place of a claim, names an object store: `s3://BUCKET/PREFIX`, `gs://BUCKET/PREFIX` or
                      `az://CONTAINER/PREFIX`. Each pod then fetches the model for itself.'
                  secretName:
                    type: string
                    maxLength: 253
                    pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                    description: A Secret for `uri`, whose keys become variables, such as `AWS_ACCESS_KEY_ID` and `AWS_SECRET_ACCESS_KEY`,
                      `GOOGLE_CREDENTIALS` or `AZURE_STORAGE_CONNECTION_STRING`. Without it, the pods use their own cloud
                      identity.
                x-kubernetes-validations:
                - rule: '[has(self.claimName), has(self.uri)].exists_one(given, given)'
                  message: give exactly one of claimName, uri
                - rule: '!has(self.secretName) || has(self.uri)'
                  message: needs uri
                  fieldPath: .secretName
                description: The storage of runs that name none. A `uri` gets `/namespaces/NAMESPACE` added.
              queue:
                type: string
                minLength: 1
                maxLength: 63
                pattern: ^([A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?)?$
                description: The queue of runs that name none.
              priority:
                type: string
                minLength: 1
                maxLength: 63
                pattern: ^([A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?)?$
                description: The priority of runs that name none.
              scheduler:
                enum:
                - kueue
                - volcano
                - kai
                - yunikorn
                type: string
                description: The scheduler that the queues belong to. Without it, the labels of all four are set.
              topologyKey:
                type: string
                maxLength: 317
                pattern: ^([a-z0-9]([-a-z0-9.]*[a-z0-9])?/)?[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?$
                description: The node label for a run whose `cluster.topology` has no `key`.
              computeDomain:
                type: boolean
                description: The `cluster.computeDomain` of runs with GPUs that do not set it.
            x-kubernetes-validations:
            - rule: '!has(self.env) || self.env.all(v, !has(v.value) || !v.name.matches(''(?i)(?:token|secret|passw(?:or)?d|passphrase|[-_]pass|pwd|credentials?|auth|authorization|cookie|(?:[-_.]|api|access|secret|private)key)$''))'
              message: whoever sees a run sees its profile, so a secret needs valueFrom
              fieldPath: .env
            - rule: '!(has(self.user) && self.assignedUser)'
              message: user names the user too; keep one of them
              fieldPath: .assignedUser
            description: The settings that every run with this profile gets.
{{- end }}
