"""A manifest as a form, which `ui` shows and `init` prompts for. It is derived from the spec, and draws nothing."""
