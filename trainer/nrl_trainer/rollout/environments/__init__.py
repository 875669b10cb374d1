"""The clients of `spec.environment`. Each plays an episode against a library that runs in a pod of its own."""
