"""The checks of `kubectl nrl doctor`. Each `check_*` function yields findings, and `checkup.run_checks` runs them."""
