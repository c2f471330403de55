"""What a probe is given, and the events that it may answer."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from torch import nn

from trainwarden.peers import Peers
from trainwarden.probes.backends import Backend
from trainwarden.probes.internals import Internals
from trainwarden.probes.inventory import Inventory
from trainwarden.probes.optimizers import Scaling
from trainwarden.probes.window import Pass, Window


@dataclass
class Subject:
    """The training that is being watched."""

    inventory: Inventory
    backend: Backend
    optimizers: Sequence[Any]
    scaling: Scaling
    peers: Peers
    tokenizer: Any = None
    resumed_from: Path | None = None
    batches_are_given: bool = False
    """The trainer shows each batch, so none has to be made out from a module's arguments."""
    other_optimizers: "weakref.WeakSet[Any]" = field(default_factory=weakref.WeakSet)
    """Optimizers that we were not given, and that have been seen to step."""
    internals: Internals = field(default_factory=Internals)
    hidden: dict[str, str] = field(default_factory=dict)
    """The probes that cannot see, and why."""


class Call(NamedTuple):
    """One finished call of a module. The output is None if it raised, as a recomputation does to stop early."""

    name: str
    module: nn.Module
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    output: Any


Reader = Callable[[], None]


class Probe:
    """One that raises is switched off, and the checks that need it are listed as not checked."""

    name: ClassVar[str]

    def __init__(self, subject: Subject) -> None:
        self.subject = subject

    def start(self, window: Window) -> None:
        """Before the first step. The only event at which a probe may wait for a device."""

    def batch_given(self, window: Window, batch: Any) -> None:
        """The trainer is about to train on a micro-batch."""

    def pass_started(self, window: Window, forward: Pass, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
        """An outermost call begins, with autograd on."""

    def other_pass_started(self, window: Window, name: str, module: nn.Module) -> None:
        """An outermost call begins, with autograd off."""

    def module_ran(self, window: Window, forward: Pass, call: Call) -> None:
        """In audited steps: a module inside the pass, or the pass's own, has returned."""

    def module_reran(self, window: Window, call: Call) -> None:
        """In audited steps: a module has run during backward."""

    def pass_ended(self, window: Window, forward: Pass, output: Any) -> None:
        """An outermost call with autograd on has returned."""

    def backward_started(self, window: Window) -> None:
        """No gradient of this backward pass has been accumulated yet."""

    def backward_ended(self, window: Window) -> None:
        """The backward pass is over."""

    def gradients_ready(self, window: Window) -> None:
        """They are reduced and not yet clipped. It may come again within a step; the last time counts."""

    def another_stepped(self, window: Window) -> None:
        """An optimizer that we were not given has stepped."""

    def before_update(self, window: Window) -> None:
        """The step's first optimizer is about to step."""

    def seal(self, window: Window) -> Reader | None:
        """The step is over. What is returned fills in the snapshot, once what was fetched has arrived."""

    def close(self) -> None:
        """Undo whatever the probe did to the model."""
