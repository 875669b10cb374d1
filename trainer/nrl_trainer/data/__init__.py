"""Turns the rows of a data set into tokens.

`RowTokenizer` in tokenization.py is where a row becomes tokens. The whole path of a row is:

    a file, a folder, a glob or a hub id
      │  readers/sources.py            parses it into a `Table` of rows, kept on disk
      │  columns/roles.py              decides which column is the prompt, the completion, the answer, ...
      │  row_view.py                   gives every row all columns, and its `answer`
      ▼
    a row: a dict of columns
      │  tokenization.py               `RowTokenizer.tokenize` runs the next four steps
      │    conversations/row_parser.py   row → messages, and which turns are learned
      │    chat/turns.py                 messages → text, and the spans of those turns (an RL prompt has none)
      │    chat/renderer.py              applies the chat template, and calls the tokenizer
      │    token_limits.py               gives the limits past which the row is dropped or truncated
      ▼
    a `TokenizedRow`: tokens and `loss_mask`
      │  validation.py                 goes over all rows before training, and notes which are dropped
      │  dataset.py, order.py          shuffle and mix the rest, and tokenize each again when a step takes it
      ▼
    a `Prompt` for RL, or an `Example` for SFT and DPO

`nrl_trainer.preflight.data` puts these steps together for each data set of a run.
"""
