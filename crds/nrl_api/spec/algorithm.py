"""`spec.algorithm`. An algorithm is a preset of components, each of which a manifest may override."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import Field, SerializerFunctionWrapHandler, model_serializer, model_validator
from pydantic.alias_generators import to_camel, to_snake

from nrl_api.errors import either
from nrl_api.schema.base import NO_CRD_DEFAULT, Json, Strict
from nrl_api.schema.cel import Predicate, ValidationRule, among, cel_rules, differs, enforce, given, unused
from nrl_api.schema.markers import Changes, Needs, ReadBy, UsedBy
from nrl_api.schema.string_types import CurveName, Text, Word, function_name
from nrl_api.spec.presets import DEFAULT, OFFLINE, ONLINE, PAIRWISE, PRESETS, TEACHER_ALONE, Name

DEFAULT_CAP = 2.0
ICEPOP_FLOOR = 0.5
ICEPOP_CAP = 5.0
DPPO_THRESHOLD = 0.2
GROUP_ADVANTAGES = ("group-normalized", "group-centered", "leave-one-out", "leave-one-out-normalized")
_POLICY_LOSSES = ("clipped", "sequence-clipped", "cispo", "reinforce")
Advantage = Annotated[str, function_name(*GROUP_ADVANTAGES, "batch-normalized", "gae", "none")]
Loss = Annotated[str, function_name(*_POLICY_LOSSES, "likelihood", "sigmoid")]
Estimator = Annotated[str, function_name("k1", "k2", "k3")]
Aggregation = Annotated[str, function_name("token-mean", "sequence-mean", "sequence-sum", "constant")]
Sampling = Annotated[str, function_name("all", "dynamic")]


def _preset(default: object, description: str, **limits: Any) -> Any:
    """Returns a field whose default is GRPO's, and which another preset may fill otherwise."""
    return Field(default=default, description=description, json_schema_extra=NO_CRD_DEFAULT, **limits)


class Clip(Strict):
    """The bounds on the ratio between the current and the old policy."""

    low: float = _preset(0.2, "The ratio to the old policy is clipped below at 1 − this.", ge=0, le=1)
    high: float = _preset(0.2, "The ratio to the old policy is clipped above at 1 + this.", ge=0, le=1000)
    dual: Annotated[float | None, ReadBy.TRAINER] = Field(
        default=None,
        gt=1,
        description="Dual clipping: where the advantage is negative, the ratio counts as at most this. By default it "
        "has no bound there.",
    )


class Kl(Strict):
    """The KL penalty against the reference model."""

    coefficient: float = _preset(
        0.0, "The weight of the KL penalty. With 0 there is no reference model.", ge=0, le=1000
    )
    estimator: Estimator = _preset("k3", "The KL estimator: `k1`, `k2`, `k3`, or `module:function`.")
    in_reward: bool = _preset(False, "True subtracts the penalty from each token's reward. False adds it to the loss.")
    limit: float | None = Field(
        default=None,
        gt=0,
        description="Clamps each token's estimate to ± this. A clamped token has no gradient from the penalty.",
    )
    ratio_weighted: bool | None = Field(
        default=None,
        description="If true, each token's estimate in the loss is multiplied by its ratio to the old policy, which "
        "makes the gradient that of the KL divergence itself. Defaults to false.",
    )


class Updates(Strict):
    """How many optimizer updates one step makes."""

    passes: int = _preset(
        1, "The number of times that a step goes through its batch, also known as PPO epochs.", ge=1, le=64
    )
    mini_batches: int = _preset(
        1, "The number of mini-batches in each pass. Each makes one optimizer update.", ge=1, le=1024
    )
    mini_batch_size: Annotated[int | None, ReadBy.TRAINER] = Field(
        default=None,
        ge=1,
        le=2**16,
        description="In place of `miniBatches`, the number of prompts in a mini-batch, each with all its completions.",
    )

    @model_serializer(mode="wrap")
    def _omit_count_with_size(self, dump: SerializerFunctionWrapHandler) -> Json:
        is_derived = self.mini_batch_size and "mini_batches" not in self.model_fields_set
        return {key: value for key, value in dump(self).items() if key != "miniBatches" or not is_derived}


