"""The reward `code`, which runs a completion's Python against its row's tests.

    the completion ── blocks.py ─────────────────► its code ──┐
                                                              ├─ grading.py, in a sandbox ─► a verdict
    the row ───────── row_tests.py, analysis.py ─► its tests ─┘

Neither the code nor the tests ever run in this process. `nrl_pod.grader` is the part that runs in the sandbox.
"""
