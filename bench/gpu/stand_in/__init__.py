"""On the path of the bundle's parts, so that `import ray` finds the package in here."""
