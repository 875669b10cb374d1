"""Bad specs that concern algorithms, modes and evaluation."""

SFT = {"algorithm": {"name": "sft"}, "rewards": None}
SET = {"path": "org/data"}
FILES = {"buffer": {"kind": "files", "path": "/workspace/buffer"}}
EVALUATE = {"mode": "evaluate", "data": {"eval": [SET]}}
LEARN = FILES | {"mode": "learn", "data": None, "rewards": None}
NO_COMPLETIONS = "sft, dpo and reward-model sample no completions"


def _algorithm(field, words, **fields):
    return {"algorithm": fields}, f"spec.algorithm.{field}", words


def _taught(algorithm, *teachers):
    sources = [SET | {"name": f"source{index}"} for index in range(len(teachers))]
    mixture = [source | {"teacher": name} if name else source for source, name in zip(sources, teachers, strict=True)]
    models = [{"name": "large", "model": "org/large"}]
    return {"algorithm": algorithm, "auxiliaryModels": models, "data": {"train": None, "mixture": mixture}}


BAD_SPECS = [
    _algorithm("name", "did you mean grpo?", name="grop"),
    _algorithm("loss", "clipped", loss="cliped"),
    _algorithm("beta", "only for dpo", beta=0.2),
    _algorithm("critic", "only for ppo", critic={"learningRate": 1e-4}),
    _algorithm("discount", "an advantage for each token", discount=0.9),
    _algorithm("clip", "no ratio to clip", name="rloo", clip={"high": 0.3}),
    _algorithm("maxRounds", "leaves groups out", name="dapo", sampling="all", maxRounds=2),
    _algorithm("kl", "needs a coefficient", kl={"estimator": "k2"}),
    _algorithm("overlongPenalty", "needs a share", overlongPenalty={"factor": 2}),
    _algorithm("kl", "only for an RL algorithm", name="dpo", kl={"coefficient": 0.1}),
    _algorithm("aggregation", "is only for", name="dpo", aggregation="token-mean"),
    _algorithm("loss", "only for an RL algorithm", name="sft", loss="cispo"),
    _algorithm("loss", "only for sft", loss="likelihood"),
    _algorithm("loss", "only for dpo", name="sft", loss="sigmoid"),
    _algorithm("advantage", "needs the critic", advantage="gae"),
    _algorithm("advantage", "leave the critic unused", name="ppo", advantage="batch-normalized"),
    _algorithm("groupSize", "compares a prompt's completions", name="rloo", groupSize=1),
    _algorithm("groupSize", "compares a prompt's completions", name="reinforce++", advantage="leave-one-out"),
    _algorithm("groupSize", "dynamic sampling", name="ppo", sampling="dynamic"),
    _algorithm("importanceSampling", "only for an RL algorithm", name="dpo", importanceSampling="icepop"),
    _algorithm("importanceCap", "no weights to cap", importanceSampling="none", importanceCap=2),
    _algorithm("importanceFloor", "needs importanceSampling: icepop", importanceFloor=0.25),
    _algorithm("dppoThreshold", "needs importanceSampling: dppo", importanceSampling="icepop", dppoThreshold=0.1),
    _algorithm("critic.revision", "needs critic.model", name="ppo", critic={"revision": "main"}),
    _algorithm("expert", "needs data.expert", expert={"share": 0.5}),
    ({"data": {"expert": SET}}, "spec.data.expert", "needs algorithm.expert"),
    ({"warmUp": {"steps": 2}}, "spec.warmUp", "needs data.warmUp"),
    ({"data": {"warmUp": SET}}, "spec.data.warmUp", "needs warmUp"),
    (SFT | {"warmUp": {"steps": 2}, "data": {"warmUp": SET}}, "spec.warmUp", "is SFT itself"),
    ({"algorithm": {"name": "dpo"}}, "spec.rewards", NO_COMPLETIONS),
    ({"algorithm": {"name": "reward-model"}}, "spec.rewards", NO_COMPLETIONS),
    (SFT | {"data": {"curriculum": {}}}, "spec.data.curriculum", "only for RL in the mode train"),
    (
        {"algorithm": {"name": "reward-model"}, "rewards": None, "model": {"lora": {}}},
        "spec.model.lora",
        "its new head",
    ),
    _algorithm("beta", "only for dpo", name="reward-model", beta=0.2),
    (SFT | {"rollout": {"temperature": 0.5}}, "spec.rollout.temperature", NO_COMPLETIONS),
    (SFT | {"cluster": {"rollout": {"replicas": 1}}}, "spec.cluster.rollout", NO_COMPLETIONS),
    (SFT | {"data": {"eval": [SET | {"samples": 4}]}}, "spec.data.eval", NO_COMPLETIONS),
    (SFT | FILES | {"mode": "generate"}, "spec.mode", "need an RL algorithm"),
    (SFT | FILES, "spec.buffer.kind", "only RL's training completions"),
    _algorithm("roundSize", "leaves groups out", roundSize=64),
    _algorithm("filterMetric", "leaves groups out", name="dapo", sampling="all", filterMetric="math"),
    _algorithm("updates.miniBatchSize", "not both", updates={"miniBatches": 2, "miniBatchSize": 4}),
    _algorithm("clip.dual", "by clip.high alone", name="cispo", clip={"dual": 3}),
    _algorithm("kl", "needs a coefficient", kl={"limit": 10}),
    ({"data": {"overlong": "truncate-left"}, "workflow": {"name": "a:b"}}, "spec.data.overlong", "whole messages"),
    _algorithm("teacher", "required for distillation", name="distill"),
    _algorithm("teacher", "required for distillation", teacherTopK=8),
    _algorithm("teacher", "required for distillation", advantage="none"),
    _algorithm("teacher", "auxiliaryModels lacks", teacher="large"),
    _algorithm("teacher", "only for an RL algorithm", name="sft", teacher="large"),
    (_taught({"name": "distill"}, "large", None), "spec.algorithm.teacher", "each source"),
    (_taught({}, "large", "other"), "spec.data.mixture", "auxiliaryModels lacks"),
    (_taught({}, "large") | FILES | {"mode": "generate"}, "spec.data.mixture", "only the run that learns"),
    (_taught({"name": "distill", "groupSize": 1}, "large"), "spec.algorithm.groupSize", "advantage: none"),
    (_taught({}, "large") | {"rewards": None}, "spec.rewards", "required for RL"),
    (SFT | {"rollout": {"topP": 0.9}}, "spec.rollout.topP", NO_COMPLETIONS),
    ({"mode": "evaluate"}, "spec.data.eval", "required in the mode evaluate"),
    ({"mode": "generate"}, "spec.buffer.kind", "must be files or sql"),
    (FILES | {"mode": "generate", "data": {"eval": [SET]}}, "spec.data.eval", "changes no weights"),
    (FILES | {"mode": "learn", "rewards": None}, "spec.data", "takes its rows from the buffer"),
    (LEARN | {"rewards": [{"name": "math"}]}, "spec.rewards", "samples only for data.eval"),
    (LEARN | {"rollout": {"maxNewTokens": 8}}, "spec.rollout.maxNewTokens", "samples only for data.eval"),
    (LEARN | {"algorithm": {"groupSize": 4}}, "spec.algorithm.groupSize", "writer chose it"),
    (EVALUATE | SFT | {"algorithm": {"name": "dpo"}}, "spec.mode", "against itself"),
    (EVALUATE | {"data": {"eval": [SET | {"rewards": [{"name": "exact"}]}]}}, "spec.rewards", "would score nothing"),
    (EVALUATE | {"checkpoints": {"best": {}}}, "spec.checkpoints.best", "needs the mode train or learn"),
    (EVALUATE | {"cluster": {"rollout": {"replicas": 1}}}, "spec.cluster.rollout", "without a trainer"),
    ({"evaluation": {"run": "/workspace/run"}}, "spec.evaluation.run", "needs the mode evaluate"),
    ({"evaluation": {"everySteps": 3}}, "spec.evaluation.everySteps", "needs data.eval"),
    ({"data": {"eval": [SET, SET]}}, "spec.data.eval", "its own name"),
    ({"data": {"eval": [SET | {"passAt": [4]}]}}, "spec.data.eval[0].passAt", "needs samples: 4"),
]
