"""Carries requests and replies between the two processes, as lines of JSON.

Either side may ask, and a side that waits for a reply serves the requests that come meanwhile, as for a callback. Such
nested calls form a conversation, which has one thread on each side. The two main threads share one.
"""

import itertools
import json
import os
import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any, NoReturn

Message = dict[str, Any]
_MAIN_CONVERSATION = "main"


class Connection:
    """One side's end of the pipes. It must be made in the main thread."""

    def __init__(
        self, read_fd: int, write_fd: int, serve: Callable[[Message], Message], abort: Callable[[str], NoReturn]
    ) -> None:
        """`abort` ends the process once the other side has ended or broken the protocol, which nobody may catch."""
        self._reader = os.fdopen(read_fd, "rb")
        self._writer = os.fdopen(write_fd, "wb")
        self._serve = serve
        self._abort = abort
        self._write_lock = threading.Lock()
        self._numbers = itertools.count()
        self._inboxes: dict[str, SimpleQueue[Message]] = {_MAIN_CONVERSATION: SimpleQueue()}
        self._this_thread = threading.local()
        self._this_thread.conversation = _MAIN_CONVERSATION
        threading.Thread(target=self._read_messages, daemon=True).start()

    def ask(self, request: Message) -> Message:
        """Sends a request, and returns its reply."""
        conversation = getattr(self._this_thread, "conversation", None)
        if conversation:
            self._send(conversation, "request", request)
            return self.serve_until_reply()
        conversation = f"{os.getpid()}-{next(self._numbers)}"
        self._inboxes[conversation] = SimpleQueue()
        self._this_thread.conversation = conversation
        try:
            return self.ask(request)
        finally:
            self._this_thread.conversation = None
            del self._inboxes[conversation]

    def serve_until_reply(self) -> Message:
        conversation = self._this_thread.conversation
        while "request" in (message := self._inboxes[conversation].get()):
            self._send(conversation, "reply", self._serve(message["request"]))
        reply: Message = message["reply"]
        return reply

    def _send(self, conversation: str, kind: str, body: Message) -> None:
        line = json.dumps({"conversation": conversation, kind: body}).encode() + b"\n"
        try:
            with self._write_lock:
                self._writer.write(line)
                self._writer.flush()
        except OSError:
            self._abort("the solution's process ended")

    def _read_messages(self) -> None:
        try:
            for line in self._reader:
                self._deliver(json.loads(line))
        except BaseException:  # noqa: BLE001 - the other side can send anything
            self._abort("the solution's process sent what is no message")
        self._abort("the solution's process ended")

    def _deliver(self, message: Message) -> None:
        conversation = message["conversation"]
        if "request" not in message and "reply" not in message:
            raise ValueError("neither a request nor a reply")
        if conversation in self._inboxes:
            self._inboxes[conversation].put(message)
        else:
            self._inboxes[conversation] = SimpleQueue()
            threading.Thread(target=self._serve_once, args=(conversation, message["request"]), daemon=True).start()

    def _serve_once(self, conversation: str, request: Message) -> None:
        self._this_thread.conversation = conversation
        reply = self._serve(request)
        del self._inboxes[conversation]
        self._send(conversation, "reply", reply)
