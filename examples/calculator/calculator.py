"""A workflow with one tool. Only what the model writes is learned, and never what the calculator answers."""

import ast
import operator
import re
from fractions import Fraction

LONGEST = 200
OPERATORS = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.UAdd: operator.pos,
    ast.USub: operator.neg,
}


def solve(episode, answer, tool_bonus):
    reply = episode.chat(tools=[calculate])
    return rewards(reply, episode.messages, answer, tool_bonus)


def rewards(reply, messages, answer, tool_bonus):
    numbers = re.findall(r"-?\d+(?:\.\d+)?", reply.replace(",", ""))
    correct = bool(numbers) and float(numbers[-1]) == float(answer)
    calculated = any(each["role"] == "tool" and not each["content"].startswith("Error") for each in messages)
    return {"correct": float(correct), "tool": tool_bonus * calculated}


def calculate(expression: str) -> str:
    """Works out arithmetic exactly.

    Args:
        expression: Numbers with + - * / and brackets, such as (12 + 7) * 3.
    """
    if len(expression) > LONGEST:
        raise ValueError(f"the expression may have {LONGEST} characters")
    value = value_of(ast.parse(expression.strip(), mode="eval").body)
    return str(value.numerator if value.denominator == 1 else float(value))


def value_of(node):
    """The model's text is parsed and never run."""
    match node:
        case ast.Constant(value=number) if type(number) in (int, float):
            return Fraction(str(number))
        case ast.BinOp(left, op, right) if type(op) in OPERATORS:
            return OPERATORS[type(op)](value_of(left), value_of(right))
        case ast.UnaryOp(op, operand) if type(op) in OPERATORS:
            return OPERATORS[type(op)](value_of(operand))
    raise ValueError("only numbers, + - * / and brackets are allowed")
