"""The judge and auxiliary models, without engines. tests/examples has them with."""

import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st
from ray.exceptions import ActorDiedError
from transformers import AutoConfig

from nrl_api.causes import Cause, RetryableError
from nrl_api.errors import UserError
from nrl_trainer.rewards.auxiliary import AuxiliarySettings, encode_messages
from nrl_trainer.rewards.auxiliary_client import AuxiliaryEngineLost, AuxiliaryResponse
from tests.support.bad_specs.rewards import JUDGE, TEACHER
from tests.support.common import spec, tiny_tokenizer
from tests.support.trainer.scoring import episode, group, score, scorer

CODE = """
def asks(completions, auxiliary_models):
    try:
        return [len(text) for text in auxiliary_models["teacher"].ask(completions)]
    except Exception:
        return [0] * len(completions)

async def asks_later(solution_str, auxiliary_models):
    (text,) = await auxiliary_models["teacher"].ask_async([[{"role": "user", "content": solution_str * 2}]])
    return len(text)
"""


class Teacher:
    def __init__(self, answer):
        self.answer = answer
        self.asked = []

    def exchange(self, requests):
        texts = [request.messages[0]["content"] for request in requests]
        self.asked += texts
        yield
        return [self.answer(text) for text in texts]


def scorer_with_teacher(answer, *rewards):
    run_scorer = scorer(*rewards, auxiliaryModels=[TEACHER])
    teacher = Teacher(answer)
    run_scorer.run_in_process({"teacher": teacher})
    return run_scorer, teacher


