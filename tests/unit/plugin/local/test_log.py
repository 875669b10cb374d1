"""A local run's log on a disk that fills. The disk is full as far as `AppendableFile.append` can tell."""

import errno
from unittest import mock

from kubectl_nrl.local import log as local_log
from kubectl_nrl.local.log import LocalLog
from nrl_api.storage.appendable_file import AppendableFile


def test_output_waits_for_room_and_what_was_too_much_is_counted(tmp_path, monkeypatch):
    monkeypatch.setattr(local_log, "_MAX_UNSAVED_BYTES", 5)
    warnings = []
    with LocalLog(tmp_path / "log", warnings.append) as log:
        with mock.patch.object(AppendableFile, "append", side_effect=OSError(errno.ENOSPC, "No space left on device")):
            for line in (b"one\n", b"two\n", b"three\n"):
                log.write(line)
                log.flush()
        log.flush()
        log.write(b"four\n")
    gap = "[nrl: 6 bytes are missing here, since the log could not be written]"
    assert (tmp_path / "log").read_text().splitlines() == ["one", "two", gap, "four"]
    assert ["No space left" in warning for warning in warnings] == [True]
