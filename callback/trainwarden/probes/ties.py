"""Whether the weights that a transformers model declares tied are one tensor."""

from collections.abc import Iterator
from typing import Any

from trainwarden.probes.inventory import Entry
from trainwarden.probes.names import child_name, saved_form
from trainwarden.probes.origins import embedding_of, pretrained_models
from trainwarden.probes.probe import Probe, Subject
from trainwarden.probes.tensors import is_plain, sample
from trainwarden.probes.window import Window
from trainwarden_core.snapshot import Tie


class TieProbe(Probe):
    name = "ties"

    def __init__(self, subject: Subject) -> None:
        super().__init__(subject)
        self._version = -1
        self._ties: list[Tie] = []

    def start(self, window: Window) -> None:
        self.seal(window)

    def seal(self, window: Window) -> None:
        if self._version != self.subject.inventory.version:
            self._version = self.subject.inventory.version
            self._ties = list(self._broken())
        window.snapshot.ties = self._ties

    def _broken(self) -> Iterator[Tie]:
        inventory = self.subject.inventory
        pairs = [pair for prefix, model in pretrained_models(inventory) for pair in self._declared(prefix, model)]
        in_use: dict[str, Entry] = {}
        for entry in inventory.entries if pairs else ():
            if entry.kind != "adapter" and (entry.kind != "copy" or entry.slot.parameter.requires_grad):
                for name in (entry.name, *entry.aliases):
                    form = saved_form(name, inventory.configs)
                    if entry.kind == "copy" or form not in in_use:
                        in_use[form] = entry
        for names in pairs:
            first, second = (in_use.get(saved_form(name)) for name in names)
            if first is None or second is None or first is second or first.slot.shape != second.slot.shape:
                continue
            one, other = first.slot.parameter, second.slot.parameter
            if not (is_plain(one) and is_plain(other)) or one.data_ptr() == other.data_ptr():
                continue
            loaded = all(getattr(weight, "_is_hf_initialized", False) for weight in (one, other))
            yield Tie(first.name, second.name, loaded and not sample(one).cpu().equal(sample(other).cpu()))

    def _declared(self, prefix: str, model: Any) -> list[tuple[str, str]]:
        config = model.config
        if not any(getattr(c, "tie_word_embeddings", False) for c in (config, getattr(config, "text_config", None))):
            return []
        if (keys := getattr(model, "all_tied_weights_keys", None)) is not None:
            return [(child_name(prefix, target), child_name(prefix, source)) for target, source in keys.items()]
        names = [self.subject.inventory.modules.get(embedding_of(model, side)) for side in ("output", "input")]
        return [(f"{names[0]}.weight", f"{names[1]}.weight")] if all(names) else []