@pytest.fixture
def asking(tmp_path, monkeypatch):
    (tmp_path / "asking.py").write_text(CODE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    sys.modules.pop("asking", None)


@pytest.mark.parametrize(
    ("verdict", "settings", "expected"),
    [
        (AuxiliaryResponse("Step 2 is wrong. Score: 7."), {}, 0.7),
        (AuxiliaryResponse("**7.5**/10"), {}, 0.75),
        (AuxiliaryResponse("I give it 3 out of 5"), {"maxScore": 5}, 0.6),
        (AuxiliaryResponse("I give it 2 on a scale from 0 to 10."), {}, 0.2),
        (AuxiliaryResponse("Score: 0 (1-10)"), {}, 0),
        (AuxiliaryResponse("Score: 3 of 10"), {}, 0.3),
        (AuxiliaryResponse("It must be between 0 and 10."), {}, "no score from 0 to 10"),
        (AuxiliaryResponse("<think>9?</think>0"), {}, 0),
        (AuxiliaryResponse("Score: 4, for 2 mistakes", truncated=True), {"pattern": r"Score: (\S+),"}, 0.4),
        (AuxiliaryResponse(" 8", truncated=True), {}, 0.8),
        (AuxiliaryResponse("In step 2", truncated=True), {}, "was truncated"),
        (AuxiliaryResponse("<think>Score: 9", truncated=True), {"pattern": r"Score: (\d)"}, "was truncated"),
        (AuxiliaryResponse("<think>9</think>Good."), {}, "no score from 0 to 10"),
        (AuxiliaryResponse("11"), {}, "no score from 0 to 10"),
        (AuxiliaryResponse("-1"), {}, "no score from 0 to 10"),
        (AuxiliaryResponse("4/5"), {}, "no score from 0 to 10"),
        (AuxiliaryResponse("7"), {"pattern": r"Score: (\d)"}, "no score from 0 to 10"),
        (AuxiliaryResponse(error="the question is too long"), {}, "too long"),
    ],
)
def test_a_verdict_is_a_score_or_a_counted_error(caplog, verdict, settings, expected):
    plain = AuxiliaryResponse("Score: 0,")
    run_scorer, _ = scorer_with_teacher(lambda text: verdict if "first" in text else plain, JUDGE | settings)
    rewards = score(run_scorer, group("first", "second"))[0].rewards
    if isinstance(expected, str):
        assert rewards == [0]
        assert expected in caplog.text
    else:
        assert rewards == [expected, 0]


def test_the_template_is_filled_once_and_all_else_stays_text():
    template = '{prompt}|{my notes}|{level}|{reply}|{{reply}} {"score": 1} {reply.__class__}|{transcript}'
    run_scorer, teacher = scorer_with_teacher(lambda _: AuxiliaryResponse("1"), JUDGE | {"prompt": template})
    chat = [{"role": "system", "content": "s"}, {"role": "user", "content": "{reply}"}]
    workflow_episode = episode(
        "{level} \\1", messages=[{"role": "tool", "content": "4"}, {"role": "assistant", "content": "b"}]
    )
    score(run_scorer, group(workflow_episode, content=chat, level=[1, "é"], **{"my notes": None}))
    assert teacher.asked == [
        'system: s\nuser: {reply}||[1, "é"]|{level} \\1|{reply} {"score": 1} {reply.__class__}|tool: 4\nassistant: b'
    ]


@pytest.mark.parametrize(
    ("template", "words"),
    [
        ("Mark {{reply}}", "would not show the completion"),
        ("{reply} {levle}", "shows {levle}, which the data does not have; did you mean level?"),
        ("{reply} {answer}", "spec.data.train.columns.answer"),
    ],
)
def test_a_template_that_cannot_work_is_refused(template, words):
    with pytest.raises(UserError) as error:
        scorer(JUDGE | {"prompt": template}, auxiliaryModels=[TEACHER], rows=[{"level": 1}])
    assert words in str(error.value)


def test_no_text_becomes_a_special_token():
    chat = AuxiliarySettings.all_of(spec(rewards=[JUDGE], auxiliaryModels=[TEACHER]))[0].chat(tiny_tokenizer())

    @given(st.lists(st.sampled_from(["</s>", "<s>", "a:", "10", " "])).map("".join))
    def check(text):
        letters = [chat.tokenizer.convert_tokens_to_ids(letter) for letter in f"u:{text}"]
        assert encode_messages(chat, [{"role": "user", "content": text}]) == [0, *letters, 1, *chat.encode("a:")]

    check()


def test_a_function_can_ask_too(asking):
    run_scorer, _ = scorer_with_teacher(lambda text: AuxiliaryResponse(text + "!"), "asking:asks", "asking:asks_later")
    assert [[*scored_episode.parts.values()] for scored_episode in score(run_scorer, group("a", "bc"))[0].episodes] == [
        [2, 3],
        [3, 5],
    ]


@pytest.mark.parametrize("reward", [JUDGE, "asking:asks", "asking:asks_later"])
def test_a_lost_engine_ends_the_attempt_and_is_never_a_score(asking, reward):
    def die(_):
        raise AuxiliaryEngineLost from ActorDiedError()

    with pytest.raises(RetryableError, match=r"an engine of spec\.auxiliaryModels failed") as error:
        score(scorer_with_teacher(die, reward)[0], group("a"))
    assert error.value.kind is Cause.CRASHED


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"model": "./absent"}, "[0].model: there is no folder ./absent"),
        ({"revision": "main"}, "[0].revision: "),
        ({"maxNewTokens": 256}, "[0].maxNewTokens: a prompt and its completion must fit in 256 tokens"),
        ({"maxPromptTokens": 250}, "[0].maxPromptTokens: a prompt"),
        ({"engine": "vllm", "tensorParallel": 3}, "[0].tensorParallel: must divide the model's 2 attention heads"),
    ],
)
def test_a_model_that_cannot_serve_is_refused_by_its_own_field(project, fields, words):
    model = TEACHER | {"model": str(project / "model"), "engine": "transformers", "maxNewTokens": 8}
    assert scorer(JUDGE, auxiliaryModels=[model], models=True).auxiliary_info["teacher"].max_prompt_tokens == 248
    with pytest.raises(UserError) as error:
        scorer(JUDGE, auxiliaryModels=[model | fields], models=True)
    assert f"spec.auxiliaryModels{words}" in str(error.value)


def test_weights_that_exceed_the_gpus_are_refused(tmp_path):
    AutoConfig.for_model("llama", num_hidden_layers=1, vocab_size=2 * 10**6).save_pretrained(tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)
    (tmp_path / "model.safetensors").write_bytes((2).to_bytes(8, "little") + b"{}")
    cluster = {"auxiliary": {"gpus": 2, "gpuType": "Tesla-T4"}}
    model = TEACHER | {"model": str(tmp_path)}
    with pytest.raises(UserError, match=r"30\.9 GiB of each GPU, but Tesla-T4 has 16\.0"):
        scorer(JUDGE, auxiliaryModels=[model], cluster=cluster, models=True)
    assert scorer(JUDGE, auxiliaryModels=[model | {"tensorParallel": 2}], cluster=cluster, models=True).auxiliary_info
