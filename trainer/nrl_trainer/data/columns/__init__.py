"""Decides what each column of a data set holds: the prompt, a completion, the answer, tools or images."""
