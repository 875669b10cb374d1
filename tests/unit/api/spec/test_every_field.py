"""No field is accepted and ignored: in every kind of run it is used, or refused, or warned of.

`USED_BY` says which part of a run reads each field, and `RUNS` which parts each kind of run has. A new field fails here
until it has its place in `USED_BY`.
"""

import ast
from functools import cache

import pytest
from pydantic import ValidationError
from pydantic.alias_generators import to_snake

from nrl_api.schema import openapi
from nrl_api.spec import unused_fields
from nrl_api.spec.root import Spec
from nrl_operator.manifests.merge import merge
from tests.support.common import CHECKOUT, EXAMPLES, PROGRAM, manifest, spec, write_manifest

NODES = {path: node for path, node, _ in openapi.fields(openapi.schema_of(Spec))}
FIELDS = [path for path, node in NODES.items() if "properties" not in node.get("items", node)]

POD_KEYS = {"nodeSelector", "tolerations[]", "podTemplate", "env[]"}  # Their sections' other fields stand for them.

# The longest entry that a field begins with counts. The run must have all the parts that the entry names.
USED_BY = {
    "pods": "cluster storage retries deadlines code env envFrom mounts image profile queue priority services project "
    "fsGroup suspend sweep resume.count ttlSecondsAfterFinished keepClusterSeconds checkpoints.gracePeriodSeconds",
    "program": "entrypoint framework",
    "loop": "mode debug monitors model.name model.revision model.dtype model.chatTemplate algorithm.name "
    "model.configOverrides model.trustRemoteCode model.tokenizer model.fromRun "
    "training.seed resumeFrom.path data.maxTokens data.maxPromptTokens data.eval buffer.kind",
    "rows": "data.systemPrompt data.templateArgs data.overlong",
    "train-rows": "data.train data.mixture data.shuffle",
    "train-rows engines": "data.mixture[].rewards data.mixture[].workflow data.mixture[].environment "
    "algorithm.groupSize",
    "engines": "rewards auxiliaryModels workflow environment sandbox data.replyPrefix rollout",
    "rl": "data.eval[].rewards data.eval[].samples data.eval[].temperature data.eval[].passAt data.eval[].passReward "
    "data.eval[].passLabel data.eval[].topP data.eval[].topK data.eval[].maxNewTokens "
    "data.eval[].workflow data.eval[].environment",
    "engines trainer": "rollout.weightSync",
    "engines train-rows updates": "rollout.maxStaleness data.curriculum",
    "engines updates": "training.routerReplay",
    "trainer": "model.lora training.backend training.maxTokensPerDevice training.sharePrompts training.offload "
    "training.parallelism",
    "steps": "training.steps training.epochs training.traceSteps monitors.gpus",
    "batches": "training.batchSize",
    "steps rl": "algorithm.advantage algorithm.sampling algorithm.maxRounds algorithm.roundSize "
    "algorithm.filterMetric buffer",
    "loss": "algorithm.loss algorithm.aggregation",
    "loss pairs": "algorithm.beta algorithm.labelSmoothing",
    "updates": "checkpoints training.learningRate training.schedule training.maxGradNorm training.recomputeActivations "
    "training.freezeRouter training.optimizer model.lora.dropout evaluation.atStart evaluation.atEnd "
    "resumeFrom.state resume.rewind warmUp data.warmUp evaluation.everySteps",
    "updates rl": "algorithm.kl algorithm.entropyBonus algorithm.updates algorithm.overlongPenalty "
    "algorithm.importanceSampling algorithm.importanceCap algorithm.importanceFloor algorithm.dppoThreshold "
    "algorithm.maskCutOff algorithm.discount algorithm.expert data.expert algorithm.clip algorithm.teacher "
    "algorithm.teacherTopK algorithm.teacherWeight",
    "updates rl train-rows": "data.mixture[].teacher",
    "updates critic": "algorithm.gaeLambda algorithm.critic",
    "measuring": "evaluation.run",
}
NEEDS = {field: set(parts.split()) for parts, fields in USED_BY.items() for field in fields.split()}

