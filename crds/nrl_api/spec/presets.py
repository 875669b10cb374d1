"""The presets, each of which says how an algorithm differs from GRPO. docs/algorithms.md names their papers."""

from typing import Any, Literal, get_args

Json = dict[str, Any]  # Importing it from `schema.base` would make the plugin load pydantic as it starts.
Name = Literal[
    "grpo", "dapo", "gspo", "dr-grpo", "cispo", "rloo", "reinforce++", "ppo", "distill", "sft", "dpo", "reward-model"
]
PAIRWISE: tuple[str, ...] = ("dpo", "reward-model")
OFFLINE: tuple[str, ...] = ("sft", *PAIRWISE)
ONLINE: tuple[str, ...] = tuple(name for name in get_args(Name) if name not in OFFLINE)

_KL_IN_REWARD: Json = {"estimator": "k1", "inReward": True}
# These three differ from GRPO in how they bound the ratio to the old policy, which is 1 in a step's first update.
_MINI_BATCHES: Json = {"updates": {"miniBatches": 4}}
DEFAULT: Json = {"advantage": "group-normalized", "loss": "clipped", "sampling": "all"}
TEACHER_ALONE: Json = {"groupSize": 1, "advantage": "none"}
PRESETS: dict[str, Json] = {
    "grpo": {},
    "dapo": {"clip": {"high": 0.28}, "sampling": "dynamic", "overlongPenalty": {"share": 0.2}, **_MINI_BATCHES},
    "gspo": {
        "loss": "sequence-clipped",
        "clip": {"low": 3e-4, "high": 4e-4},
        "aggregation": "sequence-mean",
        **_MINI_BATCHES,
    },
    "dr-grpo": {"advantage": "group-centered", "aggregation": "constant"},
    "cispo": {"loss": "cispo", "clip": {"low": 1.0, "high": 4.0}, **_MINI_BATCHES},
    "rloo": {"advantage": "leave-one-out", "loss": "reinforce", "aggregation": "sequence-sum", "kl": _KL_IN_REWARD},
    "reinforce++": {"groupSize": 1, "advantage": "batch-normalized", "kl": _KL_IN_REWARD | {"coefficient": 0.001}},
    "ppo": {"groupSize": 1, "advantage": "gae", "kl": _KL_IN_REWARD | {"coefficient": 0.001}},
    "distill": {},  # Besides its teacher. Without rewards, it has `TEACHER_ALONE`.
    "sft": {"loss": "likelihood"},
    "dpo": {"loss": "sigmoid"},
    "reward-model": {"loss": "sigmoid"},
}
