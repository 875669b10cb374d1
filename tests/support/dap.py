"""A client of the Debug Adapter Protocol, which does what VS Code does with a launch configuration."""

import json
import socket
from itertools import count


def printed_configuration(stream):
    """From the output of `debug --ide`, which stays open."""
    text = ""
    while not text.endswith("\n}\n"):
        line = stream.readline()
        assert line, f"the output ended after {text!r}"
        text += line
    return json.loads(text)


class Ide:
    def __init__(self, configuration):
        address = configuration["connect"]
        self._socket = socket.create_connection((address["host"], address["port"]), timeout=90)
        self._stream = self._socket.makefile("rb")
        self._numbers = count(1)
        self._unread = []
        self.ask("initialize", adapterID="debugpy", clientID="vscode", pathFormat="path", linesStartAt1=True)
        attaching = self._send("attach", configuration)
        self.event("initialized")
        self.ask("configurationDone")
        self._answer(attaching)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._stream.close()
        self._socket.close()

    def ask(self, command, **arguments):
        return self._answer(self._send(command, arguments))

    def event(self, name):
        return self._next(lambda message: message.get("event") == name).get("body")

    def stopped(self):
        """Waits for a stop, and returns its innermost frame."""
        self.thread = self.event("stopped")["threadId"]
        return self.ask("stackTrace", threadId=self.thread)["stackFrames"][0]

    def variables(self, frame):
        scope = self.ask("scopes", frameId=frame["id"])["scopes"][0]
        variables = self.ask("variables", variablesReference=scope["variablesReference"])["variables"]
        return {variable["name"]: variable["value"] for variable in variables}

    def _send(self, command, arguments):
        number = next(self._numbers)
        body = json.dumps({"seq": number, "type": "request", "command": command, "arguments": arguments}).encode()
        self._socket.sendall(b"Content-Length: %d\r\n\r\n%s" % (len(body), body))
        return number

    def _answer(self, number):
        response = self._next(lambda message: message.get("request_seq") == number)
        assert response["success"], response
        return response.get("body")

    def _next(self, wanted):
        while not (message := next(filter(wanted, self._unread), None)):
            header = self._stream.readline()
            assert header, "debugpy hung up"
            self._stream.readline()
            self._unread.append(json.loads(self._stream.read(int(header.partition(b":")[2]))))
        self._unread.remove(message)
        return message
