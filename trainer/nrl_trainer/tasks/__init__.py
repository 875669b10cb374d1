"""Built-in tasks, whose rows are generated and need no download. The path `builtin:NAME` reads the module NAME.

A run's fingerprint of its code covers the bytes of each reward's file. So any edit to a task's module, even to a
comment, tells the stored runs that use its reward that their code has changed.
"""
