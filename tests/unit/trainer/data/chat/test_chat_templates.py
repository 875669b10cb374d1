"""A template of the user's own, text that has been through one already, and where a model stops."""

import copy
import json
import re
import shutil

import pytest

from nrl_api.errors import UserError
from nrl_api.spec.data import Data
from nrl_api.storage.checkpoints import StoredCheckpoint
from nrl_api.storage.records import CheckpointManifest
from nrl_trainer.code_snapshot import CodeSnapshot
from nrl_trainer.data.chat.renderer import ChatRenderer
from nrl_trainer.experience import Prompt
from nrl_trainer.resuming import experiment, resume_points
from nrl_trainer.rollout.sampler import RolloutRequest
from nrl_trainer.rollout.single_turn import SingleTurnSampler
from tests.support.common import spec, write_rows
from tests.support.trainer.checking import assert_lines, checked_inputs, refused
from tests.support.trainer.rows import (
    CHATML,
    DPO,
    SFT,
    assistant,
    byte_tokenizer,
    data_sets,
    marked,
    real_template_tokenizer,
    user,
)
from tests.support.trainer.templates import TEMPLATE_KINDS
from tests.support.trainer.workflow_bench import ScriptedRouter, sample_groups

CUSTOM_TEMPLATE = "{% for m in messages %}{{ m.content }}{{ '?' if m.role == 'user' else '</s>' }}{% endfor %}"
RUN = {"model": {"name": "model"}, "data": {"train": {"path": "sums.jsonl"}}, "rewards": [{"name": "exact"}]}


@pytest.fixture
def folder(project, tmp_path, monkeypatch):
    folder = shutil.copytree(project, tmp_path / "project")
    monkeypatch.chdir(folder)
    write_rows(folder / "sums.jsonl", [{"question": "1+1", "answer": "2"}])
    (folder / "own.jinja").write_text(CUSTOM_TEMPLATE)
    return folder


def with_template(name):
    return RUN | {"model": {"name": "model", "chatTemplate": name}}


def first_prompt(inputs):
    return inputs.model.tokenizer.decode(inputs.data.prompts.take(0, 1)[0].tokens)


def exported(inputs, folder):
    from transformers import AutoTokenizer, GenerationConfig

    inputs.model.save_all_but_weights(folder / "export", "float32")
    return AutoTokenizer.from_pretrained(folder / "export"), GenerationConfig.from_pretrained(folder / "export")


@pytest.mark.parametrize(
    ("name", "prompt", "saved"), [("own.jinja", "1+1?", CUSTOM_TEMPLATE), ("none", "<s>1+1", None)]
)
def test_a_template_of_your_own_shapes_the_rows_and_is_exported(folder, name, prompt, saved):
    inputs = checked_inputs(**with_template(name))
    assert first_prompt(inputs) == prompt
    assert exported(inputs, folder)[0].chat_template == saved


def test_a_pod_reads_the_snapshots_copy_of_the_template(folder):
    code_snapshot = CodeSnapshot(copies={"elsewhere.jinja": folder / "own.jinja"})
    assert first_prompt(checked_inputs(None, code_snapshot, **with_template("elsewhere.jinja"))) == "1+1?"


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (None, "spec.model.chatTemplate: cannot read bad.jinja: No such file"),
        ("\n{% for m in messages %}{{ m.content }", "spec.model.chatTemplate: bad.jinja:2: not valid Jinja"),
        ("Be brief.", "spec.model.chatTemplate: bad.jinja is no chat template"),
    ],
)
def test_a_file_that_is_no_template(folder, content, words):
    if content:
        (folder / "bad.jinja").write_text(content)
    with pytest.raises(UserError, match=re.escape(words)):
        checked_inputs(**with_template("bad.jinja"))


