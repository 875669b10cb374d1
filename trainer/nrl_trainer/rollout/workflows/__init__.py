"""Runs the user's workflows of several turns, and keeps the tokens that the model sampled in them.

    the workflow's thread or task                 the episode worker's scheduling thread
    Session.chat, or the endpoint      ──> RequestQueue ──> EpisodeRunner ──> EpisodeScheduler ──> engines
                                                            with its Transcript of token ids

Only the scheduling thread talks to the engines.
"""
