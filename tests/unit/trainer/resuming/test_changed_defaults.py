"""A run that an earlier release began says once what has changed for it."""

import shutil

import yaml

from nrl_api.storage.ownership import PRIVATE
from nrl_api.storage.run_directory import RunDirectory
from nrl_trainer.resuming import run_record
from tests.support.monitors.attempts import job_config


def begin(folder, attempt, **changes):
    directory = RunDirectory(folder)
    assigned = job_config(folder, None, attempt=attempt, **changes)
    run_record.record_start(
        directory, run_record.claim_directory(directory, assigned, {}), assigned, step=0, resume_point=None
    )
    return directory.record().history[-1].changed_defaults


def make_it_the_first_releases(folder):
    record = yaml.safe_load((folder / "run.yaml").read_text())
    del record["defaultsVersion"]
    (folder / "run.yaml").write_text(yaml.safe_dump(record))
    shutil.rmtree(folder / PRIVATE)


def test_the_first_attempt_after_an_upgrade_logs_and_records_what_bears_on_the_run(tmp_path, caplog):
    dapo = {"algorithm": {"name": "dapo"}, "rewards": [{"name": "math"}]}
    assert begin(tmp_path, 1, **dapo) is None
    make_it_the_first_releases(tmp_path)
    warnings = " ".join(begin(tmp_path, 2, **dapo))
    assert "grade only the final answer" in warnings
    assert "truncated importance sampling" in warnings
    assert "dapo makes 4 updates a step" in warnings
    assert "workflow" not in warnings
    assert "An earlier nrl began this run. From now on, math and exact" in caplog.text
    assert begin(tmp_path, 3, **dapo) is None


def test_sft_hears_of_its_tokens_and_not_of_rewards(tmp_path):
    sft = {"algorithm": {"name": "sft"}, "rewards": None}
    begin(tmp_path, 1, **sft)
    make_it_the_first_releases(tmp_path)
    warnings = " ".join(begin(tmp_path, 2, **sft))
    assert "ends with a stop token" in warnings
    assert "importance" not in warnings
    assert "final answer" not in warnings
