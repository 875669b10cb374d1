"""The kubectl plugin, `kubectl nrl`. Its command line starts in `main.py`, and each verb has a module in `verbs/`."""

import sys

# The check is here because both commands' modules would fail as they are imported: Windows lacks fcntl.
if sys.platform == "win32":
    sys.exit("error: kubectl nrl runs on Linux and macOS; on Windows, install and run it within WSL")