class OverlongPenalty(Strict):
    """DAPO's soft penalty for completions near the length limit."""

    share: float = _preset(
        0.0, "The penalty grows over this last share of `rollout.maxNewTokens`. 0 turns it off.", ge=0, le=1
    )
    factor: float = _preset(1.0, "The reward that a completion of the maximum length loses.", ge=0, le=1000)


class Expert(Strict):
    """The demonstrations that are mixed into each RL batch."""

    share: float = Field(gt=0, le=0.9, description="The share of each batch that rows of `data.expert` make up.")
    weight: float | None = Field(
        default=None,
        gt=0,
        le=1,
        description="The share of the total loss that their SFT loss makes up. Defaults to `share`.",
    )


class Critic(Strict):
    """PPO's value model."""

    model: Text | None = Field(
        default=None,
        description="The critic's hub id or folder. It must have the policy's tokenizer. Defaults to "
        "`spec.model.name`.",
    )
    revision: Word | None = Field(default=None, description="A branch, tag or commit of the critic's model.")
    learning_rate: float = _preset(1e-5, "The critic's learning rate, which stays constant.", ge=0, le=1)
    value_clip: float = _preset(0.2, "Limits how far a step's updates may move a value.", gt=0, le=10**6)
    warm_up_steps: int = _preset(0, "The number of first RL steps in which only the critic learns.", ge=0, le=10**9)


def _resolves_to(field: str, *values: str) -> Predicate:
    """Holds if the field has one of the values, as the manifest gives it or else as the preset has it."""
    presets = [name for name in ONLINE if (DEFAULT | PRESETS[name])[field] in values]
    return among(field, *values) | (~given(field) & among("name", *presets))


def _only_for(*names: str) -> tuple[Predicate, str]:
    """Returns the predicate that the algorithm is none of `names`, and the message for that case."""
    algorithms = "an RL algorithm" if names == ONLINE else either(names)
    return ~among("name", *names), f"is only for {algorithms}"


