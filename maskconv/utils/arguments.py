"""Checks of the arguments that the library's functions share."""

from collections.abc import Iterable, Mapping
from numbers import Integral, Real
from typing import Any, TypeVar

from torch import nn

Entry = TypeVar("Entry")


def check_module(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"Expected a torch.nn.Module, not {type(model).__name__}.")


def as_patterns(exclude: str | Iterable[str] | None) -> list[str]:
    return [exclude] if isinstance(exclude, str) else list(exclude or ())


def look_up(role: str, choice: Any, registry: Mapping[str, Entry], others: str = "") -> Entry:
    """The entry of `registry` that `choice` names, or `choice` itself if it is callable."""
    if callable(choice):
        return choice
    if isinstance(choice, str) and choice in registry:
        return registry[choice]
    error = ValueError if isinstance(choice, str) else TypeError
    raise error(f"Unknown {role} {choice!r}. Choose from {', '.join(registry)}{others}, or give a callable.")


def check_share(name: str, value: Any, *, whole: bool = False) -> float:
    """`value` as a float from 0 to 1. It may be 1 itself only if `whole`."""
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number from 0 to 1, not {value!r}.")
    share = float(value)
    if not (0 <= share < 1 or (whole and share == 1)):
        hint = f" For {share:g}%, write {share / 100:g}." if 1 < share < 100 else ""
        raise ValueError(f"{name}={value} must be a share: at least 0 and {'at most' if whole else 'below'} 1.{hint}")
    return share


def check_count(name: str, value: Any) -> int:
    """`value` as an int of at least 1."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 1:
        raise ValueError(f"{name}={value!r} must be a whole number, at least 1.")
    return int(value)