OFFLINE = {"rewards": None}
EVALUATE = {"mode": "evaluate", "data": {"train": None, "eval": [{"path": "org/held"}]}}
BUFFER = {"buffer": {"kind": "files", "path": "/workspace/buffer"}}
LEARNING = "loop trainer steps batches updates loss"
RUNS = {
    "grpo": ({}, f"{LEARNING} rl engines rows train-rows"),
    "ppo": ({"algorithm": {"name": "ppo"}}, f"{LEARNING} rl critic engines rows train-rows"),
    "workflow": ({"workflow": {"name": "tasks:solve"}}, f"{LEARNING} rl engines rows train-rows"),
    "sft": (OFFLINE | {"algorithm": {"name": "sft"}}, f"{LEARNING} rows train-rows"),
    "dpo": (OFFLINE | {"algorithm": {"name": "dpo"}}, f"{LEARNING} pairs rows train-rows"),
    "generate": (BUFFER | {"mode": "generate"}, "loop steps batches rl engines rows train-rows"),
    "learn": (BUFFER | OFFLINE | {"mode": "learn", "data": None}, f"{LEARNING} rl"),
    "evaluate": (EVALUATE, "loop measuring rl engines rows"),
    "evaluate ppo's checkpoint": (
        EVALUATE | {"algorithm": {"name": "ppo"}, "resumeFrom": {"path": "/workspace/run"}},
        "loop measuring trainer rl engines rows",
    ),
    "evaluate sft": (EVALUATE | OFFLINE | {"algorithm": {"name": "sft"}}, "loop measuring trainer batches loss rows"),
    "program": (PROGRAM, "program"),
}

