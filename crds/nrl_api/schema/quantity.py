"""Kubernetes' quantities, as whole thousandths, so that sums and comparisons are exact."""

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
    if not (match := _QUANTITY.fullmatch(str(quantity))):
        raise ValueError(f"{quantity} is not a quantity, such as 2, 500m or 16Gi")
    number, exponent, unit = match.groups("")
    return math.ceil(Fraction(number + exponent) * _UNITS[unit] * ONE)


def in_bytes(size: str) -> int:
    """Returns the whole bytes in a size such as `16Gi`."""
    return parse(size) // ONE


def show(resource: str, amount: int) -> str:
    value = amount / ONE
    unit = ""
    for larger in ("Ki", "Mi", "Gi", "Ti") if re.search("memory|storage|hugepages", resource) else ():
        if value >= 1024:
            value = value / 1024
            unit = larger
    return f"{value:.{2 if unit else 3}f}".rstrip("0").removesuffix(".") + unit
