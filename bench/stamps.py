"""The entrypoint of the launch benchmark. It notes the time of its first line, and then keeps a worker busy."""

import os
import signal
import sys
import time
from pathlib import Path


def stamp(folder: Path, event: str) -> None:
    with (folder / event).open("a") as file:
        file.write(f"{time.time()}\n")


def main(folder: Path) -> None:
    stamp(folder, "began")
    import ray

    worker = ray.remote(type("Worker", (), {"work": lambda _: None})).options(num_cpus=1).remote()
    ray.get(worker.work.remote())
    if progress := os.environ.get("NRL_PROGRESS"):  # Without a new checkpoint, a second restart would back off.
        step = len((folder / "began").read_text().split())
        Path(progress).write_text(f'{{"step": {step}, "checkpoint": "step-{step}"}}\n')
    stamp(folder, "working")
    while not (folder / "die").exists():
        ray.get(worker.work.remote())
        time.sleep(0.1)
    (folder / "die").unlink()
    stamp(folder, "died")
    os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
