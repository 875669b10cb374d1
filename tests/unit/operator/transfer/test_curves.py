import json
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nrl_api.storage.run_directory import RunDirectory
from nrl_operator.transfer import curves
from nrl_operator.transfer.queries import ReadCurves, ReadTail


@settings(max_examples=25)
@given(st.integers(1, 1000), st.randoms(use_true_random=True))
def test_a_thinned_curve_keeps_the_mean_the_extremes_and_the_end(tmp_path_factory, count, rng):
    directory = RunDirectory(tmp_path_factory.mktemp("run"))
    values = [rng.gauss(0, 1) for _ in range(count)]
    directory.write_metrics({"step": step, "a": value} for step, value in enumerate(values, 1))
    curve = ReadCurves().execute(directory.path).metrics.by_name["a"]
    widths = [after - before for before, after in zip([0, *curve.steps], curve.steps, strict=False)]
    assert min(curve.lows) == min(values)
    assert max(curve.highs) == max(values)
    assert curve.steps[-1] == count
    assert sum(width * mean for width, mean in zip(widths, curve.means, strict=True)) == pytest.approx(sum(values))
    assert len(curve.steps) == count if count <= curves.MAX_POINTS else len(curve.steps) <= curves.MAX_POINTS


def test_a_long_run_is_sampled_evenly_up_to_its_last_step(tmp_path):
    directory = RunDirectory(tmp_path)
    directory.write_metrics({"step": step, "a": step} for step in range(1, 20_001))
    result = curves.read(directory.metrics_file)
    curve = result.by_name["a"]
    assert result.every == 4
    assert curve.first == 1
    assert curve.lows[0] == 1
    assert curve.steps[-1] == 20_000
    assert curve.highs == curve.steps
    assert curves.last_row(directory.metrics_file) == {"step": 20_000, "a": 20_000}


def test_what_is_no_number_or_no_row_is_left_out(tmp_path):
    rows = [{"step": 1, "a": math.nan, "b": "text", "c": True}, [1], {"a": 1}, {"step": 2, "a": 0.5, "b": 10**400}]
    (file := tmp_path / "metrics.jsonl").write_text("\r\n".join(map(json.dumps, rows)) + '\n\n{\n{"step": 3, "a"')
    result = curves.read(file)
    assert {name: (curve.steps, curve.means) for name, curve in result.by_name.items()} == {"a": ([2], [0.5])}
    assert result.damaged == 3
    assert curves.read(tmp_path / "missing") == curves.Curves()


@pytest.mark.parametrize(("size", "text", "whole"), [(99, "one\ntwo\n", True), (6, "two\n", False), (2, "o\n", False)])
def test_a_tail_begins_with_a_whole_line_if_it_has_one(size, text, whole, tmp_path):
    (tmp_path / "logs").mkdir()
    RunDirectory(tmp_path).log(1).write_text("one\ntwo\n")
    assert dict(ReadTail(attempt=1, size=size).execute(tmp_path)) == {"text": text, "whole": whole}
