"""Completion through the real kubectl. The kubectl that the plugin then asks for names is a stand-in."""

import shutil
import sys
import time
import tomllib

import pytest

from e2e.cluster import tools
from e2e.cluster.shell import run
from kubectl_nrl import completion, options
from kubectl_nrl.completion import CobraDirective, ShellCompletion, complete
from kubectl_nrl.main import app
from nrl_api.names import RESOURCE
from tests.support.common import CHECKOUT
from tests.support.plugin.doctor_world import World, named

RUNS = ["gsm8k", "gsm8k-long", "sums"]


@pytest.fixture
def real_kubectl():
    tools.clients()
    return shutil.which("kubectl")


@pytest.fixture
def world(tmp_path, monkeypatch):
    world = World(tmp_path, monkeypatch)
    world.change(objects={RESOURCE: list(map(named, RUNS))})
    return world


@pytest.fixture
def tab(real_kubectl, world, tmp_path):
    """With the programs that pyproject.toml declares, as an installer would write them.

    `real_kubectl` comes before `world`, which puts its stand-in first on the PATH.
    """
    for name, target in tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]["scripts"].items():
        (tmp_path / name).write_text(
            "#!{}\nfrom {} import {} as main\nmain()".format(sys.executable, *target.split(":"))
        )
        (tmp_path / name).chmod(0o755)

    def press(line):
        *choices, directive = run(real_kubectl, "__complete", "nrl", *line.split(" ")).splitlines()
        return [choice.partition("\t")[0] for choice in choices], directive

    return press


@pytest.mark.integration
def test_through_kubectl(tab, world):
    assert tab("") == ([command.name for command in app.registered_commands], ":4")
    assert tab("stop --no") == (["--no-wait"], ":4")
    assert tab("status --output=j") == (["json"], ":4")
    assert tab("launch -f ") == ([], ":0")
    assert world.calls == []
    assert tab("-n a status --context=b --kubeconfig c gs") == (RUNS[:2], ":4")
    (call,) = world.calls
    assert call["flags"] == {"--namespace": "a", "--context": "b", "--kubeconfig": "c", "--output": "name"}


@pytest.mark.parametrize(
    ("line", "choices"),
    [
        ("--ver", ["--version"]),
        ("-n ", ["research", "other"]),
        ("-n status doc", ["doctor"]),
        ("list --namespace=o", ["other"]),
        ("logs -f ", RUNS),
        ("status -o json ", RUNS),
        ("status -ojson s", ["sums"]),
        ("status sums ", []),
        ("status -- ", []),
        ("list ", []),
        ("doctor -f - -o ", ["json", "yaml"]),
        ("doctor --image ", []),
        ("doctor --image --fi", ["--filename"]),
        ("doctor --nothing=", []),
        ("nothing ", []),
    ],
)
def test_choices(world, line, choices):
    answer = complete(line.split(" "))
    assert list(answer.choices) == choices
    assert answer.directive == CobraDirective.NO_FILES


def test_every_verb_that_takes_a_run_completes_its_name(world):
    kinds = (options.Run, options.RunOrDirectory, options.OptionalRun)
    verbs = [
        command.name for command in app.registered_commands if command.callback.__annotations__.get("name") in kinds
    ]
    assert {"status", "stop"} <= set(verbs)
    assert {verb: list(complete([verb, ""]).choices) for verb in verbs} == dict.fromkeys(verbs, RUNS)


@pytest.mark.parametrize("trouble", [{"outage": "connection refused"}, {"delay": 60}, {"denied": [f"list {RESOURCE}"]}])
def test_it_is_quick_and_silent_without_a_cluster(world, monkeypatch, capfd, trouble):
    monkeypatch.setattr(completion, "_TIMEOUT_SECONDS", 0.5)
    world.change(**trouble)
    started = time.monotonic()
    assert complete(["status", ""]) == ShellCompletion()
    assert time.monotonic() - started < 10
    assert capfd.readouterr() == ("", "")
