"""What the docs and the skill tell people to type must exist."""

import inspect
import re
import shlex

import pytest
import typer
import yaml

from kubectl_nrl.completion import flags_of
from kubectl_nrl.main import app, normalized
from nrl import Client, Run
from tests.support.common import CHECKOUT

SKILL = CHECKOUT / "skills/launch-rlrun/SKILL.md"
PAGES = [SKILL, *sorted(CHECKOUT.glob("*.md")), *sorted(CHECKOUT.glob("docs/*.md"))]
ROOT = typer.main.get_command(app)


def commands(text):
    """Each `kubectl nrl …` in code, and each span that is a verb with flags, such as `launch --follow`."""
    blocks = re.findall(r"^```.*?^```", text, re.DOTALL | re.MULTILINE)
    prose = re.sub(r"^```.*?^```", "", text, flags=re.DOTALL | re.MULTILINE)
    spans = [" ".join(span.split()) for span in re.findall(r"`([^`]+)`", prose)]
    short = [f"kubectl nrl {span}" for span in spans if " " in span and span.split()[0] in ROOT.commands]
    for line in [*"\n".join(blocks).replace("\\\n", " ").splitlines(), *spans, *short]:
        for command in re.findall(r"kubectl nrl (.*?)(?= # | \| | && |[;)]|$)", line):
            yield command.strip()


def mistakes(command):
    plain = re.sub(r"""'[^']*'|"[^"]*\"""", "TEXT", command)
    words = normalized([word for word in re.split(r"[][\s|\\,]+", plain) if word])
    verb = ROOT if words[0].startswith("-") else ROOT.commands.get(words[0])
    if not verb:
        return [] if re.fullmatch("[A-Z…]+", words[0]) else [words[0]]
    ours = words[: words.index("--")] if "--" in words else words
    return [word for word in ours if re.match("--?[a-zA-Z]", word) and word.partition("=")[0] not in flags_of(verb)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_verb_and_flag_on_a_page_exists(page):
    assert {command: wrong for command in commands(page.read_text()) if (wrong := mistakes(command))} == {}


def test_a_wrong_verb_or_flag_would_be_found():
    page = "`kubectl nrl lanch`, `stop RUN\n[--now]`\n```console\nkubectl nrl -n a list -A \\\n -x -- -y # -z\n```"
    assert sorted(word for command in commands(page) for word in mistakes(command)) == ["--now", "-x", "lanch"]


def test_the_skills_commands_parse_as_they_are_written():
    skill_commands = list(commands(SKILL.read_text()))
    assert {"launch", "status", "stop", "debug"} <= {command.split()[0] for command in skill_commands}
    for command in skill_commands:
        verb, *arguments = normalized(shlex.split(command))
        ROOT.commands[verb].make_context(verb, arguments)


def test_the_skill_is_in_the_agent_skills_format():
    nothing, front, body = SKILL.read_text().split("---\n", 2)
    fields = yaml.safe_load(front)
    assert nothing == ""
    assert fields.keys() <= {"name", "description", "license", "compatibility", "metadata", "allowed-tools"}
    assert fields["name"] == SKILL.parent.name
    assert re.fullmatch(r"(?=.{1,64}$)[a-z0-9]+(-[a-z0-9]+)*", fields["name"])
    assert 0 < len(fields["description"]) <= 1024
    assert len(fields["compatibility"]) <= 500
    assert len(body.splitlines()) < 500


def test_the_skills_manifest_is_valid(nrl, tmp_path):
    (text,) = re.findall(r"```yaml\n(.*?)```", SKILL.read_text(), re.DOTALL)
    (tmp_path / "run.yaml").write_text(text)
    assert nrl("validate", "-f", tmp_path / "run.yaml", "-o", "name") == (0, "rlrun.nrl.dev/gsm8k\n", "")


def test_agents_are_pointed_to_files_that_exist():
    links = re.findall(r"\]\((.+?)\)", (CHECKOUT / "AGENTS.md").read_text())
    assert [CHECKOUT / link for link in links] == [CHECKOUT / "CONTRIBUTING.md", SKILL]
    assert all((CHECKOUT / link).is_file() for link in links)


def test_both_stages_on_their_page_are_valid(nrl, tmp_path):
    (text,) = re.findall(r"```yaml\n(.*?)```", (CHECKOUT / "docs/sft-then-rl.md").read_text(), re.DOTALL)
    for name, document in zip(("sft", "grpo"), text.split("---\n"), strict=True):
        (tmp_path / "run.yaml").write_text(document)
        assert nrl("validate", "-f", tmp_path / "run.yaml", "-o", "name") == (0, f"rlrun.nrl.dev/{name}\n", "")


def test_the_clients_page_has_each_method_with_its_parameters():
    page = (CHECKOUT / "docs/python.md").read_text()
    for owner in (Client, Run):
        for name, method in inspect.getmembers(owner, inspect.isfunction):
            if not name.startswith("_"):
                (documented,) = re.findall(rf"\| (?:`\w+\([^`]*`, )*`{name}\(([^`]*)\)`", page)
                parameters = [parameter.partition("=")[0] for parameter in documented.split(", ") if parameter]
                assert parameters == list(inspect.signature(method).parameters)[1:]
