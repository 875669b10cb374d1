"""`model.configOverrides` gives the config that an edited config.json would, or is refused."""

import json

import pytest
from pydantic import ValidationError
from transformers import AutoConfig

from nrl_api.errors import UserError
from nrl_api.spec.training import Model
from nrl_api.storage.checkpoints import StoredCheckpoint
from nrl_api.storage.records import CheckpointManifest
from nrl_trainer.models import model_config
from nrl_trainer.models.model_config import LoadOptions
from nrl_trainer.preflight import parallelism, rehearsal
from nrl_trainer.resuming import experiment
from nrl_trainer.resuming.resume_points import ResumePoint
from tests.support.common import spec, tiny_model
from tests.support.trainer.checking import PLAIN, checked_inputs

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
LONGER = {"max_position_embeddings": 1024, "rope_parameters": YARN}
OLD_ROPE = {"rope_theta": 123.0, "rope_scaling": {"type": "linear", "factor": 2.0}}


def read(folder, document, overrides):
    """Returns the run's config, once it is known to equal that of the file which vLLM gets."""
    (folder / "config.json").write_text(json.dumps(document))
    options = LoadOptions(overrides)
    config = model_config.read(str(folder), options)
    (folder / "config.json").write_text(json.dumps(model_config.edited_document(str(folder), options)))
    assert AutoConfig.from_pretrained(folder).to_dict() == config.to_dict()
    return config


@pytest.mark.parametrize("rope", [OLD_ROPE, {"rope_parameters": {"rope_type": "default", "rope_theta": 123.0}}])
def test_rope_is_merged_in_whichever_form_the_file_has_it(tmp_path, rope):
    config = read(tmp_path, {"model_type": "llama"} | rope, LONGER)
    assert config.rope_parameters == YARN | {"rope_theta": 123.0}


@pytest.mark.parametrize("overrides", [{"text_config": {"rms_norm_eps": 0.5}}, {"text_config.rms_norm_eps": 0.5}])
@pytest.mark.parametrize("sizes", [{"text_config": {"vocab_size": 200000}}, {"vocab_size": 200000}])
def test_a_nested_config_keeps_its_other_keys(tmp_path, sizes, overrides):
    config = read(tmp_path, {"model_type": "qwen2_5_vl"} | sizes, overrides)
    assert config.text_config.rms_norm_eps == 0.5
    assert config.text_config.vocab_size == 200000


def test_rope_is_set_for_one_type_of_layer(tmp_path):
    overrides = {"rope_parameters": {"full_attention": {"factor": 8.0}}}
    rope = read(tmp_path, {"model_type": "gemma3_text"} | OLD_ROPE, overrides).rope_parameters
    assert rope["full_attention"]["factor"] == 8.0
    assert rope["full_attention"]["rope_theta"] == 123.0
    assert "factor" not in rope["sliding_attention"]


def test_what_transformers_derives_follows(tmp_path):
    document = {"model_type": "qwen3", "num_hidden_layers": 2, "sliding_window": 8}
    config = read(tmp_path, document, {"use_sliding_window": True, "max_window_layers": 1})
    assert config.layer_types == ["full_attention", "sliding_attention"]
    assert config.sliding_window == 8


def test_null_is_a_value(tmp_path):
    assert read(tmp_path, {"model_type": "mistral"}, {"sliding_window": None}).sliding_window is None


