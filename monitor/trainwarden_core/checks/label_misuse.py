"""Labels suit the inputs.

**Why.** Wrong labels give a loss that falls as nicely as any, toward a model that does the wrong thing.

**How it breaks.** Labels are a plain copy of padded inputs. The padding token is the EOS token, and the collator masks
both, so the model never learns to stop. The pipeline shifts the labels, and the model shifts them again; or a decoder
is given its labels unshifted.

**What is left in peace.** Any loss that you compute yourself, since only a transformers model's own is known.

**Fix.** Set labels to -100 exactly where the attention mask is 0, and leave the shifting to the model.
"""

from collections.abc import Iterator
from dataclasses import astuple

from trainwarden_core.checking import Problem, Verdict, check
from trainwarden_core.snapshot import Labels, Snapshot

LEAST_LABELS = 24
NEARLY_ALL = 0.95
PADDING_SHARE = 0.02
LEAST_PADDING = 8
LEAST_ROWS_WITH_EOS_MASKED = 6
"""With none supervised: a cut that happens to mask one row's EOS does not repeat so."""
AUDITS_KEPT = 4


@check(list[Labels], needs=("labels",), unseen="no loss was a transformers model's own, from token labels")
def judge(now: Snapshot, recent: list[Labels]) -> Verdict:
    if now.labels is None or not now.labels.judged:
        return None
    recent[:] = [*recent, now.labels][-AUDITS_KEPT:]
    return list(_misuses(Labels(*map(sum, zip(*map(astuple, recent), strict=True)))))


def _misuses(seen: Labels) -> Iterator[Problem]:
    if seen.padding >= max(LEAST_PADDING, PADDING_SHARE * seen.judged):
        yield Problem(
            f"{seen.padding / seen.judged:.0%} of the labels are on padding, so the loss looks better than it is and "
            "the model learns to predict padding.",
            "set labels to -100 wherever the row is padded.",
            "warning",
            evidence={"labels": seen.judged, "on_padding": seen.padding},
            key="padding",
        )
    real = seen.judged - seen.padding
    if real >= LEAST_LABELS and seen.equal_to_next_input > NEARLY_ALL * real and 2 * seen.equal_to_input < real:
        yield Problem(
            "The labels are the inputs already shifted by one, and the model shifts them again, so it learns to "
            "predict the token after next.",
            "pass labels aligned with input_ids (labels = input_ids); the model does the shifting.",
            "critical",
            key="shift",
        )
    elif real >= LEAST_LABELS and seen.equal_to_decoder_input > NEARLY_ALL * real:
        yield Problem(
            "The decoder's inputs are its labels, unshifted, so it learns to copy the token that it is given.",
            "leave out decoder_input_ids, which the model then makes from the labels, or shift them right.",
            "critical",
            key="shift",
        )
    elif seen.eos_masked >= LEAST_ROWS_WITH_EOS_MASKED and not seen.eos_supervised:
        yield Problem(
            f"In {seen.eos_masked} rows the supervised text ends in an EOS token whose label is -100, and no EOS is "
            "supervised, so the model never learns to stop. A collator does this when the padding token is the "
            "EOS token.",
            "use a padding token of its own, or mask labels by the attention mask and not by token id.",
            "warning",
            key="eos",
        )
