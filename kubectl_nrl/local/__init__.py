"""Runs a manifest on this machine, with no cluster: `launch --local` and `rehearse`."""
