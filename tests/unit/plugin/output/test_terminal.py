import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kubectl_nrl.output import terminal
from kubectl_nrl.output.progress import ProgressView
from kubectl_nrl.output.run_status import describe
from nrl_api.status import Progress


@given(st.text(st.characters(max_codepoint=0x100)))
def test_no_control_character_reaches_the_terminal(text):
    assert {character for character in terminal.sanitize(text) if unicodedata.category(character) == "Cc"} <= {
        "\n",
        "\t",
    }


def test_text_from_a_run_is_neither_markup_nor_an_escape(capsys):
    with ProgressView() as view:
        view.show_message("[/bold] :smile: \x1b]0;title\x07 \x1b[31mred")
        view.advance(Progress(step=2, total_steps=9, metrics={"reward": 0.5}, seconds_left=90))
    assert capsys.readouterr().out == "[/bold] :smile: \\x1b]0;title\\x07 red\nstep 2/9  reward 0.500  1m30s left\n"


def test_a_terminal_gets_a_bar(capsys, monkeypatch):
    for name, value in {"TTY_COMPATIBLE": "1", "TTY_INTERACTIVE": "1", "TERM": "xterm", "COLUMNS": "100"}.items():
        monkeypatch.setenv(name, value)
    with ProgressView() as view:
        view.advance(Progress(step=2, total_steps=9, metrics={"reward": 0.5}, seconds_left=90))
    out = capsys.readouterr().out
    assert "━" in out
    assert "step 2/9  reward 0.500  1m30s left" in out


@pytest.mark.parametrize("holds", ["True", "False"])
def test_status_warns_while_the_logprob_gap_is_high(holds):
    then = "2026-01-01T00:00:00Z"
    condition = {
        "type": "LogprobGapHigh",
        "status": holds,
        "reason": "A",
        "message": "biased",
        "lastTransitionTime": then,
    }
    metadata = {"namespace": "a", "name": "b", "creationTimestamp": then}
    text = describe({"metadata": metadata, "spec": {"model": {"name": "m"}}, "status": {"conditions": [condition]}})
    assert (["Warning:", "biased"] in map(str.split, text.splitlines())) == (holds == "True")


@pytest.mark.parametrize(("seconds", "text"), [(0, "0s"), (-3, "0s"), (59, "59s"), (3600, "1h0m"), (90061, "1d1h")])
def test_durations(seconds, text):
    assert terminal.duration(seconds) == text
