"""Real text that needs no download: questions on the language reference that comes with Python."""

import random
import re
from pydoc_data.topics import topics
from typing import Any

_INVOCATION = "\nAnswer:"
"""aLoRA applies its adapter from these tokens on."""
_NO_LOSS = -100
_PLAIN_SENTENCE = re.compile(r"[A-Z][\w ,\"()-]{60,150}\.(?= |$)")


def questions_and_answers() -> list[tuple[str, str]]:
    """A heading, and the first sentence of a paragraph under it. Each answer comes once, in a fixed random order."""
    questions: dict[str, str] = {}
    for topic in topics.values():
        heading = topic.strip().partition("\n")[0]
        for paragraph in topic.split("\n\n")[1:]:
            if sentence := _PLAIN_SENTENCE.match(" ".join(paragraph.split())):
                questions.setdefault(sentence[0], f"Question: What does Python's manual say on {heading}?")
    pairs = [(question, answer) for answer, question in questions.items()]
    random.Random(0).shuffle(pairs)
    return pairs


def invocation_tokens(tokenizer: Any) -> list[int]:
    return list(tokenizer.encode(_INVOCATION, add_special_tokens=False))


def examples(tokenizer: Any, count: int) -> list[dict[str, list[int]]]:
    """The parts are tokenized apart, so that the invocation has the same tokens in every example."""
    rows = []
    for question, answer in questions_and_answers()[:count]:
        prompt = tokenizer.encode(question, add_special_tokens=False) + invocation_tokens(tokenizer)
        reply = [*tokenizer.encode(f" {answer}", add_special_tokens=False), tokenizer.eos_token_id]
        rows.append({"input_ids": prompt + reply, "labels": [_NO_LOSS] * len(prompt) + reply})
    return rows