SET = {"path": "org/data"}
JUDGE = {"name": "judge", "model": "org/judge"}
RANKS = {"cluster": {"trainer": {"gpus": 2}}, "training": {"backend": "megatron"}}
# What a section needs beside the field under test, and values that the schema alone does not suggest.
COMPANIONS = {
    "data.train": {"data": {"train": SET}},
    "data.mixture": {"data": {"train": None}},
    "data.mixture[].rewards": {"data": {"train": None}, "rewards": None},
    "data.warmUp": {"data": {"warmUp": SET}, "warmUp": {"steps": 1}},
    "warmUp": {"data": {"warmUp": SET}, "warmUp": {"steps": 1}},
    "data.expert": {"data": {"expert": SET}, "algorithm": {"expert": {"share": 0.5}}},
    "algorithm.expert": {"data": {"expert": SET}, "algorithm": {"expert": {"share": 0.5}}},
    "algorithm.clip": {"algorithm": {"updates": {"passes": 2}}},
    "algorithm.importanceFloor": {"algorithm": {"importanceSampling": "icepop"}},
    "algorithm.dppoThreshold": {"algorithm": {"importanceSampling": "dppo"}},
    "algorithm.kl": {"algorithm": {"kl": {"coefficient": 0.5}}},
    "algorithm.maxRounds": {"algorithm": {"sampling": "dynamic"}},
    "algorithm.teacher": {"auxiliaryModels": [JUDGE]},
    "algorithm.teacherTopK": {"auxiliaryModels": [JUDGE], "algorithm": {"teacher": "judge"}},
    "algorithm.teacherWeight": {"auxiliaryModels": [JUDGE], "algorithm": {"teacher": "judge"}},
    "data.mixture[].teacher": {"auxiliaryModels": [JUDGE], "data": {"train": None}},
    "algorithm.roundSize": {"algorithm": {"sampling": "dynamic"}},
    "algorithm.filterMetric": {"algorithm": {"sampling": "dynamic"}},
    "algorithm.overlongPenalty": {"algorithm": {"overlongPenalty": {"share": 0.5}}},
    "algorithm.critic.revision": {"algorithm": {"critic": {"model": "org/critic"}}},
    "training.parallelism": RANKS,
    "training.parallelism.virtualStages": merge(RANKS, {"training": {"parallelism": {"pipeline": 2}}}),
    "training.schedule.finalShare": {"training": {"schedule": {"decay": "linear"}}},
    "training.schedule.startShare": {"training": {"schedule": {"warmUpSteps": 2}}},
    "monitors.gpus": {"cluster": {"trainer": {"gpus": 1}}},
    "evaluation.atStart": {"data": {"eval": [SET]}},
    "evaluation.atEnd": {"data": {"eval": [SET]}},
    "rollout.weightSync.everySteps": {"rollout": {"maxStaleness": 2}},
    "rollout.weightSync.delta": {"cluster": {"rollout": {}}},
    "rollout.quantization": {"cluster": {"trainer": {"gpus": 1}}},
    "workflow": {"workflow": {"name": "tasks:solve"}},
    "workflow.tools": {},
    "evaluation.everySteps": {"data": {"eval": [SET]}},
    "resumeFrom": {"resumeFrom": {"path": "/workspace/run"}},
    "resume.rewind": {"resume": {"rewind": {"step": 1}}},
    "model.fromRun": {"model": {"name": None, "fromRun": {"name": "sft"}}},
    "buffer": {"buffer": {"kind": "sql"}},
    "buffer.url": {"buffer": {"kind": "sql", "path": None}},
    "framework": {"entrypoint": ["python"]},
}
ITEMS = {
    "data.mixture": SET | {"name": "a"},
    "data.eval": SET | {"samples": None},
    "auxiliaryModels": JUDGE,
    "rewards": {"name": "own:reward"},
}
GENERATED = {"path": "own:row", "rows": 4}
ENVIRONMENT = {"kind": "verifiers", "name": "quiz"}
ENVIRONMENT_OF = {"port": {"kind": "openenv", "image": "quiz"}}
REWARD_OF = {"pattern": "regex", "ignoreCase": "exact", "thinkTag": "format", "answerTag": "format"}
REWARD_OF |= {"targetTokens": "length", "model": "judge", "prompt": "judge", "maxScore": "judge"}
QUANTITIES = {"cpu": "2", "memory": "3Gi", "disk": "3Gi", "maxOutput": "2Mi"}
VALUES = {
    "data.overlong": "fail",
    "algorithm.clip.dual": 3,
    "model.fromRun.checkpoint": "best",
    "training.optimizer.betas": [0.5, 0.5],
    "data.eval[].passAt": [1],
    "buffer.url": "postgresql://host/database",
    "rollout.weightSync.method": "checkpoint",
    "training.parallelism": 2,
    "rollout.weightSync.bucketSize": "1Mi",
    "rollout.maxStoredSize": "1Mi",
    "sandbox.folders": ["/app"],
    "monitors.wandb.url": "https://example.com",
    "monitors.mlflow.url": "https://example.com",
    "algorithm.name": "rloo",
    "mode": "generate",
}


def entry(table, field):
    """The value of the longest key that the field begins with."""
    keys = [key for key in table if field == key or field.startswith((f"{key}.", f"{key}["))]
    return table[max(keys, key=len)] if keys else None


def other_value(node):
    """One that is valid by itself, and not the default."""
    default = node.get("default")
    if "enum" in node:
        return next(value for value in node["enum"] if value != default)
    by_type = {
        "boolean": lambda: not default,
        "integer": lambda: (default or 1) + 1,
        "number": lambda: max(0.25, node.get("minimum", 0)),
        "string": lambda: "own:part" if ":[A-Za-z_]" in node.get("pattern", "") else "judge",
        "array": lambda: [other_value(node["items"])],
        "object": lambda: {"x": 1},
    }
    return by_type[node["type"]]()


