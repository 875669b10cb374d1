"""Runs episodes of several turns on worker pods of their own.

    driver                                 episode pods                              engines
    EpisodeScheduler ── WorkerOrders ────> EpisodeWorker: EpisodeHost ── requests ──>
      EpisodeWorkerPool <── WorkerReport ──   an EpisodeRunner for each episode

The driver sends each episode's prompt, and gets the finished episode back. The turns in between go straight from the
worker to an engine. Only in lockstep, which makes a run on CPUs repeatable, do they go through the driver.
"""
