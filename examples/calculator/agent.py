"""The task of calculator.py, solved by an agent that uses only OpenAI's API."""

import json

from calculator import calculate, rewards
from openai import AsyncOpenAI

TOOL = {
    "name": "calculate",
    "description": "Works out arithmetic exactly.",
    "parameters": {"type": "object", "properties": {"expression": {"type": "string"}}, "required": ["expression"]},
}


async def solve(episode, answer, tool_bonus):
    """Runs one episode against the policy's OpenAI endpoint, and returns its rewards."""
    async with AsyncOpenAI(base_url=episode.base_url, api_key=episode.api_key) as client:
        completion = await converse(client, episode.messages)
    return rewards(completion, episode.messages, answer, tool_bonus)


async def converse(client, messages):
    """Runs the tools that the model calls until it answers, and returns that text."""
    tools = [{"type": "function", "function": TOOL}]
    while True:
        response = await client.chat.completions.create(model="policy", messages=messages, tools=tools)
        message = response.choices[0].message
        messages.append(message.model_dump(exclude_none=True))
        if not message.tool_calls:
            return message.content
        for call in message.tool_calls:
            try:
                result = calculate(**json.loads(call.function.arguments))
            except Exception as error:  # noqa: BLE001 - the model may have written anything, and can try again
                result = f"Error: {error}"
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
