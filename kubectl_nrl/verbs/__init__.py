"""One module for each verb, with a function of the module's name. Each imports what is slow only when it runs.

The verb is the name up to its first underscore, so that `list_runs` need not hide Python's `list`.
"""
