"""Chat messages as text for people to read and search."""

import json
from typing import Any


def format_content(content: object) -> str:
    """Formats plain text, or a list of chat messages."""
    return "\n".join(map(_format_message, content)) if isinstance(content, list) else str(content)


def _format_message(message: dict[str, Any]) -> str:
    """Formats a chat message. Its content is text or a list of texts and images, and may come with tool calls."""
    content = message.get("content") or []
    if isinstance(content, list):
        texts = [item.get("text") or f"[{item.get('type')}]" for item in content]
    else:
        texts = [content]
    for call in message.get("tool_calls") or ():
        function = call.get("function", call)
        arguments = function.get("arguments", {})
        if not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False)
        texts.append(f"[calls {function['name']} with {arguments}]")
    return f"{message['role']}: {' '.join(map(str, texts))}"
