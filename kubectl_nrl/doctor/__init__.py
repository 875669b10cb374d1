"""The checks of `kubectl nrl doctor`. Each yields findings, and `checkup` runs them all."""
