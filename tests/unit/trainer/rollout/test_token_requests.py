"""Turns that a client asks for in token ids."""

import numpy as np
import pytest

from nrl_api.errors import UserError
from nrl_trainer.data.chat.renderer import ChatRenderer
from nrl_trainer.experience import Prompt
from nrl_trainer.rollout.workflows.request_queue import ChatRequest, TokenRequest
from nrl_trainer.rollout.workflows.template import TurnTokenizer
from nrl_trainer.rollout.workflows.transcript import Transcript
from nrl_trainer.samples import Completion, Routes
from tests.support.common import spec
from tests.support.trainer.workflow_bench import END, tokenizer_of

QUESTION = [{"role": "user", "content": "q"}]


def ids(text):
    return tokenizer_of("qwen2_5").encode(text)


def new_transcript(prefix=None):
    chat = ChatRenderer(spec().data, tokenizer_of("qwen2_5"))
    return Transcript(TurnTokenizer(chat, prefix, "model"), Prompt("", "q", ids("q"), {}), QUESTION)


def take_turn(transcript, request, sampled):
    return transcript.record(transcript.prepare(request), Completion(sampled, [-0.5] * len(sampled)))


def episode_of(transcript):
    return transcript.episode(None, {}, truncated=False)


def test_ids_that_extend_a_sample_continue_it_and_others_start_one():
    transcript = new_transcript()
    first = take_turn(transcript, TokenRequest(ids("q")), ids(f"a{END}"))
    take_turn(transcript, TokenRequest(ids("qb")), ids("c"))
    take_turn(transcript, TokenRequest(ids("q") + first.tokens + ids("xy")), ids(f"d{END}"))
    episode = episode_of(transcript)
    main, aside = episode.samples
    assert (first.tokens, first.logprobs, first.content) == (ids(f"a{END}"), [-0.5, -0.5], "a")
    assert main.completion.tokens == ids(f"a{END}xyd{END}")
    assert main.completion.loss_mask == [True, True, False, False, True, True]
    assert main.completion.logprobs == [-0.5, -0.5, 0, 0, -0.5, -0.5]
    assert (aside.prompt, aside.completion.tokens) == (ids("qb"), ids("c"))
    assert [message["content"] for message in episode.messages] == ["a", "qb", "c", "xy", "d"]
    assert episode.text == "d"


def test_messages_do_not_continue_what_ids_have_continued():
    transcript = new_transcript()
    take_turn(transcript, ChatRequest(QUESTION), ids(f"a{END}"))
    take_turn(transcript, TokenRequest(ids(f"qa{END}x")), ids("b"))
    later = [*QUESTION, {"role": "assistant", "content": "a"}, {"role": "user", "content": "more"}]
    take_turn(transcript, ChatRequest(later), ids("c"))
    assert [sample.completion.tokens for sample in episode_of(transcript).samples] == [ids(f"a{END}xb"), ids("c")]


def test_a_stop_id_that_the_engine_ran_past_cuts_all_of_the_completion():
    transcript = new_transcript()
    experts = np.arange(5 * 2 * 3, dtype=np.int16).reshape(5, 2, 3)
    sampled = Completion(ids("a;b;"), [-1, -2, -3, -4], True, routes=Routes.of(experts), kept_counts=[5, 6, 7, 8])
    turn = transcript.prepare(TokenRequest(ids("qr"), stop_token_ids=tuple(ids(";"))))
    response = transcript.record(turn, sampled)
    (sample,) = episode_of(transcript).samples
    assert (response.tokens, response.logprobs, response.truncated) == (ids("a;"), [-1, -2], False)
    assert sample.completion == Completion(
        ids("a;"), [-1, -2], loss_mask=[True, True], routes=Routes.of(experts[:3]), kept_counts=[5, 6]
    )


@pytest.mark.parametrize("tokens", [[], [-1], [1, 10**6], [1.0], ["1"], [True]])
def test_what_is_no_token_id_is_refused(tokens):
    with pytest.raises(UserError, match="token id"):
        new_transcript().prepare(TokenRequest(tokens))


def test_an_id_of_a_padded_model_may_come_back_if_the_model_sampled_it():
    transcript = new_transcript()
    padding = len(tokenizer_of("qwen2_5"))
    take_turn(transcript, TokenRequest(ids("q")), [padding])
    assert transcript.prepare(TokenRequest([*ids("q"), padding, *ids("x")])).parent.number == 0


@pytest.mark.parametrize(("prompt", "text"), [("q", "a"), ("q So: ", "So: a")])
def test_the_text_has_the_reply_prefix_only_if_the_prompt_had_it(prompt, text):
    assert take_turn(new_transcript("So: "), TokenRequest(ids(prompt)), ids("a")).content == text
