"""No Windows is at hand, so this Python only claims to be on it."""

import subprocess
import sys

import pytest


@pytest.mark.parametrize("module", ["kubectl_nrl.main", "kubectl_nrl.completion"])
def test_windows_is_refused_in_one_line(module):
    code = f"import sys; sys.platform = 'win32'; sys.modules['fcntl'] = None; from {module} import main; main()"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    assert result.returncode == 1
    assert result.stderr == "error: kubectl nrl runs on Linux and macOS; on Windows, install and run it within WSL\n"