_COMPARES_WITHIN_GROUPS = _resolves_to("advantage", *GROUP_ADVANTAGES)
_KEEPS_ALL_GROUPS = among("sampling", "all") | (~given("sampling") & differs("name", "dapo"))
_NEEDS_FILTER = "needs a sampling that leaves groups out"
_FOR_RL = (
    "groupSize",
    "advantage",
    "clip",
    "kl",
    "entropyBonus",
    "updates",
    "sampling",
    "maxRounds",
    "discount",
    "overlongPenalty",
    "maskCutOff",
    "expert",
    "importanceSampling",
    "importanceCap",
    "teacher",
)
# Each field, when it would do nothing, and what to say then.
_INAPPLICABLE: tuple[tuple[str, Predicate, str], ...] = (
    *((field, *_only_for(*ONLINE)) for field in _FOR_RL),
    ("aggregation", *_only_for(*ONLINE, "sft")),
    *((field, *_only_for("ppo")) for field in ("gaeLambda", "critic")),
    ("beta", *_only_for("dpo")),
    ("labelSmoothing", *_only_for(*PAIRWISE)),
    ("clip", _resolves_to("loss", "reinforce"), "the loss reinforce has no ratio to clip"),
    ("maxRounds", _resolves_to("sampling", "all"), _NEEDS_FILTER),
    ("roundSize", _KEEPS_ALL_GROUPS, _NEEDS_FILTER),
    ("filterMetric", _KEEPS_ALL_GROUPS, _NEEDS_FILTER),
    ("discount", _COMPARES_WITHIN_GROUPS, "needs an advantage for each token, such as batch-normalized or gae"),
)
_GROUP_OF_ONE = among("groupSize", 1) | (~given("groupSize") & among("name", "ppo", "reinforce++"))
_RULES = (
    *(unused(field, when, message) for field, when, message in _INAPPLICABLE),
    ValidationRule(
        "kl",
        given("kl.estimator", "kl.inReward", "kl.limit", "kl.ratioWeighted")
        & ~given("kl.coefficient")
        & ~among("name", "ppo", "reinforce++"),
        "needs a coefficient, which is 0 in this preset",
    ),
    ValidationRule(
        "updates.miniBatchSize",
        given("updates.miniBatchSize") & given("updates.miniBatches"),
        "give it or miniBatches, not both",
    ),
    unused("clip.dual", _resolves_to("loss", "cispo"), "the loss cispo bounds the ratio by clip.high alone"),
    ValidationRule(
        "overlongPenalty",
        given("overlongPenalty.factor") & ~given("overlongPenalty.share") & differs("name", "dapo"),
        "needs a share, which is 0 in this preset",
    ),
    ValidationRule("loss", among("loss", *_POLICY_LOSSES) & among("name", *OFFLINE), "is only for an RL algorithm"),
    ValidationRule("loss", among("loss", "likelihood") & differs("name", "sft"), "likelihood is only for sft"),
    ValidationRule(
        "loss", among("loss", "sigmoid") & ~among("name", *PAIRWISE), f"sigmoid is only for {either(PAIRWISE)}"
    ),
    ValidationRule(
        "advantage", among("advantage", "gae") & differs("name", "ppo"), "gae needs the critic of name: ppo"
    ),
    ValidationRule(
        "advantage",
        among("name", "ppo") & among("advantage", *GROUP_ADVANTAGES, "batch-normalized", "none"),
        "would leave the critic unused; use gae, or another algorithm",
    ),
    ValidationRule(  # Distillation's advantage depends on whether the run has rewards, so the whole spec checks it.
        "groupSize",
        _GROUP_OF_ONE & _COMPARES_WITHIN_GROUPS & (given("advantage") | differs("name", "distill")),
        "must be 2 or more, since this advantage compares a prompt's completions",
    ),
    ValidationRule("groupSize", _GROUP_OF_ONE & among("sampling", "dynamic"), "must be 2 or more for dynamic sampling"),
    unused("importanceCap", among("importanceSampling", "none"), "importanceSampling: none has no weights to cap"),
    unused("importanceFloor", ~among("importanceSampling", "icepop"), "needs importanceSampling: icepop"),
    unused("dppoThreshold", ~among("importanceSampling", "dppo"), "needs importanceSampling: dppo"),
    unused("critic.revision", ~given("critic.model"), "needs critic.model"),
)


