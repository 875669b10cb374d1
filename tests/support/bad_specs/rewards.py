"""Bad specs that concern rewards, auxiliary models and their pods."""

from tests.support.common import PROGRAM

JUDGE = {"name": "judge", "prompt": "Mark {reply}"}
TEACHER = {"name": "teacher", "model": "org/teacher"}
_UNUSED = "only our trainer reads this"
_TWICE = [{"name": "math"}, {"name": "exact", "label": "math"}]


def _reward(**fields):
    return {"rewards": [fields]}


def _judged(cluster=None, **fields):
    return {"rewards": [JUDGE], "auxiliaryModels": [TEACHER | fields], "cluster": cluster or {}}


BAD_SPECS = [
    (_reward(name="regex"), "spec.rewards[0].pattern", "required for regex"),
    (_reward(name="judge"), "spec.rewards[0].prompt", "required for judge"),
    (_reward(name="math", pattern="a"), "spec.rewards[0].pattern", "only for regex, exact or judge"),
    (_reward(name="math", args={"a": 1}), "spec.rewards[0].args", "only for module:function"),
    (_reward(name="length", timeoutSeconds=3), "spec.rewards[0].timeoutSeconds", "only for math, regex, code or"),
    (_reward(name="mine:f", targetTokens=3), "spec.rewards[0].targetTokens", "only for length"),
    (_reward(name="exact", answerTag="a"), "spec.rewards[0].answerTag", "only for format"),
    (_reward(name="format", maxScore=5), "spec.rewards[0].maxScore", "only for judge"),
    (_reward(name="math", label="a b"), "spec.rewards[0].label", "letters, digits"),
    ({"rewards": _TWICE}, "spec.rewards", "its own label"),
    ({"data": {"eval": [{"path": "a/b", "rewards": _TWICE}]}}, "spec.data.eval[0].rewards", "its own label"),
    ({"rewards": [JUDGE]}, "spec.rewards", "not named in auxiliaryModels"),
    (_reward(name="reward-model"), "spec.rewards", "not named in auxiliaryModels"),
    (_judged() | {"rewards": [JUDGE | {"model": "other"}]}, "spec.rewards", "not named in auxiliaryModels"),
    ({"data": {"eval": [{"path": "a/b", "rewards": [JUDGE]}]}}, "spec.data.eval", "not named in auxiliaryModels"),
    (_judged() | {"auxiliaryModels": [TEACHER, TEACHER]}, "spec.auxiliaryModels", "its own name"),
    (_judged(engine="transformers", tensorParallel=2), "spec.auxiliaryModels[0].tensorParallel", "engine: vllm"),
    (_judged({"trainer": {"gpus": 1}}), "spec.cluster.auxiliary", "in a run with GPUs"),
    (_judged({"auxiliary": {"gpus": 3}}, tensorParallel=2), "spec.cluster.auxiliary.gpus", "a multiple of"),
    ({"cluster": {"auxiliary": {}}}, "spec.cluster.auxiliary", "needs auxiliaryModels"),
    ({"cluster": {"rewards": {"gpus": 1}}}, "spec.cluster.rewards.gpus", "unknown"),
    ({"rewards": None, "algorithm": {"name": "sft"}, "cluster": {"rewards": {}}}, "spec.cluster.rewards", "no rewards"),
    (PROGRAM | {"cluster": {"rewards": {}}}, "spec.cluster.rewards", _UNUSED),
    (PROGRAM | {"auxiliaryModels": [TEACHER]}, "spec.auxiliaryModels", _UNUSED),
]
