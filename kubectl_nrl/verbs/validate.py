from kubectl_nrl import options


def validate(
    file: options.File,
    settings: options.Settings = None,
    name: options.Name = None,
    output: options.Output = options.Format.YAML,
) -> None:
    """Check a manifest, offline, and print it with its defaults filled in."""
    from kubectl_nrl.manifest import load

    options.show(load(file, settings, name).run.document(), output or options.Format.YAML)