class Algorithm(Strict):
    """The algorithm's components and hyperparameters. Validation fills in what the named preset supplies."""

    name: Annotated[Name, Changes.NEVER] = Field(
        default="grpo", description="The algorithm's preset. The defaults of the other fields are those of `grpo`."
    )
    group_size: Annotated[int, UsedBy.STEPS] = _preset(
        8, "The number of completions that are sampled for each prompt.", ge=1, le=1024
    )
    advantage: Annotated[Advantage, UsedBy.STEPS] = _preset(
        DEFAULT["advantage"],
        "The advantage estimator: `group-normalized`, `group-centered`, `leave-one-out`, "
        "`leave-one-out-normalized`, `batch-normalized`, `gae`, `none` (only a teacher is learned from), or "
        "`module:function`.",
    )
    loss: Annotated[Loss, UsedBy.RL_LOSS] = _preset(
        DEFAULT["loss"],
        "The loss: `clipped`, `sequence-clipped`, `cispo` or `reinforce`; `likelihood` for sft and "
        "`sigmoid` for dpo and reward-model; or `module:function`.",
    )
    aggregation: Annotated[Aggregation, UsedBy.RL_LOSS] = _preset(
        "token-mean",
        "Says how the tokens' losses are aggregated: `token-mean`, `sequence-mean`, `sequence-sum`, "
        "`constant`, or `module:function`.",
    )
    clip: Annotated[Clip, UsedBy.RL_LOSS] = _preset(
        Clip(), "Bounds the ratio to the old policy, which differs from 1 only with several `updates`."
    )
    kl: Annotated[Kl, UsedBy.RL_LOSS] = _preset(
        Kl(), "Penalizes the KL divergence from the reference model, which is the one that RL began with."
    )
    entropy_bonus: Annotated[float, UsedBy.RL_LOSS] = _preset(
        0.0, "The coefficient of each token's entropy, which is subtracted from the loss.", ge=0, le=1
    )
    updates: Annotated[Updates, UsedBy.RL_LOSS] = _preset(Updates(), "Makes several optimizer updates in each step.")
    sampling: Annotated[Sampling, UsedBy.STEPS] = _preset(
        DEFAULT["sampling"],
        "Chooses the groups that fill a batch: `all`, `dynamic` (those whose rewards differ), or `module:function`.",
    )
    max_rounds: Annotated[int, UsedBy.STEPS] = _preset(
        8, "The most batches that `sampling` may draw for a step, before it makes do with what it has.", ge=1, le=100
    )
    round_size: Annotated[int | None, ReadBy.TRAINER, UsedBy.STEPS] = Field(
        default=None,
        ge=1,
        le=2**18,
        description="The number of prompts that `sampling` draws in each round. Groups beyond `training.batchSize` "
        "are discarded. Defaults to `training.batchSize`.",
    )
    filter_metric: Annotated[Text | None, ReadBy.TRAINER, UsedBy.STEPS] = Field(
        default=None,
        description="What `sampling` compares in place of the whole reward: one reward, by the LABEL or LABEL.KEY of "
        "its metric `reward/LABEL`.",
    )
    overlong_penalty: Annotated[OverlongPenalty, UsedBy.RL_LOSS] = _preset(
        OverlongPenalty(), "Lowers the reward of a completion that comes near the length limit."
    )
    mask_cut_off: Annotated[bool, UsedBy.RL_LOSS] = _preset(
        False, "If true, a truncated completion is scored, but is masked out of the loss."
    )
    expert: Annotated[Expert | None, ReadBy.TRAINER, Needs.UPDATES] = Field(
        default=None, description="Mixes demonstrations into each batch."
    )
    importance_sampling: Annotated[
        Literal["truncated", "icepop", "dppo", "none"] | None, ReadBy.TRAINER, UsedBy.RL_LOSS
    ] = Field(
        default=None,
        description="Weighs each token by its probability under the trainer over that under the engine. `icepop` and "
        "`dppo` also mask the tokens that are far off. Defaults to `truncated` if vLLM samples in low "
        "precision, `rollout.maxStaleness` is above 0, the mode is `learn` or `importanceCap` is given, "
        "and otherwise to `none`.",
    )
    importance_cap: Annotated[float | None, ReadBy.TRAINER, UsedBy.RL_LOSS] = Field(
        default=None,
        ge=1,
        description=f"The largest importance weight. Defaults to {DEFAULT_CAP:g}. `icepop` masks a token above it, "
        f"and its default is {ICEPOP_CAP:g}.",
    )
    importance_floor: Annotated[float | None, UsedBy.RL_LOSS] = Field(
        default=None,
        gt=0,
        le=1,
        description=f"`icepop` masks a token whose importance weight is below this. Defaults to {ICEPOP_FLOOR}.",
    )
    dppo_threshold: Annotated[float | None, UsedBy.RL_LOSS] = Field(
        default=None,
        gt=0,
        le=1,
        description="`dppo` masks a token whose probability has moved this far from the engine's, in the direction "
        f"that its advantage pushes it. Defaults to {DPPO_THRESHOLD}.",
    )
    discount: Annotated[float, UsedBy.RL_LOSS] = _preset(
        1.0, "The discount factor for later tokens' rewards, in `batch-normalized` and `gae`.", ge=0, le=1
    )
    gae_lambda: Annotated[float, UsedBy.RL_LOSS] = _preset(
        0.95, "GAE's lambda, which trades bias for variance in ppo.", ge=0, le=1
    )
    critic: Annotated[Critic, UsedBy.RL_LOSS] = _preset(Critic(), "The value model of ppo.")
    teacher: Annotated[CurveName | None, ReadBy.TRAINER, UsedBy.RL_LOSS] = Field(
        default=None,
        description="The one of `auxiliaryModels` that the policy is distilled from. `distill` needs one, and any RL "
        "algorithm may have one besides its rewards.",
    )
    teacher_top_k: Annotated[int | None, UsedBy.RL_LOSS] = Field(
        default=None,
        ge=1,
        le=256,
        description="Learns the teacher's probabilities of this many likeliest tokens at each position. By default, "
        "only the sampled token's counts, as its advantage.",
    )
    teacher_weight: Annotated[float | None, UsedBy.RL_LOSS] = Field(
        default=None, gt=0, le=1000, description="The weight of the teacher's term beside the rewards'. Defaults to 1."
    )
    beta: float = _preset(
        0.1, "DPO's beta. A higher value keeps the model closer to the reference model.", gt=0, le=1000
    )
    label_smoothing: float = _preset(
        0.0, "The share of preference pairs that are assumed to be labelled the wrong way round.", ge=0, le=0.5
    )

    rules = cel_rules(_RULES)

    @property
    def is_online(self) -> bool:
        """Whether it learns from completions that it samples, as RL does, and not from a fixed data set."""
        return self.name in ONLINE

    @property
    def learns_from_pairs(self) -> bool:
        return self.name in PAIRWISE

    @property
    def trains_reward_model(self) -> bool:
        """Whether the model gives a conversation a score, in place of predicting its tokens."""
        return self.name == "reward-model"

    @property
    def has_critic(self) -> bool:
        return self.name == "ppo"

    @property
    def has_reference(self) -> bool:
        return self.name == "dpo" or self.kl.coefficient > 0

    @property
    def samples_per_row(self) -> int:
        """The number of samples that one row of the data adds to a batch."""
        return self.group_size if self.is_online else 1

    @property
    def compares_within_groups(self) -> bool:
        return self.advantage in GROUP_ADVANTAGES

    @property
    def min_group_size(self) -> int:
        """The fewest completions for which an advantage is defined."""
        return 2 if self.compares_within_groups else 1

    @property
    def functions(self) -> dict[str, str]:
        """The components that are a `module:function` of the user's, by their paths."""
        components = {field: getattr(self, field) for field in ("advantage", "loss", "aggregation", "sampling")}
        components["kl.estimator"] = self.kl.estimator
        return {path: name for path, name in components.items() if ":" in name}

    def learn_without_rewards(self) -> None:
        """Gives `distill` the defaults of a run that has no rewards to compare."""
        if self.name == "distill":
            _apply_preset(self, TEACHER_ALONE)

    def fit_mini_batches(self, batch_size: int, group_size: int) -> None:
        """Works out the count from `miniBatchSize`, or lowers a preset's to the completions of a step."""
        completions = batch_size * group_size
        if size := self.updates.mini_batch_size:
            _apply_preset(self, {"updates": {"miniBatches": math.ceil(batch_size / size)}})
        elif "mini_batches" not in self.updates.model_fields_set and self.updates.mini_batches > completions:
            _apply_preset(self, {"updates": {"miniBatches": completions}})

    @model_validator(mode="after")
    def _check_and_fill(self) -> Self:
        written = {to_camel(name): getattr(self, name) for name in self.model_fields_set | {"name"}}
        enforce(_RULES, {key: _as_written(value) for key, value in written.items()})
        _apply_preset(self, PRESETS[self.name])
        return self

    @model_serializer(mode="wrap")
    def _only_what_applies(self, dump: SerializerFunctionWrapHandler) -> Json:
        """Leaves out the fields that this algorithm refuses, so that the result is valid input."""
        components = {name: getattr(self, name) for name in ("name", *DEFAULT)}
        inapplicable = {field for field, when, _ in _INAPPLICABLE if when.holds(components)}
        return {key: value for key, value in dump(self).items() if key not in inapplicable}


def _as_written(value: object) -> object:
    return value.model_dump(by_alias=True, exclude_unset=True) if isinstance(value, Strict) else value


def _apply_preset(model: Strict, preset: Json) -> None:
    """Fills in the unset fields in place. They stay unset, since a manifest goes to the cluster as it was written."""
    for key, value in preset.items():
        name = to_snake(key)
        if isinstance(value, dict):
            section = getattr(model, name).model_copy()  # The default is shared by all instances.
            _apply_preset(section, value)
            vars(model)[name] = section
        elif name not in model.model_fields_set:
            vars(model)[name] = value
