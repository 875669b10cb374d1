"""An algorithm is a preset of parts, each of which a manifest may override."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, SerializerFunctionWrapHandler, model_serializer, model_validator
from pydantic.alias_generators import to_camel, to_snake

from nrl_api.errors import either
from nrl_api.schema.base import NO_CRD_DEFAULT, Json, Strict
from nrl_api.schema.cel import Predicate, ValidationRule, among, differs, given, refuse, rules_of, unused
from nrl_api.schema.string_types import Text, Word, part
from nrl_api.spec.presets import DEFAULT, OFFLINE, ONLINE, PRESETS, Name

DEFAULT_CAP = 2.0
ICEPOP_FLOOR = 0.5
ICEPOP_CAP = 5.0
DPPO_THRESHOLD = 0.2
_BY_GROUP = ("group-normalized", "group-centered", "leave-one-out")
_POLICY_LOSSES = ("clipped", "sequence-clipped", "cispo", "reinforce")
Advantage = Annotated[str, part(*_BY_GROUP, "batch-normalized", "gae")]
Loss = Annotated[str, part(*_POLICY_LOSSES, "likelihood", "sigmoid")]
Estimator = Annotated[str, part("k1", "k2", "k3")]
Aggregation = Annotated[str, part("token-mean", "sequence-mean", "sequence-sum", "constant")]
Sampling = Annotated[str, part("all", "dynamic")]


def _preset(default: object, description: str, **limits: Any) -> Any:
    """A field whose default is GRPO's, and which another preset may fill otherwise."""
    return Field(default=default, description=description, json_schema_extra=NO_CRD_DEFAULT, **limits)


class Clip(Strict):
    low: float = _preset(0.2, "The ratio to the old policy counts down to 1 − this.", ge=0, le=1)
    high: float = _preset(0.2, "And up to 1 + this.", ge=0, le=1000)


class Kl(Strict):
    coefficient: float = _preset(0.0, "Its factor. With 0 there is no reference model.", ge=0, le=1000)
    estimator: Estimator = _preset("k3", "`k1`, `k2`, `k3`, or `module:function`.")
    in_reward: bool = _preset(False, "True takes it from each token's reward. False adds it to the loss.")


class Updates(Strict):
    passes: int = _preset(1, "Times that a step goes through its batch.", ge=1, le=64)
    mini_batches: int = _preset(1, "Updates in each pass, each on its share of the batch.", ge=1, le=1024)


class OverlongPenalty(Strict):
    share: float = _preset(0.0, "It grows over this last share of `rollout.maxNewTokens`. 0 is none.", ge=0, le=1)
    factor: float = _preset(1.0, "What the longest reply loses of its reward.", ge=0, le=1000)


class Expert(Strict):
    share: float = Field(gt=0, le=0.9, description="Rows of `data.expert` join each batch, to be this share of it.")
    weight: float | None = Field(
        default=None, gt=0, le=1, description="Their SFT loss's share of the whole loss. Unset: `share`."
    )


class Critic(Strict):
    model: Text | None = Field(
        default=None, description="A hub id or a folder, with the policy's tokenizer. Unset: `spec.model.name`."
    )
    revision: Word | None = Field(default=None, description="A branch, tag or commit of that model.")
    learning_rate: float = _preset(1e-5, "Its learning rate, which stays constant.", ge=0, le=1)
    value_clip: float = _preset(0.2, "How far a step's updates may move a value.", gt=0, le=10**6)
    warm_up_steps: int = _preset(0, "The first steps of RL, in which only the critic learns.", ge=0, le=10**9)


def _is(field: str, *values: str) -> Predicate:
    """As it is given, or else as the preset has it."""
    presets = [name for name in ONLINE if (DEFAULT | PRESETS[name])[field] in values]
    return among(field, *values) | (~given(field) & among("name", *presets))


def _only_for(*names: str) -> tuple[Predicate, str]:
    return ~among("name", *names), f"is only for {'an RL algorithm' if names == ONLINE else either(names)}"


