"""`kubectl nrl schema` prints a manifest's JSON Schema."""


def schema() -> None:
    """Print the JSON Schema of a manifest, for an editor's completion. Needs no cluster."""
    from kubectl_nrl.manifest import editor_schema

    print(editor_schema.text(), end="")
