"""Finds where a JSON object ends without decoding it, since decoded values can take twenty times the room."""

_OTHER_BYTES = bytes(set(range(256)) - set(b'"{}'))


class ObjectScanner:
    """Takes the text of an object piece by piece, from its opening brace on."""

    def __init__(self) -> None:
        self._depth = 0
        self._in_string = False
        self._open_escape = b""  # A backslash at the end of the last piece.

    def ends_in(self, piece: str) -> bool:
        import numpy  # A loop over the characters would take a minute.

        data = self._open_escape + piece.encode(errors="replace")
        unescaped = data.replace(b"\\\\", b"..").replace(b'\\"', b"..")
        self._open_escape = b"\\" if unescaped.endswith(b"\\") else b""
        marks = numpy.frombuffer(unescaped.translate(None, _OTHER_BYTES), numpy.uint8)
        if not marks.size:
            return False
        in_string = numpy.logical_xor.accumulate(marks == ord('"')) ^ self._in_string
        steps = (marks == ord("{")).astype(numpy.int8) - (marks == ord("}"))
        depths = self._depth + numpy.cumsum(steps * ~in_string, dtype=numpy.int32)
        self._depth = int(depths[-1])
        self._in_string = bool(in_string[-1])
        return bool(depths.min() <= 0)
