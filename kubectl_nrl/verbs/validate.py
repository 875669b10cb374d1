"""`kubectl nrl validate` checks a manifest offline."""

from kubectl_nrl import options
from kubectl_nrl.output import resources
from kubectl_nrl.output.resources import OutputFormat
from nrl_api.errors import UserError


def validate(
    file: options.File,
    settings: options.Settings = None,
    name: options.Name = None,
    output: options.Output = OutputFormat.YAML,
) -> None:
    """Check a manifest, offline, and print its run, or each run of a sweep, with the defaults filled in."""
    from kubectl_nrl.manifest.loading import load_all, warn_of_fields_without_effect
    from nrl_api.schema import yaml_text

    manifests = load_all(file, settings, name)
    if errors := [error for manifest in manifests for error in manifest.run.spec.oversized_pods()]:
        raise UserError(*dict.fromkeys(errors))
    warn_of_fields_without_effect(manifests)
    runs = [manifest.run.document() for manifest in manifests]
    if output in (OutputFormat.JSON, OutputFormat.NAME):
        resources.show(resources.one_or_list(runs), output)
    else:
        print(yaml_text.dump(*runs), end="")