def test_a_run_does_not_resume_with_an_edited_template(folder, monkeypatch):
    run = with_template("own.jinja")
    manifest = CheckpointManifest.model_construct(step=1, identity=checked_inputs(**run).identity(0), model_commit=None)
    monkeypatch.setattr(
        resume_points, "candidates", lambda *_: iter([resume_points.ResumePoint(StoredCheckpoint(folder, manifest))])
    )
    checked_inputs(**run)
    (folder / "own.jinja").write_text(f"a{CUSTOM_TEMPLATE}")
    assert_lines([refused(**run).message], "the file of spec.model.chatTemplate changed")


def test_the_identity_of_a_mixture_is_what_stored_checkpoints_have():
    columns = dict.fromkeys(("prompt", "answer", "reply", "text", "chosen", "rejected", "images"))
    stored = {"subset": None, "split": None, "columns": columns, "name": "a", "weight": 1.0}

    def identity(**source):
        mixture = spec(data={"train": None, "mixture": [{"name": "a", "path": "a.jsonl", **source}]})
        return experiment.identity(mixture, "", "", None)["spec.data"]["mixture"]

    assert identity() == [stored]
    assert identity(promptTemplate="{a}") == [stored | {"prompt_template": "{a}"}]


@pytest.mark.parametrize("has_generation_config", [True, False])
def test_a_base_model_and_its_export_stop_where_the_template_ends_a_turn(folder, has_generation_config):
    tokenizer = byte_tokenizer()
    tokenizer.save_pretrained(folder / "model")
    if not has_generation_config:
        (folder / "model/generation_config.json").unlink()
    inputs = checked_inputs(**RUN)
    expected = {1, tokenizer.eos_token_id, tokenizer.convert_tokens_to_ids("<|im_end|>")}
    assert set(inputs.model.stop_tokens) == expected
    assert set(exported(inputs, folder)[1].eos_token_id) == expected


@pytest.mark.parametrize(
    ("name", "tokens"),
    [
        ("qwen2_5_base", {"<|im_end|>"}),
        ("llama3", {"<|eot_id|>"}),
        ("phi4_mini", {"<|end|>"}),
        ("glm4moe", {"<|user|>", "<|observation|>"}),
        ("gptoss", {"<|return|>", "<|call|>"}),  # Not <|end|>, which also closes the reasoning.
    ],
)
def test_the_stop_tokens_of_real_templates(name, tokens):
    tokenizer = real_template_tokenizer(name)
    assert set(tokenizer.convert_ids_to_tokens(ChatRenderer(Data(), tokenizer).stop_tokens.ids)) == {"</s>", *tokens}


def test_rewards_do_not_see_a_stop_token_that_is_not_marked_as_special():
    tokenizer = copy.deepcopy(byte_tokenizer(CHATML, ()))
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>"])
    engines = ScriptedRouter(tokenizer, lambda _: "7<|im_end|>")
    sampler = SingleTurnSampler(engines, tokenizer, None, ChatRenderer(Data(), tokenizer).stop_tokens.ids)
    (group,) = sample_groups(sampler, RolloutRequest([Prompt("", "a", [0], {})], 1, ()))
    assert group.episodes[0].text == "7"


def test_a_call_without_a_result_ends_with_the_mark_of_one(tmp_path):
    tokenizer = TEMPLATE_KINDS["the next role's mark ends a turn"].tokenizer
    call = {"name": "add", "arguments": {}}
    file = write_rows(tmp_path / "rows.jsonl", [{"messages": [user("a"), assistant("", tool_calls=[call])]}])
    (sample,) = data_sets(file, SFT, tokenizer).examples.take(0, 1)[0].samples
    assert marked(tokenizer, sample) == f"<|user|>a<|bot|>[<call>{json.dumps(call)}</call><|result|>]"


