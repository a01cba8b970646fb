"""Refusing a value by its key, with what it must be."""

import math
from collections.abc import Collection

from maskconv.utils.errors import UserError


def require(holds: bool, key: str, value: object, expectation: str) -> None:
    if not holds:
        raise UserError(f"{key}={value} is not valid: it must be {expectation}.")


def one_of(key: str, value: str | None, choices: Collection[str]) -> None:
    require(value is None or value in choices, key, value, "one of " + ", ".join(choices))


def at_least(key: str, value: float | None, lowest: int) -> None:
    require(value is None or lowest <= value < math.inf, key, value, f"at least {lowest}")


def between(key: str, value: float | None, lowest: int, highest: int) -> None:
    at_least(key, value, lowest)
    require(value is None or value <= highest, key, value, f"at most {highest:,}")


def share(key: str, value: float) -> None:
    hint = f" (for {value:g}%, write {value / 100:g})" if 1 < value < 100 else ""
    require(0 <= value < 1, key, f"{value:g}", f"a share from 0 to below 1{hint}")
