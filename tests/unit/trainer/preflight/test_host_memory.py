"""The estimate of host memory, and what the preflight makes of it."""

import re
import subprocess
import sys
from dataclasses import replace

import pytest
from transformers import AutoConfig

from kubectl_nrl.manifest.loading import load
from nrl_api.errors import UserError
from nrl_api.protocol.events import AttemptSummary
from nrl_api.protocol.job_config import TRAINER_COMMAND, JobConfig
from nrl_trainer.models.pretrained import build_meta_model
from nrl_trainer.preflight import host_footprint, host_memory
from nrl_trainer.preflight.gpus import GIB
from nrl_trainer.preflight.model_shape import ModelShape
from tests.support.common import CHECKOUT, spec, tiny_model
from tests.support.trainer.checking import PLAIN, checked_inputs, refused

# The sizes of Qwen3-8B.
CONFIG = AutoConfig.for_model(
    "qwen3", hidden_size=4096, intermediate_size=12288, num_hidden_layers=36, num_key_value_heads=8, vocab_size=151936
)
SHAPE = ModelShape.of(build_meta_model(CONFIG), 1536)
NODE = {"cluster": {"trainer": {"gpus": 8}}}
DISAGGREGATED = {"cluster": {"trainer": {"gpus": 8}, "rollout": {"gpus": 8}}}
WHOLE_SYNC = {"rollout": {"weightSync": {"delta": False}}}


def pods(base=NODE, shape=SHAPE, judge=0, **changes):
    return host_footprint.pod_needs(spec(base, **changes), shape, {"judge": judge})


def check(memory):
    run = spec(NODE, cluster={"trainer": {"memory": memory}})
    host_memory.require_fit(run, host_footprint.pod_needs(run, SHAPE, {}))


@pytest.mark.parametrize(
    ("base", "changes", "expected"),
    [
        (NODE, {}, 12),
        (NODE, {"training": {"backend": "megatron", "parallelism": {"tensor": 2}}}, 12),
        (NODE, {"cluster": {"trainer": {"replicas": 4}}}, 3),
        (NODE, {"algorithm": {"kl": {"coefficient": 0.1}}}, 16),
        (NODE, {"algorithm": {"name": "ppo", "kl": {"coefficient": 0}}}, 24),
        (NODE, {"checkpoints": {"background": False}}, 12),
        (NODE, {"model": {"lora": {"rank": 8}}}, 2),
        (DISAGGREGATED, {}, 14),
        (DISAGGREGATED, WHOLE_SYNC, 12),
        (DISAGGREGATED, WHOLE_SYNC | {"checkpoints": {"background": False}}, 0),
        (DISAGGREGATED, {"model": {"lora": {"rank": 8}}}, 0),
    ],
)
def test_the_bytes_that_a_parameter_adds_to_a_trainer_pod(base, changes, expected):
    larger = replace(SHAPE, outside_layers=SHAPE.outside_layers + 10**9)
    added = pods(base, larger, **changes)["trainer"].likely - pods(base, **changes)["trainer"].likely
    assert added / 10**9 == pytest.approx(expected)


def test_each_worker_of_vllm_keeps_two_adapters_and_no_base_weights():
    lora = {"rank": 16, "targets": ["o_proj"]}
    rollout = {"tensorParallel": 2}
    without, with_lora = (spec(NODE, model={"lora": settings}, rollout=rollout) for settings in (None, lora))
    added = host_footprint.engine_need(with_lora, SHAPE).likely - host_footprint.engine_need(without, SHAPE).likely
    adapter_bytes = 2 * 36 * 16 * (4096 + 4096)
    assert added == 2 * 2 * adapter_bytes


def test_engines_count_in_the_pods_that_have_them():
    engines = 8 * host_footprint.engine_need(spec(NODE), SHAPE).likely
    without_engines = pods(DISAGGREGATED, **WHOLE_SYNC)["trainer"]
    assert pods(NODE)["trainer"].likely - without_engines.likely == pytest.approx(engines)
    assert engines < pods(DISAGGREGATED)["rollout"].likely < engines + GIB


def test_an_auxiliary_model_on_a_cpu_adds_its_weights():
    judged = {"auxiliaryModels": [{"name": "judge", "model": "org/judge", "dtype": "bfloat16"}]}
    added = pods(judged, judge=10**9)["trainer"].likely - pods(judged)["trainer"].likely
    assert added == pytest.approx(2 * 10**9)


