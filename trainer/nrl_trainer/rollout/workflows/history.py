"""What a list of messages means, however a client has rewritten it.

A history is read as entries: the text of a speaker, or a call together with its result. So it does not matter how the
messages are split, in which order results come, or what ids the calls have.
"""

import copy
from collections import defaultdict, deque
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

from nrl_trainer.data.conversations.reasoning import REASONING
from nrl_trainer.experience import Messages
from nrl_trainer.models import thinking
from nrl_trainer.rollout.workflows.history_tools import same_arguments, tools_by_name
from nrl_trainer.rollout.workflows.request_queue import ChatResponse
from nrl_trainer.rollout.workflows.tool_calls import ToolSchemas, split_thinking

PARAGRAPH_BREAK = "\n\n"  # Blocks of text are joined with this, and white space around it does not count.


@dataclass(slots=True)
class Entry:
    """A speaker's text, or one call of the assistant."""

    role: str  # That of the messages, or `call`.
    text: str  # Without the thinking. For a call it is the name of the tool.
    end: int  # The number of messages up to the last of this speaker.
    thought: str = ""  # Only the first entry of an assistant's turn has it.
    stop_string: str = ""  # The one that ended the text, which a client may put back.
    arguments: Any = None
    call_id: str = ""
    result: str | None = None
    result_index: int | None = None  # Among the messages.


@dataclass(frozen=True)
class TurnEntries:
    """The part of a history that belongs to one turn."""

    prompt: list[Entry]  # From the completion of the turn before, as the client sent that back with its results.
    completion: list[Entry]


class History:
    """The messages and the tools of one request."""

    def __init__(self, messages: Messages, tools: ToolSchemas) -> None:
        self.entries = entries_of(messages)
        self.tools = tools_by_name(tools)
        self._messages = messages
        spoken = [index for index, entry in enumerate(self.entries) if entry.role in ("assistant", "call")]
        self.assistant_end = spoken[-1] + 1 if spoken else 0  # The number of entries up to the assistant's last.

    def has_turn(self, turn: TurnEntries, start: int) -> bool:
        """Whether the entries from `start` on begin with the turn."""
        middle = start + len(turn.prompt)
        end = middle + len(turn.completion)
        if end > len(self.entries):
            return False
        for known, sent in zip(turn.completion, self.entries[middle:end], strict=True):
            is_thought_added = sent.thought and not known.thought
            if is_thought_added or not self._is_same(known, sent):
                return False
        # From the end, since histories of one episode mostly differ there.
        pairs = zip(reversed(turn.prompt), reversed(self.entries[start:middle]), strict=True)
        return all(self._is_same(known, sent) and _same_result(known, sent) for known, sent in pairs)

    def messages_after(self, completion: list[Entry], start: int) -> Messages:
        """Returns the messages after a completion, whose entries are at `start`. There are none if it was added to.

        The results of its calls come first, in the order of the calls and with the ids that those had.
        """
        end = start + len(completion)
        num_messages = self.entries[end - 1].end
        if end < len(self.entries) and self.entries[end].end == num_messages:
            return []
        results = [
            self._messages[sent.result_index] | {"tool_call_id": known.call_id}
            for known, sent in zip(completion, self.entries[start:end], strict=True)
            if sent.result_index is not None
        ]
        taken = {entry.result_index for entry in self.entries[:end]}
        later_indices = range(num_messages, len(self._messages))
        return results + [self._messages[index] for index in later_indices if index not in taken]

    def _is_same(self, known: Entry, sent: Entry) -> bool:
        if known.role != sent.role:
            return False
        thoughts_agree = not (known.thought and sent.thought) or _same_text(known.thought, sent.thought)
        if known.role == "call":
            parameters = self.tools.get(known.text, {}).get("parameters", {})
            is_same_tool = known.text == sent.text
            return thoughts_agree and is_same_tool and same_arguments(known.arguments, sent.arguments, parameters)
        if thoughts_agree and _same_text(known.text, sent.text):
            return True
        if thoughts_agree and known.stop_string and _same_text(_joined(known.text, known.stop_string), sent.text):
            return True
        # Thinking that the template opened, and that never closed, has no mark by which to tell it from an answer.
        return _same_text(_joined(known.thought, known.text), _joined(sent.thought, sent.text))


