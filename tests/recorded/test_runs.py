import pytest

from tests.recorded.runs import RUNS, environment, read_records, results

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", RUNS)
def test_a_run_gives_the_recorded_metrics_and_weights(name, tmp_path):
    record = next((record for record in read_records() if record["environment"] == environment()), None)
    if not record:
        pytest.skip(f"nothing was recorded with {environment()}; run `make record` before you change the code")
    assert results(name, tmp_path / name) == record["runs"][name]
