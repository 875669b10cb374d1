"""A terminal's colour codes, which programs also print where there is no terminal."""

import re

_CODE = re.compile(r"\x1b\[[0-9;]{0,64}m")


def colourless(text: str) -> str:
    return _CODE.sub("", text)
