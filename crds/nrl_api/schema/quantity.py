"""Parses Kubernetes' quantities into whole thousandths, so that sums and comparisons are exact."""

import math
import re
from fractions import Fraction

ONE = 1000
_UNITS = {
    **{unit: Fraction(1000) ** power for power, unit in enumerate(["n", "u", "m", "", *"kMGTPE"], -3)},
    **{f"{unit}i": Fraction(1024) ** power for power, unit in enumerate("KMGTPE", 1)},
}
_QUANTITY = re.compile(rf"([-+]?(?:\d+\.?\d*|\.\d+))(?:([eE][-+]?\d\d?)|({'|'.join(_UNITS)}))")


def parse(quantity: object) -> int:
    """Returns the thousandths in a quantity such as `500m` or `16Gi`, rounded up."""
    if not (match := _QUANTITY.fullmatch(str(quantity))):
        raise ValueError(f"{quantity} is not a quantity, such as 2, 500m or 16Gi")
    number, exponent, unit = match.groups("")
    return math.ceil(Fraction(number + exponent) * _UNITS[unit] * ONE)


def in_bytes(size: str) -> int:
    """Returns the whole bytes in a size such as `16Gi`."""
    return parse(size) // ONE


def show(resource: str, amount: int) -> str:
    """Formats the thousandths of a resource for people, with a binary unit if it is counted in bytes."""
    value = amount / ONE
    unit = ""
    if re.search("memory|storage|hugepages", resource):
        for larger_unit in ("Ki", "Mi", "Gi", "Ti"):
            if value >= 1024:
                value = value / 1024
                unit = larger_unit
    decimals = 2 if unit else 3
    return f"{value:.{decimals}f}".rstrip("0").removesuffix(".") + unit
