import json

import pytest

from nrl_api.errors import UserError
from nrl_trainer.data import sources
from nrl_trainer.data.prompts import Prompts
from tests.support import spec, tiny_model, tiny_tokenizer, write_rows
from tests.trainer.checking import opened

ROWS = [{"question": "1+1?", "answer": "2"}, {"question": " é\u2028b ", "answer": "007", "level": 3}]
TEXT = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
TOKENIZER = tiny_tokenizer()


@pytest.fixture
def file(tmp_path):
    return tmp_path / "rows.jsonl"


def prompts(path, tokenizer=TOKENIZER, limit=100, seed=0, train=None, **data):
    settings = spec(data={"train": {"path": str(path), **(train or {})}, **data}).data
    return Prompts(sources.read(settings.train), settings, tokenizer, limit, seed)


@pytest.mark.parametrize(
    "saved",
    [
        TEXT.encode(),
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.replace("\n", "\r\n").encode(),
        TEXT.replace("\n", "\n\n  \n").encode(),
        TEXT.replace("\n", "\n\ufeff").encode(),
        TEXT.rstrip().encode(),
    ],
    ids=["clean", "bom", "utf-16", "crlf", "blank-lines", "joined-files", "no-newline"],
)
def test_rows_arrive_as_written(file, saved):
    file.write_bytes(saved)
    assert sources.read_jsonl(str(file)).rows == ROWS


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ('{"question": "a"', "not valid JSON"),
        ('["a"]', "not a JSON object"),
        ('{"question": "a", "question": "b"}', "the key question is given twice"),
        ('{"answer": "1"}', "question must be text"),
        ('{"question": " "}', "question must be text"),
        ('{"question": 5}', "question must be text"),
        ('{"question": "\\ud800"}', "surrogates"),
        ('{"question": [{"role": "assistant", "content": "2"}]}', "end with the assistant's"),
    ],
)
def test_a_bad_row_is_named_by_its_line(file, line, words):
    file.write_text(f"{TEXT}\n{line}\n")
    with pytest.raises(UserError, match=rf"rows\.jsonl:4: .*{words}"):
        prompts(file)


@pytest.mark.parametrize(
    ("rows", "columns", "words"),
    [
        ([], {}, "has no rows"),
        ([{"text": "a"}], {}, "columns.prompt: no column has a usual name; choose from text"),
        ([{"prompt": "a", "question": "b"}], {}, "could be prompt or question"),
        (ROWS, {"prompt": "questoin"}, "did you mean question?"),
        ([{"prompt": "a" * 200}], {}, "maxPromptTokens: every prompt has more than 100 tokens"),
    ],
)
def test_data_that_cannot_be_used(file, rows, columns, words):
    with pytest.raises(UserError) as error:
        prompts(write_rows(file, rows), train={"columns": columns})
    assert words in str(error.value)


def test_rewards_get_every_column_and_the_answer_under_its_own_name(file):
    (prompt,) = prompts(write_rows(file, [{"Problem": "a", "solution": "long", "final_answer": "1"}])).take(0, 1)
    assert prompt.columns == {"Problem": "a", "solution": "long", "final_answer": "1", "answer": "1"}


@pytest.mark.parametrize(
    ("content", "tokenizer", "system", "expected"),
    [
        ("hi", TOKENIZER, None, "<s>u:hi</s>a:"),
        ("hi", TOKENIZER, "be", "<s>s:be</s>u:hi</s>a:"),
        (
            [{"role": "system", "content": "own"}, {"role": "user", "content": "hi"}],
            TOKENIZER,
            "be",
            "<s>s:own</s>u:hi</s>a:",
        ),
        ("hi", tiny_tokenizer(chat_template=None), None, "<s>hi"),
    ],
)
def test_special_tokens_are_neither_lost_nor_doubled(file, content, tokenizer, system, expected):
    (prompt,) = prompts(write_rows(file, [{"prompt": content}]), tokenizer, systemPrompt=system).take(0, 1)
    assert tokenizer.decode(prompt.tokens) == expected


def test_each_pass_has_every_kept_row_once_and_a_cursor_finds_its_place(file):
    write_rows(file, [{"prompt": "a" * length} for length in range(1, 21)])
    data = prompts(file, limit=16)
    assert (len(data), data.dropped) == (10, 10)
    seen = [len(prompt.content) for prompt in data.take(0, 20)]
    assert sorted(seen[:10]) == sorted(seen[10:]) == list(range(1, 11))
    assert seen[:10] != seen[10:]
    assert prompts(file, limit=16).take(7, 6) == data.take(0, 20)[7:13] != prompts(file, limit=16, seed=1).take(7, 6)


def test_a_data_set_in_the_hubs_layout(tmp_path):
    """The same call as for a hub id, on a folder."""
    for name in ("easy", "hard"):
        write_rows(tmp_path / f"{name}.jsonl", [{"question": name, "answer": "1"}])
    configs = [{"config_name": n, "data_files": [{"split": "dev", "path": f"{n}.jsonl"}]} for n in ("easy", "hard")]
    (tmp_path / "README.md").write_text(f"---\nconfigs: {json.dumps(configs)}\n---\n")
    assert prompts(tmp_path, train={"subset": "hard", "split": "dev"}).take(0, 1)[0].content == "hard"
    with pytest.raises(UserError, match=r"spec\.data\.train: cannot load .*dev"):
        prompts(tmp_path, train={"subset": "hard"})


@pytest.mark.parametrize(
    ("family", "changes", "words"),
    [
        ("mamba", {}, "cannot keep packed samples apart"),
        ("gemma2", {}, "plain scaled dot-product attention"),
        ("llama", {"rollout": {"maxNewTokens": 256}}, "maxNewTokens: leaves no room"),
        ("llama", {"model": {"name": "./missing"}}, "there is no folder"),
    ],
)
def test_a_model_that_we_would_train_wrongly_is_refused(tmp_path, family, changes, words):
    with pytest.raises(UserError, match=words):
        opened(**{"model": {"name": str(tiny_model(tmp_path, family))}} | changes)
