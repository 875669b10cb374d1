"""A workflow with one tool. Only what the model writes is learned, and never what the calculator answers."""

import ast
import operator
import re
from fractions import Fraction

MAX_LENGTH = 200
OPERATORS = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.UAdd: operator.pos,
    ast.USub: operator.neg,
}


def solve(episode, answer, tool_bonus):
    """Runs one episode, in which the model may call the calculator, and returns its rewards."""
    completion = episode.chat(tools=[calculate])
    return rewards(completion, episode.messages, answer, tool_bonus)


def rewards(completion, messages, answer, tool_bonus):
    """Returns one reward for the right answer, and a bonus for a call to the tool that worked."""
    numbers = re.findall(r"-?\d+(?:\.\d+)?", completion.replace(",", ""))
    correct = bool(numbers) and float(numbers[-1]) == float(answer)
    calculated = any(message["role"] == "tool" and not message["content"].startswith("Error") for message in messages)
    return {"correct": float(correct), "tool": tool_bonus * calculated}


def calculate(expression: str) -> str:
    """Works out arithmetic exactly.

    Args:
        expression: Numbers with + - * / and brackets, such as (12 + 7) * 3.
    """
    if len(expression) > MAX_LENGTH:
        raise ValueError(f"the expression may have {MAX_LENGTH} characters")
    value = value_of(ast.parse(expression.strip(), mode="eval").body)
    return str(value.numerator if value.denominator == 1 else float(value))


def value_of(node):
    """Evaluates a node of a syntax tree. The model's text is only parsed, and never run."""
    match node:
        case ast.Constant(value=number) if type(number) in (int, float):
            return Fraction(str(number))
        case ast.BinOp(left, op, right) if type(op) in OPERATORS:
            return OPERATORS[type(op)](value_of(left), value_of(right))
        case ast.UnaryOp(op, operand) if type(op) in OPERATORS:
            return OPERATORS[type(op)](value_of(operand))
    raise ValueError("only numbers, + - * / and brackets are allowed")
