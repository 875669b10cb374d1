"""The FSDP2 backend, which trains the transformers model itself. It begins at `backend.FsdpBackend`."""
