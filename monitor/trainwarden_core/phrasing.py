"""The phrases that findings are made of."""

import re
from collections.abc import Collection, Iterable

from trainwarden_core.name_patterns import fold_names
from trainwarden_core.wording import counted

_INDEX = re.compile(r"(?<![^.])\d+(?![^.])")
_PEFT_PREFIX = re.compile(r"^(base_model\.model\.)+")
_PATTERNS_SHOWN = 3


def role(name: str) -> str:
    """A name without its layer numbers: the same part in every layer."""
    return _INDEX.sub("#", name)


def listed(names: Iterable[str]) -> str:
    """Such as `model.layers.{0..29}.{q_proj,v_proj}.weight`, with at most three such patterns."""
    patterns = fold_names(sorted({_PEFT_PREFIX.sub("", name) or "the model" for name in names}))
    hidden = len(patterns) - _PATTERNS_SHOWN
    return joined([*patterns[:_PATTERNS_SHOWN], "others"] if hidden > 0 else patterns)


def joined(parts: Iterable[str]) -> str:
    *first, last = list(parts) or [""]
    return f"{', '.join(first)} and {last}" if first else last


def share(part: Collection[str], whole: Collection[str], noun: str = "trainable tensor") -> str:
    """Such as `All 8 trainable tensors` or `3 of 8 trainable tensors`."""
    if len(part) < len(whole):
        return f"{len(part):,} of {counted(len(whole), noun)}"
    return f"All {counted(len(part), noun)}" if len(part) > 1 else f"The only {noun}"


def adapters(names: Iterable[str]) -> str:
    """Such as `adapter "a"` or `adapters "a" and "b"`."""
    quoted = [f'"{name}"' for name in sorted(names)]
    return f"adapter{'s' if len(quoted) > 1 else ''} {joined(quoted)}"
