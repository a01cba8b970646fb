"""The names under which `torch.nn.utils.prune`, `parametrize` and wrappers keep a layer's tensors."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import TypeVar

T = TypeVar("T")

PRUNE_SUFFIX = "_orig"
PRUNE_WEIGHT, PRUNE_MASK = f"weight{PRUNE_SUFFIX}", "weight_mask"


def stored_names(name: str) -> tuple[str, str, str]:
    """The paths at which a layer may keep the parameter that the stock layer calls `name`."""
    return name, name + PRUNE_SUFFIX, f"parametrizations.{name}.original"


def our_key(key: str) -> str:
    """What a converted model's `state_dict` calls this key of a pruned one's."""
    layer, dot, name = key.rpartition(".")
    return layer + dot + {PRUNE_WEIGHT: "weight", PRUNE_MASK: "mask"}.get(name, name)


def unwrapped(name: str) -> str:
    """`name` without what `DataParallel`, `DistributedDataParallel` and `torch.compile` add to it."""
    parts = [part for part in name.split(".") if part != "_orig_mod"]
    while parts[:1] == ["module"]:
        del parts[0]
    return ".".join(parts)


def wrapper_prefixes(outer: Collection[str], inner: Collection[str], owner: str) -> list[str]:
    """What a wrapper, such as a Lightning module, has put before the names of `inner` to make those of `outer`.

    Empty if no prefix fits better than none. Two that fit equally are an error, which names `owner`.
    """
    votes = Counter(
        name[: index + 1]
        for name in outer
        for index, character in enumerate(name)
        if character == "." and name[index + 1 :] in inner
    )
    most = max(votes.values(), default=0)
    if most <= sum(name in inner for name in outer):
        return []
    prefix, *others = best = sorted(prefix for prefix, count in votes.items() if count == most)
    if others:
        raise ValueError(f"{owner} has matching layers under each of {best}. Pass or save only the part that you mean.")
    # OpenMMLab keeps a classifier's last layer apart from the rest.
    return [prefix, prefix.removesuffix("backbone.") + "head."] if prefix.endswith("backbone.") else [prefix]


def without_prefixes(named: Mapping[str, T], prefixes: Sequence[str]) -> dict[str, T]:
    """The entries under any of `prefixes`. Where two have the same name, the earlier prefix wins."""
    return {
        name.removeprefix(prefix): value
        for prefix in reversed(prefixes)
        for name, value in named.items()
        if name.startswith(prefix)
    }