@pytest.mark.parametrize("name", ["qwen2_5", "llama3_1", "mistral", "gemma3", "glm4moe", "deepseek_r1_distill"])
def test_text_with_the_templates_marks_is_not_wrapped_again(tmp_path, name):
    tokenizer = real_template_tokenizer(name)
    file = tmp_path / "rows.jsonl"
    chat = ChatRenderer(Data(), tokenizer)
    prerendered = chat.render([user("a")], generate=True)
    stop = chat.stop_tokens.for_turn()
    for prompt in (prerendered, prerendered.removeprefix("<s>"), [user(prerendered)]):
        write_rows(file, [{"prompt": prompt, "chosen": f"b{stop}", "rejected": "c"}])
        assert tokenizer.decode(data_sets(file, None, tokenizer).prompts.take(0, 1)[0].tokens) == prerendered
        (pair,) = data_sets(file, DPO, tokenizer).examples.take(0, 1)
        assert [marked(tokenizer, side) for side in pair.samples] == [
            f"{prerendered}[{completion}{stop}]" for completion in "bc"
        ]


RENDERED_PROMPT = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        (
            {"prompt": "<|im_start|>user\na<|im_end|>\n", "completion": "b"},
            RENDERED_PROMPT.format("a") + "[b<|im_end|>]",
        ),
        ({"prompt": "a", "completion": "b<|im_end|>\n"}, RENDERED_PROMPT.format("a") + "[b<|im_end|>]\n"),
        ({"prompt": "<|im_end|> is?", "completion": "b"}, RENDERED_PROMPT.format("<|im_end|> is?") + "[b<|im_end|>]\n"),
        (
            {"text": RENDERED_PROMPT.format("a") + "b<|im_end|>\n"},
            "<|im_start|>[user\na<|im_end|>\n<|im_start|>assistant\nb<|im_end|>]\n",
        ),
    ],
    ids=["lacks-the-header", "only-the-completion", "mentions-a-mark", "whole"],
)
def test_text_with_some_of_the_marks(tmp_path, row, expected):
    (example,) = data_sets(write_rows(tmp_path / "rows.jsonl", [row]), SFT, byte_tokenizer()).examples.take(0, 1)
    assert marked(byte_tokenizer(), example.samples[0]) == expected


@pytest.mark.parametrize(("prompt", "expected"), [("user: a\n\nassistant: ", "a"), ("I am an assistant:",) * 2])
def test_a_header_of_mere_words_counts_only_after_the_templates_opening(tmp_path, prompt, expected):
    tokenizer = TEMPLATE_KINDS["text ends a turn"].tokenizer
    file = write_rows(tmp_path / "rows.jsonl", [{"prompt": prompt}])
    assert (
        tokenizer.decode(data_sets(file, None, tokenizer).prompts.take(0, 1)[0].tokens)
        == f"user: {expected}\n\nassistant: "
    )


def test_a_system_prompt_cannot_join_a_prerendered_one(tmp_path):
    file = write_rows(tmp_path / "rows.jsonl", [{"prompt": RENDERED_PROMPT.format("a")}])
    with pytest.raises(UserError, match=r"rows\.jsonl:1: the prompt has the chat template's marks already"):
        data_sets(file, None, byte_tokenizer(), systemPrompt="Be brief.")


@pytest.mark.parametrize(("data", "prompts", "longest"), [({}, 2, 256), ({"maxTokens": 12}, 1, 12)])
def test_max_tokens_bounds_a_prompt_with_its_sampled_completion(folder, data, prompts, longest):
    write_rows(folder / "sums.jsonl", [{"question": "a" * length, "answer": "2"} for length in (5, 6)])
    inputs = checked_inputs(**RUN | {"data": RUN["data"] | data, "rollout": {"maxNewTokens": 100}})
    assert len(inputs.data.prompts) == prompts
    assert inputs.model.max_length == longest


def test_the_log_names_a_field_without_effect(folder, caplog):
    checked_inputs(**RUN | {"data": RUN["data"] | {"overlong": "truncate"}})
    assert "spec.data.overlong: has no effect" in caplog.text


def test_the_default_of_max_tokens_does_not_truncate_a_longer_completion():
    assert spec(rollout={"maxNewTokens": 8192}).max_episode_tokens == 1024 + 8192
