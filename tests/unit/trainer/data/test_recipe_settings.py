"""Rows in their own order, prompts that lose their start, and a tokenizer from another folder."""

import shutil

import pytest

from tests.support.common import tiny_tokenizer, write_rows
from tests.support.trainer.checking import assert_lines, checked_inputs, refused
from tests.support.trainer.rows import DPO, SFT, data_sets, marked, plain_tokenizer


def test_without_shuffling_every_pass_has_the_files_order(tmp_path):
    path = write_rows(tmp_path / "rows.jsonl", [{"prompt": letter} for letter in "abcdefgh"])
    rows = data_sets(path, shuffle=False).prompts.take(0, 10)
    assert "".join(row.content for row in rows) == "abcdefghab"
    assert [row.row_index for row in rows] == [*range(8), 0, 1]
    assert [row.content for row in data_sets(path).prompts.take(0, 8)] != list("abcdefgh")


def test_a_long_prompt_keeps_its_last_tokens(tmp_path):
    path = write_rows(tmp_path / "rows.jsonl", [{"prompt": "abcdefghij"}, {"prompt": "ab"}])
    rows = data_sets(path, overlong="truncate-left", maxPromptTokens=8, shuffle=False).prompts.take(0, 2)
    assert [plain_tokenizer().decode(row.tokens) for row in rows] == ["fghij</s>a:", "<s>u:ab</s>a:"]
    assert rows[0].content == "abcdefghij"


@pytest.mark.parametrize(
    ("kind", "texts"),
    [(SFT, ["gh</s>a:[yes</s>]"]), (DPO, ["h</s>a:[yes</s>]", "h</s>a:[nope</s>]"])],
    ids=["sft", "dpo"],
)
def test_a_long_conversation_loses_the_start_of_its_prompt_and_never_what_is_learned(tmp_path, kind, texts):
    rows = [{"prompt": "abcdefgh", "chosen": chosen, "rejected": "nope"} for chosen in ("yes", "far too long")]
    examples = data_sets(
        write_rows(tmp_path / "rows.jsonl", rows), kind, overlong="truncate-left", maxTokens=9
    ).examples
    assert len(examples) == 1
    assert [marked(plain_tokenizer(), sample) for sample in examples.take(0, 1)[0].samples] == texts


@pytest.mark.integration
def test_another_tokenizer_renders_the_rows_and_is_exported(project, tmp_path):
    template = "{% for message in messages %}{{ message.content }}.{% endfor %}"
    tiny_tokenizer(template).save_pretrained(tmp_path / "tokenizer")
    data = {"train": {"path": str(project / "sums.jsonl")}, "shuffle": False}
    model = {"name": str(project / "model")}
    rewards = [{"name": "length"}]
    inputs = checked_inputs(model=model | {"tokenizer": str(tmp_path / "tokenizer")}, data=data, rewards=rewards)
    assert plain_tokenizer().decode(inputs.data.prompts.take(0, 1)[0].tokens) == "0+0?."
    assert inputs.fingerprints["model"] != checked_inputs(model=model, data=data, rewards=rewards).fingerprints["model"]
    inputs.model.save_all_but_weights(tmp_path / "export", "float32")
    assert (tmp_path / "export/chat_template.jinja").read_text() == template

    larger = tiny_tokenizer()
    larger.add_tokens(["new"])
    larger.save_pretrained(tmp_path / "tokenizer")
    result = refused(model=model | {"tokenizer": str(tmp_path / "tokenizer")})
    assert_lines([result.message], "spec.model.tokenizer: it has 45 tokens, and the model has embeddings for 44")
    shutil.rmtree(tmp_path / "tokenizer")
    assert "spec.model.tokenizer: there is no folder" in refused(model=model | {"tokenizer": "/nowhere"}).message
