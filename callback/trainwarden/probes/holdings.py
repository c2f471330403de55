"""What the optimizers hold, and their learning rates."""

import weakref
from typing import Any

import torch
from torch import Tensor

from trainwarden.probes.internals import live_instances
from trainwarden.probes.optimizers import innermost, parameters_of
from trainwarden.probes.probe import Probe, Reader, Subject
from trainwarden.probes.tensors import dtype_name
from trainwarden.probes.window import Window
from trainwarden_core.model import Holdings
from trainwarden_core.snapshot import Rate


class HoldingsProbe(Probe):
    name = "optimizers"

    def __init__(self, subject: Subject) -> None:
        super().__init__(subject)
        self._key: object = None
        self._holdings = Holdings()
        self._idle: weakref.WeakSet[Any] | None = None
        self._rates: list[tuple[Any, int]] | None = None

    def start(self, window: Window) -> None:
        self.seal(window)()

    def before_update(self, window: Window) -> None:
        self._rates = self._read_rates(window)

    def seal(self, window: Window) -> Reader:
        rates, self._rates = self._rates or self._read_rates(window), None
        subject, snapshot = self.subject, window.snapshot
        sizes = [len(group["params"]) for optimizer in subject.optimizers for group in optimizer.param_groups]
        key = (subject.inventory.version, sizes, len(subject.other_optimizers))
        if key != self._key or window.audited:
            self._key = key
            if vars(holdings := self._survey()) != vars(self._holdings):
                self._holdings = holdings
        snapshot.holdings = self._holdings
        if len(rates) != len(sizes):
            rates = self._read_rates(window)

        def read() -> None:
            stepping = window.stepping or range(len(subject.optimizers))
            snapshot.rates = [Rate(None if rate is None else float(rate), at in stepping) for rate, at in rates]

        return read

    def _read_rates(self, window: Window) -> list[tuple[Any, int]]:
        rates = [
            (g.get("lr"), at) for at, optimizer in enumerate(self.subject.optimizers) for g in optimizer.param_groups
        ]
        return [(window.fetch(rate.detach().clone()) if isinstance(rate, Tensor) else rate, at) for rate, at in rates]

    def _survey(self) -> Holdings:
        subject = self.subject
        groups = [group for optimizer in subject.optimizers for group in optimizer.param_groups]
        held = {id(parameter): (at, parameter) for at, group in enumerate(groups) for parameter in group["params"]}
        entries = subject.inventory.entries
        group_of = {
            entry.name: held[id(entry.slot.parameter)][0] for entry in entries if id(entry.slot.parameter) in held
        }
        outside = [entry for entry in subject.inventory.tracked if entry.name not in group_of]
        if outside and self._idle is None:
            ours = [*subject.optimizers, *map(innermost, subject.optimizers)]
            self._idle = weakref.WeakSet(o for o in live_instances(torch.optim.Optimizer) if o not in ours)

        def held_by(optimizers: Any) -> frozenset[str]:
            identities = {id(parameter) for optimizer in optimizers for parameter in parameters_of(optimizer)}
            return (
                frozenset(e.name for e in entries if id(e.slot.parameter) in identities) if identities else frozenset()
            )

        known = {id(entry.slot.parameter) for entry in entries}
        strays = [p for identity, (_, p) in held.items() if identity not in known and p.requires_grad]
        stepped = held_by(subject.other_optimizers)
        return Holdings(
            group_of,
            tuple((tuple(stray.shape), dtype_name(stray.dtype)) for stray in strays),
            held_by(self._idle or ()) - stepped,
            stepped,
        )
