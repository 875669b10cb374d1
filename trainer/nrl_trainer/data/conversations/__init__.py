"""Parses a row, in any trainer's layout, into messages in OpenAI's form. Nothing here needs a tokenizer.

`row_parser.parse_row` is the way in. The other modules each read one thing that a row or a message may hold.
"""
