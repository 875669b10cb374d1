"""The styles of a line of text. Each is a CSS class, which both the pages and the form use."""

from typing import Literal

Tone = Literal["", "title", "heading", "quiet", "good", "warning", "problem", "fault", "passage"]
