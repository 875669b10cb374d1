"""A model's own code runs only with `model.trustRemoteCode`, and only that of its pinned commit."""

import pytest

from nrl_api.errors import UserError
from nrl_api.spec.training import Model
from nrl_trainer.hub.client import HubClient
from nrl_trainer.models import pretrained
from nrl_trainer.preflight import parallelism, rehearsal
from tests.support.common import spec, tiny_model
from tests.support.trainer import custom_model
from tests.support.trainer.checking import PLAIN, checked_inputs, refused

TRUST = {"trustRemoteCode": True}


@pytest.fixture
def folder(tmp_path):
    return custom_model.build(tmp_path / "scaled")


def read(folder, **fields):
    return pretrained.read_config(Model.model_validate({"name": str(folder)} | fields), str(folder))


def class_name(config):
    return type(pretrained.build_meta_model(config)).__name__


@pytest.mark.integration
def test_without_trust_no_code_is_downloaded_and_the_error_names_the_field(hub, folder):
    hub.push_folder("models/org/scaled", folder)
    message = refused(model={"name": "org/scaled"}).message
    assert "org/scaled needs its own code" in message
    assert "set spec.model.trustRemoteCode" in message
    assert "config.json" in hub.downloads
    assert not [name for name in hub.downloads if name.endswith(".py")]


@pytest.mark.integration
def test_the_code_is_that_of_the_pinned_commit_and_the_export_has_it(hub, folder, tmp_path):
    code = {file.name: file.read_text() for file in folder.glob("*.py")}
    hub.push_folder("models/org/scaled", folder)
    inputs = checked_inputs(model={"name": "org/scaled"} | TRUST)
    assert type(inputs.model.tokenizer).__name__ == "ScaledTokenizer"

    (folder / "modeling_scaled.py").write_text("raise ImportError('the newer commit')")
    hub.push_folder("models/org/scaled", folder)
    hub_model = inputs.model.source
    path = pretrained.fetch(hub_model, HubClient(inputs.hub_commits), weights=False)
    assert class_name(pretrained.read_config(hub_model, path)) == "ScaledForCausalLM"
    with pytest.raises(UserError, match="cannot import the model's code: the newer commit"):
        pretrained.read_config(hub_model, pretrained.fetch(hub_model, weights=False))

    inputs.model.save_all_but_weights(tmp_path / "export", "float32")
    assert {file.name: file.read_text() for file in (tmp_path / "export").glob("*.py")} == code
    assert class_name(read(tmp_path / "export", **TRUST)) == "ScaledForCausalLM"


@pytest.mark.parametrize(
    ("file", "auto_map"),
    [
        ("config.json", custom_model.AUTO_MAP | {"AutoModel": "org/other--modeling.Model"}),
        ("config.json", {"AutoConfig": "other--configuration.Config"}),
        ("tokenizer_config.json", {"AutoTokenizer": ["org/other--tokenization.Tokenizer", None]}),
        ("tokenizer_config.json", ["/elsewhere/tokenization.Tokenizer", None]),
    ],
)
def test_code_from_elsewhere_is_refused_before_any_is_imported(hub, folder, file, auto_map):
    for code in folder.glob("*.py"):
        code.write_text("raise RuntimeError('it was imported')")
    custom_model.edit(folder / file, auto_map=auto_map)
    model = Model.model_validate({"name": str(folder)} | TRUST)
    for read_part in (pretrained.read_config, pretrained.read_tokenizer):
        with pytest.raises(UserError, match=f"trustRemoteCode: the auto_map in {file} names .* no commit pins it"):
            read_part(model, str(folder))
    assert hub.requests == []


def test_a_known_type_takes_its_own_code_only_with_trust(folder, tmp_path):
    auto_map = {"AutoModelForCausalLM": custom_model.AUTO_MAP["AutoModelForCausalLM"]}
    custom_model.edit(folder / "config.json", model_type="llama", auto_map=auto_map)
    trusted = read(folder, **TRUST, configOverrides={"rms_norm_eps": 0.5})
    assert class_name(trusted) == "ScaledForCausalLM"
    assert class_name(read(folder)) == "LlamaForCausalLM"
    assert class_name(read(folder, configOverrides={"rms_norm_eps": 0.5})) == "LlamaForCausalLM"

    (problem,) = parallelism.model_problems(spec(training={"backend": "megatron"}), trusted)
    assert "megatron cannot run the model's own code" in problem
    with pytest.raises(UserError, match="rehearse cannot shrink a model that runs its own code"):
        rehearsal.shrink(spec(PLAIN, model={"name": str(folder)} | TRUST), tmp_path / "miniature")


def test_a_change_of_the_code_changes_the_fingerprint(folder):
    model = pretrained.Pretrained(str(folder), None, [], 128, Model.model_validate({"name": str(folder)} | TRUST))
    before = model.fingerprint()
    (folder / "modeling_scaled.py").write_text("")
    assert model.fingerprint() != before


@pytest.mark.integration
def test_the_trust_does_not_reach_another_model(folder, tmp_path):
    message = refused(
        model={"name": str(tiny_model(tmp_path / "policy"))} | TRUST,
        algorithm={"name": "ppo", "critic": {"model": str(folder)}},
        auxiliaryModels=[{"name": "judge", "model": str(folder), "engine": "transformers", "maxNewTokens": 4}],
        rewards=[{"name": "judge", "prompt": "{reply}"}],
    ).problems
    assert {problem.partition(":")[0] for problem in message} == {
        "spec.algorithm.critic.model",
        "spec.auxiliaryModels[0].model",
    }
    assert all("only spec.model may run" in problem for problem in message)
