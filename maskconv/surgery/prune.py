"""Converting a model and masking it in one call."""

import inspect
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from maskconv.masks import make_masks, set_masks
from maskconv.surgery.convert import convert
from maskconv.utils.arguments import as_patterns, check_module
from maskconv.utils.calling import Model


def prune(
    model: Model,
    sparsity: float,
    score: Any = None,
    budget: Any = "global",
    pattern: Any = "unstructured",
    *,
    exclude: str | Iterable[str] = (),
    **keywords: Any,
) -> Model:
    """`convert`, `make_masks` and `set_masks` in one, in place. Returns the model, which a failure leaves unchanged.

    It takes the keywords of both `convert` and `make_masks`.

    It only sets masks, which can cost a trained model nearly all of its accuracy. For such a model, use
    `maskconv.compress` instead, or at least call `maskconv.recalibrate` afterwards.
    """
    for_convert, for_masks = (
        {name: keywords.pop(name) for name in _keywords_of(function) if name in keywords}
        for function in (convert, make_masks)
    )
    if keywords:
        known = ", ".join(sorted({*_keywords_of(convert), *_keywords_of(make_masks)}))
        raise TypeError(f"prune has no keyword {next(iter(keywords))!r}. It takes score, budget, pattern, {known}.")
    check_module(model)
    exclude = as_patterns(exclude)
    with _undone_on_failure(model):
        convert(model, exclude, **for_convert)
        set_masks(model, make_masks(model, sparsity, score, budget, pattern, exclude=exclude, **for_masks))
    return model


def _keywords_of(function: Any) -> list[str]:
    return [name for name, p in inspect.signature(function).parameters.items() if p.kind is p.KEYWORD_ONLY]


@contextmanager
def _undone_on_failure(model: nn.Module) -> Iterator[None]:
    """Put back what `convert` changes: each module's class, attributes, and tables of buffers and hooks."""
    classes = {module: type(module) for module in model.modules()}
    values = (value for module in classes for value in (vars(module), *vars(module).values()))
    tables = [(table, table.copy()) for table in values if isinstance(table, dict | set)]
    try:
        yield
    except BaseException:
        for module, cls in classes.items():
            if type(module) is not cls:
                module.__class__ = cls
        for table, content in tables:
            table.clear()
            table.update(content)
        raise
