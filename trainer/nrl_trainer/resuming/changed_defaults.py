"""What a run that an earlier release began does otherwise from now on. CHANGELOG.md has the upgrade steps."""

from nrl_api.spec.training_spec import TrainingSpec
from nrl_api.storage.records import RunRecord


def changed_defaults(record: RunRecord, spec: TrainingSpec) -> list[str]:
    """Returns a sentence for each default that has changed since `record` was written, and may bear on this run."""
    return _since_version_1(spec) if record.defaults_version < 2 else []


def _since_version_1(spec: TrainingSpec) -> list[str]:
    algorithm = spec.algorithm
    rewards = {reward.name for reward_list in spec.reward_lists.values() for reward in reward_list}
    is_policy_gradient = spec.learns and algorithm.is_online
    chose_weights = algorithm.importance_sampling or algorithm.importance_cap or spec.rollout.max_staleness
    may_round = spec.rollout.engine == "vllm" and spec.model.dtype != "float32"
    applies = {
        "math and exact grade only the final answer, and give 0 to a truncated completion": rewards & {"math", "exact"},
        "score in a workflow's dict is the whole reward, and its other keys are only curves": spec.workflow,
        "pass@k tests one reward, and a completion that could not be scored counts as wrong": (
            algorithm.is_online and spec.data.eval
        ),
        "completions and the exported model also stop where the chat template ends a turn": True,
        "each learned turn ends with a stop token and keeps its reasoning, and loss flags count": (
            not algorithm.is_online or spec.warm_up or algorithm.expert
        ),
        "columns such as history and chat_template_kwargs shape the conversation": spec.data.sets,
        "where vLLM samples in bfloat16, truncated importance sampling weighs each token": (
            is_policy_gradient and spec.mode == "train" and may_round and not chose_weights
        ),
        f"{algorithm.name} makes 4 updates a step, unless algorithm.updates.miniBatches is given": (
            is_policy_gradient and algorithm.name in ("dapo", "gspo", "cispo")
        ),
        "the engines apply LoRA's adapter unmerged, so they sample from all that the run has learned": (
            spec.model.lora and spec.has_engines
        ),
        "a model with LoRA is exported in float32, and its learning rate is 1e-5 unless the spec has one": (
            spec.model.lora and spec.learns
        ),
        "a mixture of experts is trained with the experts that the engine chose": (
            is_policy_gradient and spec.mode == "train" and spec.training.router_replay
        ),
        "data.maxTokens also limits a prompt together with its sampled completion": (
            algorithm.is_online
            and spec.max_episode_tokens < spec.data.max_prompt_tokens + spec.rollout.max_new_tokens
            and not spec.workflow
        ),
        "an update whose gradient is not finite is skipped": spec.learns,
        "the best checkpoint stays beside the newest ones": (
            spec.learns and spec.checkpoints.keep_best and not spec.checkpoints.best
        ),
    }
    return [sentence for sentence, holds in applies.items() if holds]
