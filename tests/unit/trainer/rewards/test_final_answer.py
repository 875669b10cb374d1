"""`math` and `exact` grade the final answer, and numbers compare at any scale."""

import json
from dataclasses import replace
from decimal import Decimal
from unittest.mock import Mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken

from nrl_trainer.experience import Prompt
from nrl_trainer.rewards import maths
from nrl_trainer.rollout.sampler import RolloutRequest
from nrl_trainer.rollout.single_turn import SingleTurnSampler
from nrl_trainer.samples import Completion
from tests.support.common import SHARED_DATA, tiny_tokenizer
from tests.support.trainer.scoring import episode, group, score, scorer
from tests.support.trainer.workflow_bench import sample_groups


def reward(name, completion, answer, *siblings, **fields):
    run_scorer = scorer({"name": name} | fields, *siblings)
    return score(run_scorer, group(completion, answer=answer))[0].episodes[0].parts[name]


@pytest.mark.parametrize(
    ("completion", "answer", "expected"),
    [
        ("So she sold 72 clips.", "48/2 = <<48/2=24>>24 clips\n#### 72", 1),
        ("So she sold 24 clips.", "48/2 = <<48/2=24>>24 clips\n#### 72", 0),
        ("The answer is 1080", "#### 1,080", 1),
        ("The answer is -3", "#### -3", 1),
        (r"$\boxed{0.5}$", r"\frac{1}{2}", 1),
        (r"$\boxed{2\sqrt{2}}$", r"So it is $\boxed{\sqrt{8}}$.", 1),
        ("It is 7", 7, 1),
        ("It is 0.00001", 1e-5, 1),
        ("It is 0.00001", "1e-05", 1),
        ("It is 0", 0, 1),
        ("It is 4", ["3", 4], 1),
        ("It is 5", ["3", 4], 0),
        ("no idea", "7", 0),
        ("", "7", 0),
        (r"$\boxed{\frac{1}{}$", "7", 0),
    ],
)
def test_math(completion, answer, expected):
    assert maths.is_right(completion, answer, seconds=60) == expected


@pytest.mark.parametrize(
    ("completion", "right", "wrong"),
    [
        ("<think>The final answer is 5. Wait, 3 + 4 = 7.</think><answer>7</answer>", "7", "5"),
        (r"<think>\boxed{5}</think>It is 7.", "7", "5"),
        (r"\boxed{5}, no.</think>It is 7.", "7", "5"),
        (r"<think>1</think>\boxed{5}<think>No.</think>7", "7", "5"),
        (r"[THINK]\boxed{5}[/THINK]7", "7", "5"),
        ("To find the answer, add 3 and 4.\n#### 7", "7", "3"),
        ("To find the answer, add 3 and 4. She has 7.", "7", "3"),
        ("To answer this we take 3 and 4, and get 7", "7", "3"),
        ("The final answer is 5. No, the answer is 7, from 3 and 4.", "7", "5"),
        ("The answer is 7. I hope the answer is right.", "7", "5"),
        ("**Answer:** 3 + 4 = 7", "7", "3"),
        (r"The final answer is 5. I hope so. \boxed{7}", "7", "5"),
        (r"First \boxed{5}, but that is wrong: \boxed{7}. That took 2 tries.", "7", "5"),
        (r"\boxed{7}, in \boxed{} as asked", "7", "5"),
        ("\\boxed{5} is wrong.\n#### 7", "7", "5"),
        ("#### 7\n\nQuestion: what is 2 + 3?", "7", "3"),
        ("#### 1. Add 3\nShe has 7 now.", "7", "1"),
        ("#### Step 1\n\\boxed{7}\n#### Step 2", "7", "2"),
        ("#### $1,080", "1080", "1"),
        ("#### 18 dollars", "18", "1"),
        (r"<answer>So it is \boxed{7}, not 5</answer> \boxed{5}", "7", "5"),
        ("<answer>She has 7 apples.</answer> 5", "7", "5"),
        ("<answer>5</answer> No: <answer>7", "7", "5"),
        (r"<answer>2\sqrt{2}</answer>", r"\sqrt{8}", "2"),
        ("<answer>x + 1</answer>", "1 + x", "1"),
        (r"<think>a</think>2\sqrt{2}", r"\sqrt{8}", "2"),
        (r"$x = \boxed{1}$ or $x = \boxed{2}$", "1, 2", "2"),
        (r"\boxed{\{1, 2\}}", r"\{2, 1\}", "2"),
        (r"\boxed{\left\{ 7 \right.} or rather \boxed{8}", "8", "7"),
        (r"\boxed{\text{Paris}}", "Paris", "Rome"),
        (r"\boxed{0.333333}", r"\frac{1}{3}", "0.3333"),
        (r"\boxed{3.2\times10^{-19}}", r"So it is \boxed{3.2e-19}.", "1.6e-19"),
        (r"\boxed{1.6e-19}", 1.6e-19, "0"),
        (r"\boxed{0}", "0", "1.6e-19"),
        (r"\boxed{4.5e33}", r"4.5\times10^{33}", "4.5e32"),
        (r"\boxed{\frac{1}{3}\times10^{-20}}", "3.33333e-21", "3.33333e-22"),
        (r"\boxed{\frac{1}{10^{20}}}", "10^{-20}", r"\frac{2}{10^{20}}"),
        (r"\boxed{\frac{1}{2^{99}}}", "2^{-99}", r"\frac{1}{2^{98}}"),
        (r"\boxed{q = 1.6e-19}", "1.6e-19", "3.2e-19"),
        (r"\boxed{(1e-19, 2)}", "(1e-19, 2)", "(2e-19, 2)"),
        (r"\boxed{1.6 \times 10^{-19} \text{ C}}", "1.6e-19", "1.6"),
        (r"\boxed{\begin{pmatrix} 1e-19 \\ 2 \end{pmatrix}}", r"\begin{pmatrix} 1.0e-19 \\ 2 \end{pmatrix}", "2"),
        (r"\boxed{2e-1}", "2e - 1", "2"),
        (r"\boxed{2e-1}", "0.2", "2"),
        (r"\boxed{5\%}", "0.05", "0.5"),
    ],
)
def test_the_final_answer_counts_and_no_other(completion, right, wrong):
    assert reward("math", completion, right) == 1
    assert reward("math", completion, wrong) == 0


