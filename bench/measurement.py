"""A benchmark's result: our measurements, a peer's, and the target that they are held against."""

from dataclasses import asdict, dataclass, field
from statistics import median

from nrl_api.schema.base import Json


@dataclass(frozen=True)
class Measurement:
    """One quantity, measured one or more times. Its fields are the keys of results.json."""

    what: str
    unit: str
    ours: list[float]
    peer: str | None = None
    theirs: list[float] = field(default_factory=list)
    # These are limits on `value`.
    at_least: float | None = None
    at_most: float | None = None

    @property
    def value(self) -> float:
        """Our median, divided by the peer's if there is one."""
        return median(self.ours) / (median(self.theirs) if self.theirs else 1)

    @property
    def met(self) -> bool | None:
        """Whether `value` is within its limits, or None if it has none."""
        if self.at_least is None and self.at_most is None:
            return None
        high_enough = self.at_least is None or self.value >= self.at_least
        low_enough = self.at_most is None or self.value <= self.at_most
        return high_enough and low_enough

    def document(self) -> Json:
        return asdict(self) | {"value": self.value, "met": self.met}

    def __str__(self) -> str:
        times = "×" if self.theirs else ""
        parts = [f"{self.what}: {_spread(self.ours, self.unit)}"]
        if self.theirs:
            parts.append(f"{self.peer} {_spread(self.theirs, self.unit)}; {self.value:.3g}×")
        if self.met is not None:
            limit = f"at least {self.at_least:g}" if self.at_least is not None else f"at most {self.at_most:g}"
            parts.append(f"{'meets' if self.met else 'MISSES'} {limit}{times}")
        return "; ".join(parts)


def _spread(values: list[float], unit: str) -> str:
    spread = f" ({min(values):.3g} to {max(values):.3g} in {len(values)})" if len(values) > 1 else ""
    return f"{median(values):.4g} {unit}".rstrip() + spread