_COMPARES = _is("advantage", *_BY_GROUP)
_FOR_RL = (
    *("groupSize", "advantage", "clip", "kl", "entropyBonus", "updates", "sampling", "maxRounds", "discount"),
    *("overlongPenalty", "maskCutOff", "expert", "importanceSampling", "importanceCap"),
)
# Each field, when it would do nothing, and what to say then.
_IDLE: tuple[tuple[str, Predicate, str], ...] = (
    *((field, *_only_for(*ONLINE)) for field in _FOR_RL),
    ("aggregation", *_only_for(*ONLINE, "sft")),
    *((field, *_only_for("ppo")) for field in ("gaeLambda", "critic")),
    *((field, *_only_for("dpo")) for field in ("beta", "labelSmoothing")),
    ("clip", _is("loss", "reinforce"), "the loss reinforce has no ratio to clip"),
    ("maxRounds", _is("sampling", "all"), "needs a sampling that leaves groups out"),
    ("discount", _COMPARES, "needs an advantage for each token, such as batch-normalized or gae"),
)
_ALONE = among("groupSize", 1) | (~given("groupSize") & among("name", "ppo", "reinforce++"))
_REFUSALS = (
    *(unused(field, when, message) for field, when, message in _IDLE),
    ValidationRule(
        "kl",
        given("kl.estimator", "kl.inReward") & ~given("kl.coefficient") & ~among("name", "ppo", "reinforce++"),
        "needs a coefficient, which is 0 in this preset",
    ),
    ValidationRule(
        "overlongPenalty",
        given("overlongPenalty.factor") & ~given("overlongPenalty.share") & differs("name", "dapo"),
        "needs a share, which is 0 in this preset",
    ),
    ValidationRule("loss", among("loss", *_POLICY_LOSSES) & among("name", *OFFLINE), "is only for an RL algorithm"),
    ValidationRule("loss", among("loss", "likelihood") & differs("name", "sft"), "likelihood is only for sft"),
    ValidationRule("loss", among("loss", "sigmoid") & differs("name", "dpo"), "sigmoid is only for dpo"),
    ValidationRule(
        "advantage", among("advantage", "gae") & differs("name", "ppo"), "gae needs the critic of name: ppo"
    ),
    ValidationRule(
        "advantage",
        among("name", "ppo") & among("advantage", *_BY_GROUP, "batch-normalized"),
        "would leave the critic unused; use gae, or another algorithm",
    ),
    ValidationRule(
        "groupSize", _ALONE & _COMPARES, "must be 2 or more, since this advantage compares a prompt's replies"
    ),
    ValidationRule("groupSize", _ALONE & among("sampling", "dynamic"), "must be 2 or more for dynamic sampling"),
    unused("importanceCap", among("importanceSampling", "none"), "importanceSampling: none has no weights to cap"),
    unused("importanceFloor", ~among("importanceSampling", "icepop"), "needs importanceSampling: icepop"),
    unused("dppoThreshold", ~among("importanceSampling", "dppo"), "needs importanceSampling: dppo"),
    unused("critic.revision", ~given("critic.model"), "needs critic.model"),
)


