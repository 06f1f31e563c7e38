"""Types for settings that have a range. `rlmesh.config.fields` has pydantic check them.

The constraints are those of `annotated_types`, so that `import rlmesh` need not load pydantic.
"""

from dataclasses import dataclass
from datetime import date
from math import inf
from numbers import Integral
from pathlib import Path
from typing import Annotated, Any

from annotated_types import Ge, Gt, Interval, Predicate

_DAY_S = 86_400


@dataclass(frozen=True)
class MustBe:
    """A range in words, with which the error "FIELD=VALUE must be ..." ends."""

    words: str


def _is_greedy_or_temperature(value: float) -> bool:
    return value == 0 or 1e-3 <= value <= 1e3


def _are_decay_rates(values: tuple[float, ...]) -> bool:
    return all(0 <= value < 1 for value in values)


def _is_not_blank(value: str | Path) -> bool:
    return bool(str(value).strip())


def _is_iso_date(text: str) -> bool:
    try:
        date.fromisoformat(text)
    except ValueError:
        return False
    return True


def _is_integer(value: Any) -> bool:
    return isinstance(value, Integral)


def _is_bool(value: Any) -> bool:
    return isinstance(value, bool)


def _is_plain_number(value: Any) -> bool:
    return isinstance(value, int | float)


NonNegativeInt = Annotated[int, Ge(0), MustBe("at least 0")]
PositiveInt = Annotated[int, Gt(0), MustBe("above 0")]
TopK = Annotated[int, Interval(ge=0, lt=2**63), MustBe("at least 0 and below 2**63")]

FiniteFloat = Annotated[float, Interval(gt=-inf, lt=inf), MustBe("a finite number")]
NonNegativeFloat = Annotated[float, Interval(ge=0, lt=inf), MustBe("at least 0")]
PositiveFloat = Annotated[float, Gt(0), MustBe("above 0")]  # infinity is allowed, as "no limit"
PositiveFiniteFloat = Annotated[float, Interval(gt=0, lt=inf), MustBe("above 0")]
Port = Annotated[int, Interval(gt=0, lt=65536), MustBe("from 1 to 65535")]
Share = Annotated[float, Interval(gt=0, le=1), MustBe("above 0 and at most 1")]
Timeout = Annotated[float, Interval(gt=0, le=_DAY_S), MustBe("above 0 and at most a day")]
HeartbeatTimeout = Annotated[
    float, Interval(ge=1, le=_DAY_S), MustBe("at least 1 and at most a day")
]
Temperature = Annotated[float, Interval(ge=1e-3, le=1e3), MustBe("from 0.001 to 1000")]
TemperatureOrGreedy = Annotated[
    float, Predicate(_is_greedy_or_temperature), MustBe("0, or from 0.001 to 1000")
]
Betas = Annotated[
    tuple[float, float], Predicate(_are_decay_rates), MustBe("two numbers, at least 0 and below 1")
]
# A number that is 0 in fp32 would divide 0 by 0 for every weight that has had no gradient.
AdamEpsilon = Annotated[float, Interval(ge=1e-37, lt=inf), MustBe("at least 1e-37")]

NonBlankText = Annotated[str, Predicate(_is_not_blank), MustBe("a text that is not empty")]
NonBlankPath = Annotated[str | Path, Predicate(_is_not_blank), MustBe("a text that is not empty")]
# tyro warns of a default that is a text if the type is `NonBlankPath | None`, a nested union.
OptionalPath = Annotated[
    str | Path | None, Predicate(_is_not_blank), MustBe("a text that is not empty")
]
NonEmptyTexts = Annotated[tuple[str, ...], Predicate(all), MustBe("texts that are not empty")]
IsoDate = Annotated[str, Predicate(_is_iso_date), MustBe("a date such as 2025-01-31")]

# These check the type too, for values that are not converted first as a config's fields are.
TaskWeight = Annotated[
    float, Predicate(_is_plain_number), Interval(gt=0, lt=inf), MustBe("a number above 0")
]
Switch = Annotated[bool, Predicate(_is_bool), MustBe("True or False")]
SampleCount = Annotated[int, Predicate(_is_integer), Gt(0), MustBe("a whole number above 0")]
Seed = Annotated[int, Predicate(_is_integer), Ge(0), MustBe("a whole number, at least 0")]