def entries_of(messages: Messages) -> list[Entry]:
    """Returns the entries of the messages. A result for which there is no call is an entry of its own."""
    entries: list[Entry] = []
    open_calls: defaultdict[str, deque[Entry]] = defaultdict(deque)  # Some clients give all calls the same id.
    end = 0
    for role, consecutive in groupby(messages, lambda message: message["role"]):
        run = list(consecutive)
        start = end
        end += len(run)
        if role == "assistant":
            turn = _assistant_entries(run, end)
            entries += turn
            open_calls.clear()
            for call in (entry for entry in turn if entry.role == "call"):
                open_calls[call.call_id].append(call)
        elif role == "tool":
            for index, message in enumerate(run, start):
                if calls := open_calls[str(message.get("tool_call_id") or "")]:
                    call = calls.popleft()
                    call.result = _text_of(message)
                    call.result_index = index
                else:
                    entries.append(Entry(role, _text_of(message), index + 1))
        else:
            entries.append(Entry(role, _joined(*map(_text_of, run)), end))
    return entries


def completion_entries(response: ChatResponse) -> list[Entry]:
    """Returns the entries of the model's turn."""
    first, *others = entries_of([copy.deepcopy(response.message_with_thinking_apart())])
    return [replace(first, stop_string=response.stop_string or ""), *others]


def _assistant_entries(messages: Messages, end: int) -> list[Entry]:
    """Returns one turn's text, unless it has only calls, and then its calls."""
    thoughts = []
    answers = []
    calls = []
    for message in messages:
        thought, answer = split_thinking(_text_of(message), thinking.USUAL_MARKS)
        thoughts += [str(message.get(REASONING) or ""), thought]
        answers.append(answer)
        for call in message.get("tool_calls") or ():
            function = call.get("function", call)
            call_id = str(call.get("id") or "")
            calls.append(Entry("call", function.get("name"), end, arguments=function.get("arguments"), call_id=call_id))
    text = _joined(*answers).strip()
    entries = [Entry("assistant", text, end), *calls] if text or not calls else calls
    entries[0].thought = _joined(*thoughts).strip()
    return entries


def _text_of(message: dict[str, Any]) -> str:
    content = message.get("content") or ""
    if isinstance(content, list):  # Only `episode.chat` passes parts on, and they may be images.
        return "".join(str(part.get("text", part) if isinstance(part, dict) else part) for part in content)
    return str(content)


def _joined(*texts: str) -> str:
    return PARAGRAPH_BREAK.join(texts)


def _same_result(known: Entry, sent: Entry) -> bool:
    if known.result is None or sent.result is None:
        return known.result is sent.result
    return _same_text(known.result, sent.result)


def _same_text(first: str, second: str) -> bool:
    """Whether two texts differ only in white space at their ends, or where one of them has a paragraph break."""
    if first == second:
        return True
    first_parts = _paragraphs(first)
    second_parts = _paragraphs(second)
    while first_parts and second_parts:
        if len(first_parts[-1]) > len(second_parts[-1]):
            first_parts, second_parts = second_parts, first_parts
        shorter = first_parts.pop()
        longer = second_parts.pop()
        if not longer.endswith(shorter):
            return False
        if rest := longer.removesuffix(shorter).rstrip():
            second_parts.append(rest)
    return not first_parts and not second_parts


def _paragraphs(text: str) -> list[str]:
    return [stripped for part in text.split(PARAGRAPH_BREAK) if (stripped := part.strip())]
