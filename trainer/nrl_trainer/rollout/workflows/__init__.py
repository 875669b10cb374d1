"""Runs the user's programs of several turns, and keeps the tokens that the model sampled in them."""
