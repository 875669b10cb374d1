"""The spec lists the built-in functions without importing torch, so its names and the registry's could drift apart."""

from dataclasses import fields

import pytest

from nrl_api.schema.string_types import BUILT_IN_PARTS
from nrl_api.spec.algorithm import Algorithm
from nrl_trainer.algorithms.registry import BUILT_IN, AlgorithmFns


def names_in_the_spec(model, prefix=""):
    """The built-in names that each field accepts, by the field's path."""
    names = {}
    for name, field in model.model_fields.items():
        if hasattr(field.annotation, "model_fields"):
            names |= names_in_the_spec(field.annotation, f"{prefix}{name}.")
        for constraint in field.metadata:
            if built_in := BUILT_IN_PARTS.get(getattr(constraint, "pattern", None)):
                names[f"{prefix}{name}"] = set(built_in)
    return names


def test_the_registry_has_exactly_the_names_that_the_spec_accepts():
    assert {field: set(functions) for field, functions in BUILT_IN.items()} == names_in_the_spec(Algorithm)


@pytest.mark.parametrize("field", [field.name for field in fields(AlgorithmFns)])
def test_each_function_is_loaded_from_its_own_field(field):
    assert getattr(AlgorithmFns.load(Algorithm()), field).title.startswith(f"spec.algorithm.{field}")
