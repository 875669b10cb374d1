"""Renders conversations with the model's chat template, and finds the turns that count towards the loss."""
