"""The text of docs/porting.md, whose tables come from the list that also answers an unknown field."""

from nrl_api.schema.peer_settings import SETTINGS_BY_TOPIC, Setting

_INTRODUCTION = """# Coming from verl, TRL or NeMo-RL

```console
$ kubectl nrl validate -f run.yaml --set rollout.n=16
error: --set: spec.rollout.n: unknown field; verl's rollout.n is spec.algorithm.groupSize here
```

If you write one of their settings into a manifest, `validate` answers with ours. The tables below have all of those
answers. verl's names are without the prefix `actor_rollout_ref`, and some long names are without their first parts.
They are those of verl in January 2026, TRL 1.20, and NeMo-RL in August 2026.

Two recipes are ported whole: [verl's DAPO 32B](../examples/recipes/verl-dapo-32b.yaml) and
[NeMo-RL's `grpo_math_1B`](../examples/recipes/nemo-rl-grpo-math-1b.yaml). With a tiny model on CPUs, their losses and
updates equal those of a plain PyTorch statement of each recipe. Neither has been run with its real model or data.

## What stays different

- **Defaults.** A port must also carry over what the other framework has by default. The notes below name such values.
- **The optimizer** is always AdamW.
- **Weight decay** applies to every trained weight, as in verl's and NeMo-RL's FSDP backends. TRL and Megatron's own
  optimizer leave out biases and norms.
- **`group-normalized`** adds 10⁻⁴ to the standard deviation, as TRL does. verl adds 10⁻⁶.
- **Mini-batches** are drawn at random from the step's batch, and the data is shuffled in an order of our own.
- **`math`** has [its own rules](rewards.md#the-final-answer) for finding the answer, and gives 0 after truncation.
  To grade as before, name [your reward function](rewards.md#your-own-function), in verl's or TRL's form.
- **Dynamic sampling** trains on the groups that it has after `maxRounds`, where verl fails.
"""


def text() -> str:
    """Returns the page, without the notice that it is generated."""
    page = _INTRODUCTION
    for topic, settings in SETTINGS_BY_TOPIC.items():
        rows = [["nrl", "verl", "TRL", "NeMo-RL", "Note"], ["---"] * 5, *map(_cells, settings)]
        page += f"\n## {topic}\n\n" + "".join(f"| {' | '.join(row)} |\n" for row in rows)
    return page


def _cells(setting: Setting) -> list[str]:
    theirs = [", ".join(f"`{name}`" for name in names) for names in setting.theirs.values()]
    return [f"`{setting.ours}`" if setting.ours else "None", *theirs, setting.note]
