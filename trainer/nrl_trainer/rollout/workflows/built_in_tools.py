"""The tools `shell` and `python`, which run in the episode's sandbox, and the workflow that only offers them."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from nrl_api.errors import UserError, suggestion
from nrl_trainer.rollout.workflows.episode_sandbox import EpisodeSandbox
from nrl_trainer.rollout.workflows.tools import Tool
from nrl_trainer.sandboxes.protocol import CommandResult

_MAX_RESULT_CHARACTERS = 4000  # About a thousand tokens, so that one command cannot use up a conversation's room.


def workflow_with(tool_names: Sequence[str]) -> Callable[[Any], Awaitable[None]]:
    """Returns the workflow of `workflow.tools`."""

    async def use_tools(episode: Any) -> None:
        await episode.chat(tools=list(dict.fromkeys(tool_names)))

    return use_tools


def built_in_tool(name: str, sandbox: EpisodeSandbox) -> Tool:
    """Returns the tool of that name. Its docstring is what the model reads."""

    def shell(command: str) -> str:
        """Runs a shell command, and returns its output. Files stay from one call to the next.

        Args:
            command: The command line.
        """
        return _as_text(sandbox.run(_require_text("command", command)))

    def python(code: str) -> str:
        """Runs a Python program, and returns what it prints. Files stay from one call to the next. Variables do not.

        Args:
            code: The program's source.
        """
        return _as_text(sandbox.run(["python3", "-"], stdin=_require_text("code", code)))

    tools: dict[str, Tool] = {"shell": shell, "python": python}
    if name not in tools:
        raise UserError(f"chat: there is no built-in tool {name!r}; {suggestion(name, tools)}")
    return tools[name]


def _require_text(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a string")
    return value


def _as_text(result: CommandResult) -> str:
    """Returns the output, or its two ends if it is long, and how the command failed if it did."""
    output = "\n".join(text.rstrip("\n") for text in (result.stdout, result.stderr) if text)
    if (excess := len(output) - _MAX_RESULT_CHARACTERS) > 0:
        half = _MAX_RESULT_CHARACTERS // 2
        output = f"{output[:half]}\n[{excess} characters are left out]\n{output[-half:]}"
    if result.timed_out:
        return f"{output}\n[timed out]".lstrip("\n")
    if result.exit_code:
        return f"{output}\n[exit code {result.exit_code}]".lstrip("\n")
    return output or "[no output]"