def test_the_quickstart_fits_a_machine_of_16_gb():
    quickstart = load(str(CHECKOUT / "examples/quickstart.yaml")).run.spec
    sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30, "vocab_size": 49152}
    heads = {"num_attention_heads": 9, "num_key_value_heads": 3}
    smollm2 = AutoConfig.for_model("llama", tie_word_embeddings=True, **sizes, **heads)
    needs = host_footprint.pod_needs(quickstart, ModelShape.of(build_meta_model(smollm2), 72), {})
    requests = host_memory.requests(needs)
    assert requests.trainer == "10Gi"
    assert requests.head == "2Gi"


def test_the_head_grows_with_the_batch():
    assert host_memory.requests(pods()).head == "2Gi"
    large = pods(shape=replace(SHAPE, max_length=16384), training={"batchSize": 512}, algorithm={"groupSize": 16})
    assert host_memory.requests(large).head == "8Gi"


@pytest.mark.parametrize(
    ("algorithm", "more_bytes"),
    [
        ({"kl": {"coefficient": 0.1}}, 12),
        ({"updates": {"miniBatches": 2}}, 12),
        ({"advantage": "batch-normalized"}, 60),
    ],
)
def test_the_head_has_room_for_an_algorithms_numbers_for_each_token(algorithm, more_bytes):
    run = spec(NODE)
    tokens = run.training.batch_size * run.algorithm.group_size * SHAPE.max_length
    assert pods(algorithm=algorithm)["head"].likely - pods()["head"].likely == pytest.approx(more_bytes * tokens)


def test_a_pod_that_cannot_hold_the_run_is_refused_with_a_size_that_passes(caplog):
    with pytest.raises(UserError) as error:
        check("64Gi")
    match = re.fullmatch(
        r"spec.cluster.trainer.memory: each trainer pod needs at least [\d.]+ GiB of host memory, and probably "
        r"[\d.]+ GiB, but its limit is 64.0 GiB; set cluster.trainer.memory=(\d+Gi)",
        str(error.value),
    )
    assert match, error.value
    check(match[1])
    assert caplog.text == ""


def test_one_that_probably_cannot_is_only_warned_of(caplog):
    check("110Gi")
    assert "A pod's memory may run out. spec.cluster.trainer.memory" in caplog.text


def test_a_run_that_ends_before_its_first_background_save_is_not_refused_for_one():
    assert pods(training={"steps": 25})["trainer"].least < 8 * GIB
    assert pods(training={"steps": 26})["trainer"].least > 12 * SHAPE.parameters


def test_a_local_run_is_only_warned_that_the_machine_is_too_small(caplog):
    run = spec()
    huge = replace(SHAPE, outside_layers=10**13)
    host_memory.compare_with_this_machine(run, host_footprint.pod_needs(run, huge, {}))
    assert "The memory may run out: the run needs at least" in caplog.text


def test_the_checks_refuse_a_small_pod_but_not_in_a_local_run(tmp_path):
    changes = {"model": {"name": str(tiny_model(tmp_path))}, "cluster": {"trainer": {"memory": "64Mi"}}}
    result = refused(**changes)
    assert result.cause == "BadInput"
    assert result.message.startswith("spec.cluster.trainer.memory: each trainer pod needs at least")
    assert checked_inputs(uid=None, **changes).memory_estimate


@pytest.mark.slow
def test_a_preflights_result_carries_the_estimate(tmp_path):
    run = spec(PLAIN, model={"name": str(tiny_model(tmp_path / "model"))})
    folders = {"run_directory": str(tmp_path / "run"), "channel": str(tmp_path), "door": str(tmp_path)}
    job_config = JobConfig(name="demo", uid="u1", attempt=1, spec=run, purpose="preflight", **folders)
    (tmp_path / "assignment.json").write_text(job_config.dumps())
    subprocess.run([sys.executable, *TRAINER_COMMAND, tmp_path / "assignment.json"], check=True)
    summary = AttemptSummary.model_validate_json((tmp_path / "verdict").read_bytes())
    assert summary.memory_estimate.document() == {"head": "2Gi", "trainer": "2Gi"}


def test_the_head_has_room_for_the_routes_that_are_replayed():
    with_experts = replace(SHAPE, model_type="qwen3_moe", experts_per_token=8)
    replaying = pods(shape=with_experts)["head"]
    not_replaying = pods(shape=with_experts, training={"routerReplay": False})["head"]
    run = spec(NODE)
    tokens = run.training.batch_size * run.algorithm.group_size * SHAPE.max_length
    assert replaying.likely - not_replaying.likely == pytest.approx(4 * 36 * 8 * tokens)