def changes_for(field):
    """A change to a spec that gives the field another value, along with all that it needs."""
    value = entry(VALUES, field) or QUANTITIES.get(field.rpartition(".")[2]) or other_value(NODES[field])
    keys = field.split(".")
    companions = entry(COMPANIONS, field) or {}
    for depth in reversed(range(len(keys))):
        key = keys[depth].removesuffix("[]")
        if key == "rewards" and (kind := REWARD_OF.get(keys[-1])):
            value = {"name": kind, **({"prompt": "{reply}"} if kind == "judge" else {}), **value}
            companions = merge(companions, {"auxiliaryModels": [JUDGE]} if kind == "judge" else {})
        if key == "environment":
            value = ENVIRONMENT_OF.get(keys[-1], ENVIRONMENT) | value
        if key == "workflow" and depth and keys[-1] != "tools":
            value = {"name": "tasks:solve"} | value
        if keys[-1] in ("rows", "firstRow") and key in ("train", "mixture", "eval", "warmUp", "expert"):
            value = GENERATED | value
        if key != keys[depth]:
            value = [ITEMS["rewards" if key == "rewards" else ".".join([*keys[:depth], key])] | value]
        value = {key: value}
    return combined(companions, value)


def combined(one, other):
    """Unlike `merge`, this keeps nulls, which remove a field from the base."""
    both = {key: combined(one[key], other[key]) for key in one.keys() & other.keys() if isinstance(one[key], dict)}
    return one | other | both


def is_accepted_in_silence(base, field):
    try:
        changed = spec(base, **changes_for(field))
    except ValidationError:
        return False
    warned_of = [line.partition(":")[0].removeprefix("spec.") for line in unused_fields.warnings(changed)]
    return not entry(dict.fromkeys(warned_of, True), field)


def test_every_field_has_a_part_that_uses_it():
    assert [field for field in FIELDS if entry(NEEDS, field) is None] == []
    assert [key for key in NEEDS if key not in NODES] == []


@pytest.mark.parametrize(
    "field", [field for field in FIELDS if entry(NEEDS, field) != {"pods"} and not POD_KEYS & set(field.split("."))]
)
def test_a_field_is_accepted_in_silence_only_by_a_run_that_uses_it(field):
    silent = {name for name, (base, _) in RUNS.items() if is_accepted_in_silence(base, field)}
    users = {name for name, (_, parts) in RUNS.items() if entry(NEEDS, field) <= set(parts.split())}
    assert silent <= users
    assert silent, "no run accepts the value that this test gave it; see COMPANIONS and VALUES"


@cache
def names_that_the_code_reads():
    folders = ("crds", "operator", "trainer", "kubectl_nrl")
    trees = (ast.parse(file.read_bytes()) for folder in folders for file in (CHECKOUT / folder).rglob("*.py"))
    return {node.attr for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Attribute)}


# These sections are handed on whole to Kubernetes or a library, or their fields are looked up by name.
HANDED_ON = ("tolerations[]", "valueFrom", "envFrom[]", "mounts[]", "wandb", "columns", "retries")


@pytest.mark.integration
def test_the_code_reads_every_field():
    own = [field.split(".") for field in FIELDS if not set(field.split(".")) & set(HANDED_ON)]
    assert [".".join(keys) for keys in own if to_snake(keys[-1]) not in names_that_the_code_reads()] == []


@pytest.mark.parametrize("name", RUNS)
def test_a_run_with_its_defaults_filled_in_has_no_warning(name):
    filled = spec(RUNS[name][0])
    assert unused_fields.warnings(type(filled).model_validate(filled.document())) == []


@pytest.mark.parametrize("name", EXAMPLES)
def test_no_example_has_a_field_without_effect(nrl, name):
    code, _, err = nrl("validate", "-f", EXAMPLES[name])
    assert err == ""
    assert code == 0


def test_validate_says_why_a_field_has_no_effect(nrl, tmp_path):
    document = manifest(**EVALUATE, training={"learningRate": 0.1})
    code, _, err = nrl("validate", "-f", write_manifest(tmp_path / "run.yaml", document))
    assert err == "warning: spec.training.learningRate: has no effect, since the mode evaluate changes no weights\n"
    assert code == 0
