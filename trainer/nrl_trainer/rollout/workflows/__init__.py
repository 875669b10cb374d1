"""Runs the user's workflows of several turns, and keeps the tokens that the model sampled in them.

    the workflow's thread or task                 the driver's main thread
    Session.chat, or the OpenAI server ──> RequestQueue ──> EpisodeRunner ──> EpisodeScheduler ──> engines
                                                            with its Transcript of token ids

Only the main thread talks to the engines, and only while the loop polls the scheduler.
"""
