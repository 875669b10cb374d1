"""Finds where a JSON object ends without decoding it, since decoded values can take twenty times the room."""

_ALL_BUT_QUOTES_AND_BRACES = bytes(set(range(256)) - set(b'"{}'))


class ObjectScanner:
    """Counts the braces of one JSON object. It takes the text chunk by chunk, from the opening brace on."""

    def __init__(self) -> None:
        self._depth = 0
        self._in_string = False
        self._open_escape = b""  # A backslash at the end of the last chunk.

    def ends_in(self, chunk: str) -> bool:
        """Takes the next chunk, and returns whether the object ends within it."""
        import numpy  # A loop over the characters would take a minute.

        data = self._open_escape + chunk.encode(errors="replace")
        unescaped = data.replace(b"\\\\", b"..").replace(b'\\"', b"..")
        self._open_escape = b"\\" if unescaped.endswith(b"\\") else b""
        delimiters = numpy.frombuffer(unescaped.translate(None, _ALL_BUT_QUOTES_AND_BRACES), numpy.uint8)
        if not delimiters.size:
            return False
        in_string = numpy.logical_xor.accumulate(delimiters == ord('"')) ^ self._in_string
        depth_changes = (delimiters == ord("{")).astype(numpy.int8) - (delimiters == ord("}"))
        depths = self._depth + numpy.cumsum(depth_changes * ~in_string, dtype=numpy.int32)
        self._depth = int(depths[-1])
        self._in_string = bool(in_string[-1])
        return bool(depths.min() <= 0)
