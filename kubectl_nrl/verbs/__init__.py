"""The verbs. Each is a module with a function of the module's name, whose docstring is the verb's help.

The verb is the name up to its first underscore, so that `list_runs` need not hide Python's `list`. Every command
imports all of these modules, so a verb imports what is slow only when it runs.
"""
