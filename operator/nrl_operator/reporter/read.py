"""`python -m nrl_operator.reporter.read URI OFFSET SIZE` prints that part of an object, or nothing if there is none."""

import sys
from contextlib import suppress

from nrl_api import places

if __name__ == "__main__":
    file = places.place(sys.argv[1])
    try:
        with suppress(FileNotFoundError), places.as_os_errors(file), file.open("rb") as stream:
            stream.seek(int(sys.argv[2]))
            sys.stdout.buffer.write(stream.read(int(sys.argv[3])))
    except OSError as error:
        sys.exit(f"cannot read {file}: {error}")
