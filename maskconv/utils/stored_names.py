"""The names under which `torch.nn.utils.prune` and `parametrize` keep a layer's tensors."""

PRUNE_SUFFIX = "_orig"
PRUNE_WEIGHT, PRUNE_MASK = f"weight{PRUNE_SUFFIX}", "weight_mask"


def stored_names(name: str) -> tuple[str, str, str]:
    """The paths at which a layer may keep the parameter that the stock layer calls `name`."""
    return name, name + PRUNE_SUFFIX, f"parametrizations.{name}.original"


def our_key(key: str) -> str:
    """What a converted model's `state_dict` calls this key of a pruned one's."""
    layer, dot, name = key.rpartition(".")
    return layer + dot + {PRUNE_WEIGHT: "weight", PRUNE_MASK: "mask"}.get(name, name)