class Algorithm(Strict):
    name: Name = Field(default="grpo", description="The preset. The defaults below are those of `grpo`.")
    group_size: int = _preset(8, "Replies sampled for each prompt.", ge=1, le=1024)
    advantage: Advantage = _preset(
        DEFAULT["advantage"],
        "`group-normalized`, `group-centered`, `leave-one-out`, `batch-normalized`, `gae`, or `module:function`.",
    )
    loss: Loss = _preset(
        DEFAULT["loss"],
        "`clipped`, `sequence-clipped`, `cispo` or `reinforce`; `likelihood` for sft and `sigmoid` for dpo; "
        "or `module:function`.",
    )
    aggregation: Aggregation = _preset(
        "token-mean",
        "How the tokens' losses add up: `token-mean`, `sequence-mean`, `sequence-sum`, `constant`, or "
        "`module:function`.",
    )
    clip: Clip = _preset(Clip(), "The bounds of the loss's ratio, which differs from 1 only with several `updates`.")
    kl: Kl = _preset(Kl(), "A penalty for straying from the model that RL began with.")
    entropy_bonus: float = _preset(0.0, "The factor of each token's entropy, which is taken from the loss.", ge=0, le=1)
    updates: Updates = _preset(Updates(), "Several optimizer updates for each step.")
    sampling: Sampling = _preset(
        DEFAULT["sampling"],
        "Which groups fill a batch: `all`, `dynamic` (those whose rewards differ), or `module:function`.",
    )
    max_rounds: int = _preset(8, "Batches that `sampling` may draw for a step, before it makes do.", ge=1, le=100)
    overlong_penalty: OverlongPenalty = _preset(OverlongPenalty(), "Lowers the reward of a reply near the limit.")
    mask_cut_off: bool = _preset(False, "A reply that ran into the limit is scored, but not learned from.")
    expert: Expert | None = Field(default=None, description="Mixes demonstrations into each batch.")
    importance_sampling: Literal["truncated", "icepop", "dppo", "none"] | None = Field(
        default=None,
        description="Weighs each token by its probability under the trainer over that under the engine. `icepop` and "
        "`dppo` also mask the tokens that are far off. Unset: `truncated` if vLLM samples in low precision, "
        "`rollout.maxStaleness` is above 0, the mode is `learn` or `importanceCap` is given, and otherwise `none`.",
    )
    importance_cap: float | None = Field(
        default=None,
        ge=1,
        description=f"The largest such weight. Unset: {DEFAULT_CAP:g}. `icepop` masks a token above it, and its "
        f"default is {ICEPOP_CAP:g}.",
    )
    importance_floor: float | None = Field(
        default=None, gt=0, le=1, description=f"`icepop` masks a token whose weight is below it. Unset: {ICEPOP_FLOOR}."
    )
    dppo_threshold: float | None = Field(
        default=None,
        gt=0,
        le=1,
        description="`dppo` masks a token whose probability has moved this far from the engine's, the way that its "
        f"advantage pushes it. Unset: {DPPO_THRESHOLD}.",
    )
    discount: float = _preset(1.0, "Of later tokens' rewards, for `batch-normalized` and `gae`.", ge=0, le=1)
    gae_lambda: float = _preset(0.95, "GAE's trade of bias for variance, for ppo.", ge=0, le=1)
    critic: Critic = _preset(Critic(), "The value model of ppo.")
    beta: float = _preset(0.1, "For dpo: higher keeps the model closer to the one that it began as.", gt=0, le=1000)
    label_smoothing: float = _preset(0.0, "For dpo: the share of pairs taken to be the wrong way round.", ge=0, le=0.5)

    rules = rules_of(_REFUSALS)

    @property
    def is_online(self) -> bool:
        return self.name in ONLINE

    @property
    def has_critic(self) -> bool:
        return self.name == "ppo"

    @property
    def has_reference(self) -> bool:
        return self.name == "dpo" or self.kl.coefficient > 0

    @property
    def samples_per_row(self) -> int:
        return self.group_size if self.is_online else 1

    @property
    def compares_within_groups(self) -> bool:
        return self.advantage in _BY_GROUP

    @property
    def min_group_size(self) -> int:
        """That has an advantage."""
        return 2 if self.compares_within_groups else 1

    @property
    def functions(self) -> dict[str, str]:
        """The parts that are the user's own, by their fields."""
        parts = {name: getattr(self, name) for name in ("advantage", "loss", "aggregation", "sampling")}
        return {name: value for name, value in (parts | {"kl.estimator": self.kl.estimator}).items() if ":" in value}

    def limit_mini_batches(self, completions: int) -> None:
        """Lowers a preset's count to the completions of a step. A count that the manifest gives stays."""
        if "mini_batches" not in self.updates.model_fields_set and self.updates.mini_batches > completions:
            _fill(self, {"updates": {"miniBatches": completions}})

    @model_validator(mode="after")
    def _check_and_fill(self) -> Self:
        stated = {to_camel(name): getattr(self, name) for name in self.model_fields_set | {"name"}}
        refuse(_REFUSALS, {key: _as_written(each) for key, each in stated.items()})
        _fill(self, PRESETS[self.name])
        return self

    @model_serializer(mode="wrap")
    def _only_what_applies(self, dump: SerializerFunctionWrapHandler) -> Json:
        parts = {name: getattr(self, name) for name in ("name", *DEFAULT)}
        idle = {field for field, when, _ in _IDLE if when.holds(parts)}
        return {key: value for key, value in dump(self).items() if key not in idle}


def _as_written(value: object) -> object:
    return value.model_dump(by_alias=True, exclude_unset=True) if isinstance(value, Strict) else value


def _fill(model: Strict, preset: Json) -> None:
    """In place, and without counting as set: a manifest goes to the cluster as it was written."""
    for key, value in preset.items():
        name = to_snake(key)
        if isinstance(value, dict):
            vars(model)[name] = below = getattr(model, name).model_copy()
            _fill(below, value)
        elif name not in model.model_fields_set:
            vars(model)[name] = value
