"""Parses a row, in any trainer's layout, into messages in OpenAI's form. Nothing here needs a tokenizer."""