@pytest.mark.parametrize(
    ("model_type", "overrides", "words"),
    [
        ("llama", {"rms_norm_esp": 1}, "rms_norm_esp: .* no such key; did you mean rms_norm_eps"),
        ("llama", {"rope_parameters": YARN | {"factr": 2}}, "rope_parameters.factr: .* did you mean factor"),
        ("llama", {"rope_parameters": {"factor": 2.0}}, "factor: has no effect on the default RoPE"),
        ("llama", {"rope_parameters": {"rope_type": "yran"}}, "rope_type: .* did you mean yarn"),
        ("llama", {"rope_parameters": {"rope_type": "yarn"}}, "transformers refuses the config: .*factor"),
        ("llama", {"rope_parameters": 2}, "rope_parameters: must be a mapping"),
        ("llama", {"rope_scaling": YARN}, "rope_scaling: .* use rope_parameters"),
        ("llama", {"hidden_size": "wide"}, "transformers refuses the config: .*hidden_size"),
        ("gpt2", {"hidden_size": 12}, "use n_embd"),
        ("qwen3", {"sliding_window": 8}, "sliding_window: transformers sets it to None"),
        ("gemma3", {"sliding_window": 8}, "use text_config.sliding_window"),
        ("gemma3", {"text_config": {"sliding_widow": 8}}, "text_config.sliding_widow: .* did you mean"),
        ("gemma3_text", {"rope_parameters": YARN}, "rope_type: .* it has full_attention, sliding_attention"),
    ],
)
def test_an_override_that_would_not_work_is_refused(tmp_path, model_type, overrides, words):
    with pytest.raises(UserError, match=f"^spec.model.configOverrides.*{words}"):
        read(tmp_path, {"model_type": model_type}, overrides)


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ({"text_config": {"dtype": "half"}}, "set spec.model.dtype"),
        ({"quantization_config": {"bits": 4}}, "describes the model's files"),
        ({"text_config": 1, "text_config.head_dim": 2}, "give one or the other"),
    ],
)
def test_the_spec_refuses_what_no_model_takes(overrides, words):
    with pytest.raises(ValidationError, match=words):
        Model.model_validate({"name": "org/model", "configOverrides": overrides})


def test_a_key_that_vllm_ignores_needs_the_other_engine(tmp_path):
    config = read(tmp_path, {"model_type": "gpt_oss"}, {"rms_norm_eps": 0.01})
    (problem,) = parallelism.model_problems(spec(rollout={"engine": "vllm"}), config)
    assert "vLLM would ignore this gpt_oss model's rms_norm_eps" in problem
    assert parallelism.model_problems(spec(rollout={"engine": "transformers"}), config) == []


@pytest.mark.integration
def test_the_preflight_the_export_and_a_rehearsal_have_them(tmp_path):
    model = {"name": str(tiny_model(tmp_path / "model")), "configOverrides": LONGER}
    inputs = checked_inputs(model=model, rollout={"maxNewTokens": 300})
    assert inputs.model.max_length > 300
    inputs.model.save_all_but_weights(tmp_path / "export", "float32")
    miniature = rehearsal.shrink(spec(PLAIN, model=model), tmp_path / "miniature").model
    assert miniature.config_overrides is None
    for folder in (tmp_path / "export", miniature.name):
        assert AutoConfig.from_pretrained(folder).rope_parameters.items() >= YARN.items()


@pytest.mark.integration
def test_a_critic_has_them_only_as_a_copy_of_the_policy(tmp_path):
    model = {"name": str(tiny_model(tmp_path)), "configOverrides": {"rms_norm_eps": 0.5}}
    copied = checked_inputs(model=model, algorithm={"name": "ppo"}).critic
    named = checked_inputs(model=model, algorithm={"name": "ppo", "critic": {"model": str(tmp_path)}}).critic
    assert copied.read_config().rms_norm_eps == 0.5
    assert named.read_config().rms_norm_eps == 1e-6


@pytest.mark.parametrize("kind", [{}, {"foreign": True}, {"foreign": True, "weights_only": True}])
def test_a_checkpoint_is_used_only_with_the_overrides_that_it_was_trained_with(tmp_path, kind):
    plain, longer = (experiment.identity(spec(model={"configOverrides": o}), "", "", None) for o in (None, LONGER))
    from_an_older_release = {key: value for key, value in plain.items() if key != "spec.model.configOverrides"}

    def resume(stored, current):
        manifest = CheckpointManifest.model_construct(step=1, identity=stored)
        experiment.require_same_experiment(ResumePoint(StoredCheckpoint(tmp_path, manifest), **kind), current, None)

    resume(longer, longer)
    resume(from_an_older_release, plain)
    for stored, current in ((longer, plain), (plain, longer), (from_an_older_release, longer)):
        with pytest.raises(UserError, match=r"^spec\.model\.configOverrides changed"):
            resume(stored, current)