@pytest.mark.parametrize(
    "completion",
    [
        r"<think>Is it 96? Or \boxed{7}",
        "<think>a</think>7<think>or",
        "<think>7</think>",
        r"\boxed{7} or \boxed{7",
        r"7, so \boxed{\frac{7}{1}",
        r"\boxed{5}, \boxed{6}, \boxed{7}",
    ],
)
def test_what_has_no_final_answer_earns_nothing(completion):
    assert reward("math", completion, "7") == 0
    assert reward("exact", completion, "7") == 0


@pytest.mark.parametrize("name", ["math", "exact"])
def test_a_truncated_completion_earns_nothing(name):
    finished = episode("7")
    (sample,) = finished.samples
    truncated = replace(finished, samples=(replace(sample, completion=replace(sample.completion, truncated=True)),))
    assert reward(name, finished, "7") == 1
    assert reward(name, truncated, "7") == 0


@pytest.mark.parametrize(
    ("completion", "pattern", "expected"),
    [
        ("<think>Rome?</think>\nParis", None, 1),
        ("<think>Paris</think>Rome", None, 0),
        ("<think>a</think><answer> Paris </answer>", None, 1),
        (r"It is \boxed{Paris}.", None, 1),
        ("<think>City: Paris</think>No idea", r"City: (\w+)", 0),
        ("<think>City: Rome</think>City: Paris", r"City: (\w+)", 1),
        ("<think>a</think>Paris", r"^(\w+)$", 1),
        ("<think>a</think> Paris", r"</think>\s*(\w+)", 1),
    ],
)
def test_exact_reads_what_follows_the_thinking(completion, pattern, expected):
    assert reward("exact", completion, "Paris", pattern=pattern) == expected


@pytest.mark.parametrize(
    ("written", "right", "wrong"),
    [
        ("\uff11\uff12\uff0e\uff15", "12.5", "125"),
        ("1 250", "1250", "251"),
        ("1\N{NARROW NO-BREAK SPACE}250\N{NARROW NO-BREAK SPACE}000", "1250000", "251"),
        (r"12\,500", "12500", "512"),
        ("0,5", "0.5", "5"),
        ("-0,125", "-0.125", "0.125"),
        ("1.250,75", "1250.75", "1.25"),
        ("1 250,75", "1250.75", "1250"),
        ("1,250", "1250", "1.25"),
        ("2,3", "3, 2", "23"),
    ],
)
def test_numbers_as_other_countries_write_them(written, right, wrong):
    assert reward("math", rf"\boxed{{{right}}}", written) == 1
    assert reward("math", rf"\boxed{{{written}}}", right) == 1
    assert reward("math", rf"\boxed{{{wrong}}}", written) == 0


