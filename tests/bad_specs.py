"""Specs that `validate` and the API server must both refuse: the changes, the field to blame, and words of ours."""

GPUS = {"trainer": {"replicas": 2, "gpus": 8}}
SCRATCH = {"mountPath": "/a", "emptyDir": {}}


def _megatron(**parallelism):
    return {"training": {"backend": "megatron", "parallelism": parallelism}, "cluster": GPUS}


BAD_SPECS = [
    ({"training": {"step": 3}}, "spec.training.step", "did you mean steps?"),
    ({"training": {"learning_rate": 0.1}}, "spec.training.learning_rate", "did you mean learningRate?"),
    ({"groupSize": 4}, "spec.groupSize", "did you mean spec.algorithm.groupSize?"),
    ({"model": None}, "spec.model", "required"),
    ({"training": {"steps": 0}}, "spec.training.steps", "greater than or equal to 1"),
    ({"training": {"steps": "3"}}, "spec.training.steps", "whole number"),
    ({"training": {"steps": True}}, "spec.training.steps", "whole number"),
    ({"training": {"maxGradNorm": 0}}, "spec.training.maxGradNorm", "greater than 0"),
    ({"algorithm": {"groupSize": 1}}, "spec.algorithm.groupSize", "greater than or equal to 2"),
    ({"rollout": {"engine": "vlm"}}, "spec.rollout.engine", "did you mean vllm?"),
    ({"rollout": {"temperature": 0}}, "spec.rollout.temperature", "0.01"),
    ({"rewards": []}, "spec.rewards", "at least 1"),
    ({"rewards": [{"name": "maths"}]}, "spec.rewards[0].name", "math, or module:function"),
    ({"rewards": [{"name": "math"}, {"name": "math"}]}, "spec.rewards", "2 times"),
    ({"data": {"train": {"path": "a.jsonl", "split": "test"}}}, "spec.data.train.split", "only a Hugging Face"),
    ({"training": {"parallelism": {"tensor": 2}}, "cluster": GPUS}, "spec.training.parallelism.tensor", "megatron"),
    (
        {"training": {"backend": "megatron", "parallelism": {"tensor": 3}}, "cluster": GPUS},
        "spec.training.parallelism",
        "tensor (3) × pipeline (1) does not divide the 16 trainer GPUs; tensor may be 1, 2, 4 or 8",
    ),
    (_megatron(pipeline=3), "spec.training.parallelism", "pipeline may be 1, 2, 4, 8 or 16"),
    (_megatron(tensor=16), "spec.training.parallelism", "a layer would span nodes; tensor may be 1, 2, 4 or 8"),
    (_megatron(tensor=4, context=3), "spec.training.parallelism", "context may be 1, 2 or 4"),
    (_megatron(context=2) | {"model": {"dtype": "float32"}}, "spec.training.parallelism.context", "Transformer Engine"),
    (_megatron(context=2) | {"cluster": {"trainer": {"replicas": 2}}}, "spec.training.parallelism.context", "GPUs"),
    (_megatron(tensor=8, pipeline=3), "spec.training.parallelism", "pipeline may be 1 or 2"),
    (_megatron(tensor=3, pipeline=3), "spec.training.parallelism", "with the other sizes at 1, pipeline may be"),
    (_megatron(pipeline=4, expert=8), "spec.training.parallelism", "expert may be 1, 2 or 4"),
    (
        {"training": {"batchSize": 3}, "algorithm": {"groupSize": 4}, "cluster": GPUS},
        "spec.training.batchSize",
        "among 16 data-parallel ranks; batchSize may be 4 or more",
    ),
    ({"rollout": {"tensorParallel": 3}, "cluster": GPUS}, "spec.rollout.tensorParallel", "it may be 1, 2, 4 or 8"),
    ({"rollout": {"tensorParallel": 2, "engine": "transformers"}}, "spec.rollout.tensorParallel", "needs engine: vllm"),
    ({"rollout": {"engineArgs": {"a": 1}, "engine": "transformers"}}, "spec.rollout.engineArgs", "needs engine: vllm"),
    ({"rollout": {"maxStaleness": 1}, "cluster": GPUS}, "spec.rollout.maxStaleness", "needs cluster.rollout"),
    ({"rollout": {"weightSync": {"everySteps": 3}}}, "spec.rollout.weightSync.everySteps", "maxStaleness: 2 or more"),
    (
        {"rollout": {"weightSync": {"method": "ipc"}}, "cluster": {"rollout": {}}},
        "spec.rollout.weightSync.method",
        "ipc cannot reach",
    ),
    (
        {"rollout": {"weightSync": {"method": "broadcast"}}, "cluster": GPUS},
        "spec.rollout.weightSync.method",
        "GPUs of their own",
    ),
    ({"cluster": {"trainer": {"gpuType": "H100"}}}, "spec.cluster.trainer.gpuType", "needs gpus"),
    ({"cluster": {"rollout": {"gpus": 1, "gpuType": "H 100"}}}, "spec.cluster.rollout.gpuType", "label value"),
    ({"cluster": {"head": {"gpus": 1}}}, "spec.cluster.head.gpus", "unknown field"),
    ({"cluster": {"trainer": {"memory": "16GB"}}}, "spec.cluster.trainer.memory", "16Gi"),
    ({"cluster": {"trainer": {"cpu": 1.5}}}, "spec.cluster.trainer.cpu", 'write "1.5"'),
    ({"cluster": {"trainer": {"cpu": 0}}}, "spec.cluster.trainer.cpu", "positive"),
    ({"env": [{"name": "A", "value": 1}]}, "spec.env[0].value", "quotes"),
    ({"env": [{"name": "A"}, {"name": "A"}]}, "spec.env", "2 times"),
    ({"env": [{"name": "RAY_AUTH_TOKEN", "value": "x"}]}, "spec.env[0].name", "the operator sets"),
    ({"env": [{"name": "A", "valueFrom": {}}]}, "spec.env[0].valueFrom", "exactly one of"),
    ({"envFrom": [{"prefix": "A"}]}, "spec.envFrom[0]", "exactly one of"),
    ({"mounts": [{"mountPath": "/a", "hostPath": {"path": "/"}}]}, "spec.mounts[0].hostPath", "unknown field"),
    ({"mounts": [SCRATCH | {"configMap": {"name": "a"}}]}, "spec.mounts[0]", "exactly one of"),
    ({"mounts": [SCRATCH | {"mountPath": "/workspace"}]}, "spec.mounts[0].mountPath", "the operator mounts"),
    ({"mounts": [SCRATCH, SCRATCH]}, "spec.mounts", "2 times"),
    ({"mounts": [SCRATCH | {"mountPath": "/nrl/channel"}]}, "spec.mounts[0].mountPath", "the operator mounts"),
    ({"cluster": {"head": {"memory": 64}}}, "spec.cluster.head.memory", "with a unit"),
    ({"cluster": {"head": {"memory": "512m"}}}, "spec.cluster.head.memory", "with a unit"),
    ({"cluster": {"head": {"cpu": "2Gi"}}}, "spec.cluster.head.cpu", "cores"),
    ({"cluster": {"head": {"podTemplate": {"spek": {}}}}}, "spec.cluster.head.podTemplate.spek", "did you mean spec?"),
    ({"cluster": {"head": {"tolerations": [{"value": "a"}]}}}, "spec.cluster.head.tolerations[0]", "give a key"),
    (
        {"cluster": {"trainer": {"gpus": 1, "gpuType": "H100", "nodeSelector": {"nvidia.com/gpu.product": "T4"}}}},
        "spec.cluster.trainer.gpuType",
        "keep one",
    ),
    ({"data": {"train": {"path": "builtin:countng"}}}, "spec.data.train.path", "did you mean builtin:counting?"),
    ({"storage": {"claimName": "My Claim"}}, "spec.storage.claimName", "Kubernetes name"),
]
BAD_NAMES = ["Upper", "1st", "a.b", "under_score", "a" * 54]
