"""A manifest past a limit is refused quickly, and one at the limit is read."""

import pytest

from nrl_api.schema import yaml_text
from tests.support.capped import run_capped

HEAD = "apiVersion: nrl.dev/v1alpha1\nkind: RLRun\nmetadata: {name: big}\nspec:\n  storage: {claimName: work}\n"
LAUGHS = "  a0: &a0 [x]\n" + "".join(
    f"  a{level}: &a{level} [{','.join([f'*a{level - 1}'] * 9)}]\n" for level in range(1, 6)
)
PAST_A_LIMIT = {
    "aliases of a long value": (
        f"  entrypoint: [&s {'x' * 200_000}{',*s' * 40_000}]",
        "2097152 characters, with aliases",
    ),
    "aliases of a long key": (
        f"  a: [&s {{? {'x' * 200_000} : 1}}{',*s' * 20_000}]",
        "2097152 characters, with aliases",
    ),
    "a long value": (f"  project: '{': ' * 400_000}'", ":6: a value has 800000 characters, and may have 262144"),
    "a long number": (f"  ttlSecondsAfterFinished: {'9' * 200_000}", "a number may have at most 400 characters"),
    "a long number in hex": (f"  ttlSecondsAfterFinished: 0x{'f' * 200_000}", "a number may have at most 400"),
    "many values": (f"  entrypoint: [{'a,' * 450_000}]", ":6: more than 50000 values"),
    "many documents": (f"\n---\n{LAUGHS.replace(',*a4' * 8, '')}" * 2000, "more than 50000 values"),
    "deep nesting": (f"  entrypoint: {'[' * 200_000}{']' * 200_000}", ":6: nested more than 40 levels deep"),
}


@pytest.mark.parametrize("case", PAST_A_LIMIT)
def test_past_a_limit_the_refusal_is_quick_and_names_it(tmp_path, case):
    text, words = PAST_A_LIMIT[case]
    (tmp_path / "run.yaml").write_text(f"{HEAD}{text}\n")
    (line,) = run_capped("validate", "-f", tmp_path / "run.yaml").splitlines()
    assert line.startswith("error: ")
    assert words in line


def test_thousands_of_unknown_fields_are_refused_as_quickly(tmp_path):
    unknown_fields = "".join(f"  field{number}: 1\n" for number in range(20_000))
    (tmp_path / "run.yaml").write_text(f"{HEAD}  entrypoint: [train]\n{unknown_fields}")
    lines = run_capped("validate", "-f", tmp_path / "run.yaml").splitlines()
    assert len(lines) == 101
    assert "spec.field0: unknown field" in lines[0]
    assert lines[-1] == "error: and 19,900 more mistakes"


def test_what_is_at_the_limits_is_read():
    text = "x" * yaml_text.MAX_SCALAR_CHARACTERS
    (parsed,) = yaml_text.parse(f"[&s {text}{',*s' * 6}, {'9' * 400}]", "run.yaml")
    assert parsed.value == [*[text] * 7, 10**400 - 1]


def test_of_merged_mappings_the_first_wins_and_own_keys_win_over_all():
    (parsed,) = yaml_text.parse("{<<: [{a: 1, b: 1}, {a: 2, c: 2}], b: 3}", "run.yaml")
    assert parsed.value == {"a": 1, "b": 3, "c": 2}
