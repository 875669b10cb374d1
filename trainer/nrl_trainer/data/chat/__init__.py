"""Renders conversations with the model's chat template, and finds the turns that count towards the loss.

`renderer.ChatRenderer` is the way in. A template is a program that nrl cannot read, so what it does is found out by
rendering small conversations with a mark in them: see probes.py.
"""
