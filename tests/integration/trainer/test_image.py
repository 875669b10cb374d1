"""Broken images are made of this one, by hiding its libraries or putting others before them."""

import sys
from importlib import metadata

import pytest
import torch

from nrl_api.errors import SetupError
from nrl_trainer import failures
from nrl_trainer.preflight import image, libraries
from nrl_trainer.preflight.libraries import Pin
from tests.support.common import spec
from tests.support.trainer.checking import assert_lines, refused
from tests.support.trainer.world import needs

GPUS = {"cluster": {"trainer": {"gpus": 2}}}
MEGATRON = {"training": {"backend": "megatron"}}


def problems(thorough=False, **changes):
    with pytest.raises(SetupError) as error:
        image.check(spec(**changes), thorough=thorough)
    return error.value.problems


@pytest.fixture(autouse=True)
def installed(monkeypatch):
    needs("vllm")
    needs("megatron")
    monkeypatch.setenv("PATH", f"{sys.prefix}/bin")


@pytest.fixture
def hide(monkeypatch):
    real = libraries.find_spec
    return lambda *names: monkeypatch.setattr(
        libraries, "find_spec", lambda name: None if name in names else real(name)
    )


@pytest.fixture
def other_version(tmp_path, monkeypatch):
    def install(name):
        folder = tmp_path / f"{name.replace('-', '_')}-0.1.dist-info"
        folder.mkdir()
        (folder / "METADATA").write_text(f"Name: {name}\nVersion: 0.1\n")
        monkeypatch.syspath_prepend(tmp_path)
        metadata.MetadataPathFinder().invalidate_caches()

    return install


def test_this_image_passes_without_a_warning(caplog):
    line = image.check(spec(**GPUS | MEGATRON))
    assert all(f"{name} {metadata.version(name)}" in line for name in ("ray", "torch", "vllm", "megatron-core"))
    assert libraries.pins()["ray"] == Pin("==", metadata.version("ray"))
    assert caplog.text == ""


def test_only_what_the_run_needs_is_missed(hide):
    hide("vllm", "megatron.core", "transformer_engine", "math_verify", "datasets")
    lines = problems(**GPUS, training={"backend": "megatron", "parallelism": {"context": 2}})
    assert_lines(lines, "vllm is not", "megatron-core is not", "Transformer Engine", "math-verify>=", "datasets>=")
    minimal = {
        "rollout": {"engine": "transformers"},
        "rewards": [{"name": "a:b"}],
        "data": {"train": {"path": "a.jsonl"}},
    }
    assert "vllm" not in image.check(spec(**minimal))


def test_the_images_problems_come_with_the_others(hide):
    hide("vllm")
    result = refused(model={"name": "/absent"}, rollout={"engine": "vllm", "engineArgs": {"a": 1}})
    assert_lines(result.problems, "vllm is not installed here; use transformers", "no folder /absent")
    assert result.cause == "BadSetup"


def test_a_pod_needs_rays_command_and_jobs_api_and_a_local_run_neither(monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.delitem(sys.modules, "ray.dashboard.optional_deps", raising=False)
    monkeypatch.setitem(sys.modules, "aiohttp_cors", None)
    lines = problems()
    assert_lines(lines, "ray is not on PATH", "install ray[default]==")
    assert failures.describe(SetupError(*lines)).signature == "Broken Ray install"
    assert "ray 2" in image.check(spec(), local=True)


@pytest.mark.parametrize(("part", "words"), [("cuda.is_built", "without CUDA"), ("cudnn.version", "without cuDNN")])
def test_only_a_run_with_gpus_needs_a_torch_for_them(monkeypatch, part, words):
    module, function = part.split(".")
    monkeypatch.setattr(getattr(torch.backends, module), function, lambda: None)
    assert_lines(problems(**GPUS), words)
    assert "torch 2" in image.check(spec())


def test_another_version_is_refused_only_where_we_use_internals_and_the_user_has_not_chosen_it(other_version, caplog):
    for name in ("ray", "vllm", "megatron-core"):
        other_version(name)
    assert_lines(problems(**GPUS | MEGATRON), "add vllm==0.1 to spec.code.packages", "megatron-core is 0.1")
    assert "ray is 0.1, and nrl was made for ray==" in caplog.text
    chosen = {"code": {"packages": ["vllm[audio]==0.1", "Megatron_Core @ file:///wheels/core.whl"]}}
    assert "vllm 0.1" in image.check(spec(**GPUS | MEGATRON | chosen))
    assert_lines(problems(**chosen), "the only one that runs on CPUs")


def test_a_fork_is_the_users_choice(other_version, tmp_path, monkeypatch):
    other_version("vllm")
    (package := tmp_path / "libraries/0/my-vllm/vllm").mkdir(parents=True)
    (package / "__init__.py").touch()
    monkeypatch.syspath_prepend(package.parent)
    monkeypatch.delitem(sys.modules, "vllm", raising=False)
    assert "vllm (your fork)" in image.check(spec(**GPUS, code={"libraries": ["../my-vllm"]}))
    assert_lines(problems(**GPUS, code={"libraries": ["../another"]}), "vllm is 0.1")


@pytest.mark.parametrize(
    ("pin", "version", "admitted"),
    [
        ("==2.13.0", "2.13.0+cu130", True),
        ("==2.13.0", "2.13.1", False),
        (">=5.2", "5.10", True),
        (">=5.2", "5.1.9", False),
    ],
)
def test_pins(pin, version, admitted):
    assert Pin(pin[:2], pin[2:]).admits(version) is admitted


def test_only_a_thorough_check_imports_what_the_workers_do(tmp_path, monkeypatch):
    (tmp_path / "vllm.py").write_text("import os\nos.abort()")
    (tmp_path / "click.py").write_text("raise ValueError('too new')")
    (tmp_path / "datasets.py").write_text("raise OSError('libcuda.so.1: cannot open shared object file')")
    image.check(spec(**GPUS))
    monkeypatch.syspath_prepend(tmp_path)
    changes = GPUS | {"rewards": [{"name": "a:b"}]}
    assert "vllm" in image.check(spec(**changes))
    lines = problems(thorough=True, **changes)
    assert_lines(lines, "vllm cannot be imported: it was ended by a signal", "ray fails: ValueError: too new")


@pytest.mark.slow
@pytest.mark.parametrize("hardware", [{}, GPUS], ids=["cpus", "gpus"])
def test_this_image_passes_a_thorough_check(hardware):
    assert "megatron-core" in image.check(spec(**MEGATRON | hardware), thorough=True)
