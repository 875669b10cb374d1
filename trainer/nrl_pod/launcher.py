"""Ties a local run to the plugin that started it."""

import os
import shutil
import signal
import threading


def exit_with_the_launcher(scratch: str) -> None:
    """The plugin holds our standard input open for as long as it lives. Our process group is us and our Ray."""

    def wait() -> None:
        os.read(0, 1)
        shutil.rmtree(scratch, ignore_errors=True)
        os.killpg(os.getpid(), signal.SIGKILL)

    threading.Thread(target=wait, daemon=True).start()
