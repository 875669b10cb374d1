import json

import pytest

from kubectl_nrl import kubectl
from tests.plugin.doctor_world import SECRET, World
from tests.support import manifest, write_manifest


@pytest.fixture
def world(tmp_path, monkeypatch):
    monkeypatch.setattr(kubectl, "POLL_SECONDS", 0.01)
    return World(tmp_path, monkeypatch)


@pytest.fixture
def doctor(world, nrl, tmp_path):
    """Gives the lines of each verdict. Keywords are changes to a run, which is then checked too."""

    def run(*arguments, **changes):
        file = ("-f", write_manifest(tmp_path / "run.yaml", manifest(**changes))) if changes else ()
        code, out, err = nrl("doctor", *arguments, *file, "-o", "json")
        report, lines = json.loads(out), {"ok": [], "warning": [], "problem": [], "cannot tell": [], "notes": err}
        for each in report["findings"]:
            lines[each["verdict"]].append(f"{each['check']}: {each['message']}; {each.get('fix', '')}".rstrip("; "))
        assert (code, report["ok"]) == ((1, False) if lines["problem"] else (0, True))
        assert not world.leftovers
        assert SECRET not in out + err
        return lines

    return run
