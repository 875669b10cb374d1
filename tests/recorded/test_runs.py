import json

import pytest

from tests.recorded.runs import RECORD, RUNS, environment, results

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", RUNS)
def test_a_run_gives_the_recorded_metrics_and_weights(name, tmp_path):
    record = json.loads(RECORD.read_text())
    if environment() != record["environment"]:
        pytest.skip(f"recorded with {record['environment']}; run `make record` here before you change the code")
    assert results(name, tmp_path / name) == record["runs"][name]