def test_the_tags_of_format_hold_for_the_answer_too():
    form = {"name": "format", "thinkTag": "work", "answerTag": "result"}
    assert reward("math", r"<work>\boxed{5}</work><result>7</result> 5", "7", form) == 1
    assert reward("math", r"<work>\boxed{7}", "7", form) == 0


@pytest.mark.parametrize("special", [False, True])
@pytest.mark.parametrize("prefix", ["", "let me see. "])
def test_thinking_that_the_template_opens_must_close(special, prefix):
    """The engines are a stand-in, which gives the completions below."""
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens([AddedToken(mark, special=special) for mark in ("<think>", "</think>")], special)
    texts = ("it is 7", "it is 5</think>7", "it is 7</think>5")
    completions = [
        Completion([*tokenizer.encode(text, add_special_tokens=False), tokenizer.eos_token_id], []) for text in texts
    ]
    sampler = SingleTurnSampler(Mock(take=lambda *_: [completions]), tokenizer, prefix, stop_tokens=())

    def parts(prompt):
        row = Prompt("row", "q", tokenizer.encode(prompt + prefix), {"answer": "7"})
        (scored,) = score(scorer("math", "format"), *sample_groups(sampler, RolloutRequest([row], 3, ())))
        return [(episode.parts["math"], episode.parts["format"]) for episode in scored.episodes]

    assert parts("3+4? assistant: <think> ") == [(0, 0), (1, 1), (0, 1)]
    assert parts("3+4? use <think>. assistant: ") == [(1, 0), (1, 0), (0, 0)]


def superscript(exponent):
    return str(exponent).translate(str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹"))


SPELLINGS = st.sampled_from(
    [
        lambda mantissa, exponent: f"{mantissa}e{exponent}",
        lambda mantissa, exponent: f"{mantissa}E{exponent:+03}",
        lambda mantissa, exponent: f"{mantissa}\\times10^{{{exponent}}}",
        lambda mantissa, exponent: f"{mantissa} \\cdot 10^{{{exponent}}}",
        lambda mantissa, exponent: f"{mantissa} x 10^{exponent}",
        lambda mantissa, exponent: f"{mantissa}*10^({exponent})",
        lambda mantissa, exponent: f"{mantissa} × 10{superscript(exponent)}",
        lambda mantissa, exponent: f"{mantissa.scaleb(exponent):f}",
    ]
)
FINAL = ("\\boxed{NUMBER}", "So $\\boxed{NUMBER}$.", "<answer>NUMBER</answer>", "#### NUMBER", "The answer is NUMBER.")
THINKING = ("", "<think>FINAL No.</think>", "FINAL\n</think>\n\n", "<think>To answer this, try FINAL</think>")
MANTISSAS = st.integers(-99999, 99999).filter(lambda digits: abs(digits) >= 10000)


@pytest.mark.integration
@settings(max_examples=150, deadline=None)
@given(data=st.data(), digits=MANTISSAS, exponent=st.integers(-40, 40), last_digits=st.integers(0, 4))
def test_only_the_final_number_is_right_at_any_scale_and_in_any_spelling(data, digits, exponent, last_digits):
    mantissa = round(Decimal(digits).scaleb(-4), last_digits)
    neighbour = mantissa + Decimal(1).scaleb(-last_digits)
    wrong_numbers = [(neighbour, exponent), (mantissa, exponent + 1), (-mantissa, exponent), (Decimal(0), 0)]
    right = (mantissa, exponent)
    wrong = data.draw(st.sampled_from(wrong_numbers))

    def stated(number):
        return data.draw(st.sampled_from(FINAL)).replace("NUMBER", data.draw(SPELLINGS)(*number))

    def completion(guess, final):
        return data.draw(st.sampled_from(THINKING)).replace("FINAL", stated(guess)) + stated(final)

    answer = data.draw(SPELLINGS)(*right)
    assert reward("math", completion(guess=wrong, final=right), answer) == 1
    assert reward("math", completion(guess=right, final=wrong), answer) == 0


@pytest.mark.slow
@pytest.mark.skipif(not (SHARED_DATA / "gsm8k").is_dir(), reason="needs the data in ../shared/data")
@pytest.mark.parametrize("split", ["train", "test"])
def test_gsm8ks_own_solutions_are_right_and_wrong_with_another_final_number(split):
    for line in (SHARED_DATA / f"gsm8k/{split}.jsonl").read_text().splitlines():
        solution = json.loads(line)["answer"]
        steps, _, result = solution.rpartition("#### ")
        assert maths.is_right(solution, solution, seconds=60), solution
        assert not maths.is_right(f"{steps}#### {int(result.replace(',', '')) + 1}", solution, seconds=60), solution
