"""`kubectl nrl init` writes a new project."""

import shlex
import sys
from pathlib import Path
from typing import Annotated

import typer

from kubectl_nrl.output import terminal


def init(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="The project's folder. It is made if need be.")],
    name: Annotated[str | None, typer.Option(help="The run's name. Unset: the folder's.")] = None,
    algorithm: Annotated[str | None, typer.Option(help="A preset, such as grpo, ppo, sft or dpo.")] = None,
    model: Annotated[str | None, typer.Option(help="A Hugging Face model id, or a folder.")] = None,
    data: Annotated[str | None, typer.Option(metavar="PATH", help="A Hugging Face data set id, or files.")] = None,
    subset: Annotated[str | None, typer.Option(help="The configuration of that data set.")] = None,
    reward: Annotated[
        str | None, typer.Option(help="math, exact, format, length, or module:function. Unset: the example.")
    ] = None,
    gpus: Annotated[str | None, typer.Option(metavar="N", help="GPUs in each pod. With 0 it trains on CPUs.")] = None,
    pods: Annotated[str | None, typer.Option(metavar="N", help="Pods that learn.")] = None,
    gpu_type: Annotated[str | None, typer.Option(help="The nodes' nvidia.com/gpu.product.")] = None,
    claim: Annotated[str | None, typer.Option(help="The PersistentVolumeClaim for checkpoints and logs.")] = None,
    uri: Annotated[str | None, typer.Option(help="Or an s3://, gs:// or az:// URI for them.")] = None,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Ask nothing, as when there is no terminal.")] = False,
) -> None:
    """Write a project folder with a manifest and an example reward. Asks for what no flag gives."""
    from kubectl_nrl.form import interview, scaffold

    flags = {"name": name, "algorithm": algorithm, "model": model, "data": data, "subset": subset, "reward": reward}
    flags |= {"gpus": gpus, "pods": pods, "gpu-type": gpu_type, "claim": claim, "uri": uri}
    scaffold.require_free_folder(folder)
    form_state = scaffold.initial_state(folder)
    answers = {flag: text for flag, text in flags.items() if text is not None}
    interview.fill(form_state, answers, interactive=sys.stdin.isatty() and not yes)
    written = scaffold.write(folder, form_state)
    terminal.say(f"Wrote {', '.join(written)} in {folder}. Next:")
    file = shlex.quote(str(folder / scaffold.MANIFEST))
    next_steps = {
        "data": "rows as the model will see them",
        "doctor": "whether it fits",
        "launch --follow": "train",
        "ui": "all of that in a browser",
    }
    rows = [[f"kubectl nrl {verb} -f {file}", f"# {purpose}"] for verb, purpose in next_steps.items()]
    terminal.say(terminal.table(rows, "  "))
