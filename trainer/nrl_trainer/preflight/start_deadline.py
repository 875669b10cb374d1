"""Enforces the start deadline inside a preflight pod, since the operator cannot see whether that is downloading."""

import threading
import time
from collections.abc import Callable

from nrl_api.causes import Cause
from nrl_api.protocol.channel import Channel
from nrl_api.protocol.events import AttemptEnded

_POLL_SECONDS = 0.5


def enforce(seconds: int, channel: Channel, on_timeout: Callable[[AttemptEnded], object]) -> None:
    """Starts a thread that calls `on_timeout` once `seconds` have passed in which no bytes arrived from the hub."""

    def wait() -> None:
        last_progress = time.monotonic()
        downloaded_at = None
        while time.monotonic() - last_progress <= seconds:
            time.sleep(_POLL_SECONDS)
            summary = channel.summary()
            if summary.downloaded_at != downloaded_at:
                last_progress = time.monotonic()
                downloaded_at = summary.downloaded_at
        message = f"Training did not begin within spec.deadlines.startSeconds ({seconds} s): {summary.message}"
        on_timeout(AttemptEnded(outcome="Failed", cause=Cause.START_TIMEOUT, message=message))

    threading.Thread(target=wait, name="start deadline", daemon=True).start()
