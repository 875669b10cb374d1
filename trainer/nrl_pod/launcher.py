"""Ties a local run to the plugin that started it."""

import os
import shutil
import signal
import threading


def exit_with_the_launcher(scratch: str) -> None:
    """Kills our process group, which is us and our Ray, once the plugin is gone.

    The plugin holds our standard input open for as long as it lives.
    """

    def wait() -> None:
        os.read(0, 1)
        shutil.rmtree(scratch, ignore_errors=True)
        os.killpg(os.getpid(), signal.SIGKILL)

    threading.Thread(target=wait, daemon=True).start()
