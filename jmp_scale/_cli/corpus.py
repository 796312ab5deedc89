"""The demo's text, as batches of characters."""

import dataclasses
import io
import re
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

from jmp_scale._common.text import as_text

CONTEXT, BATCH = 64, 16
SHORTEST_TEXT = 10 * (CONTEXT + 1)  # The last tenth, kept for validation, must hold one window.
LONGEST_TEXT = 20_000_000
LARGEST_VOCABULARY = 512
VALIDATION_WINDOWS = 128
_PLAIN_SENTENCE = re.compile(r"[A-Z][A-Za-z ,;’-]{20,}\.")


@dataclasses.dataclass(frozen=True)
class Corpus:
    alphabet: str
    train: np.ndarray
    validation: np.ndarray  # Fixed windows, so that runs compare.

    @classmethod
    def of(cls, text: str) -> "Corpus":
        points = np.frombuffer(text.encode("utf-32-le"), np.uint32)
        kinds, tokens, counts = np.unique(points, return_inverse=True, return_counts=True)
        # The rarest characters share one token, which keeps the step time bounded.
        order = np.argsort(-counts, kind="stable")
        tokens = np.minimum(np.argsort(order), LARGEST_VOCABULARY - 1)[tokens].astype(np.int32)
        train, held_out = np.split(tokens, [len(tokens) * 9 // 10])
        starts = np.linspace(0, len(held_out) - CONTEXT - 1, VALIDATION_WINDOWS).astype(int)
        alphabet = "".join(map(chr, kinds[order][:LARGEST_VOCABULARY]))
        return cls(alphabet, train, _windows(held_out, starts))

    def batch(self, rng: np.random.Generator) -> np.ndarray:
        return _windows(self.train, rng.integers(0, len(self.train) - CONTEXT, BATCH))


def _windows(tokens: np.ndarray, starts: np.ndarray) -> np.ndarray:
    return tokens[starts[:, None] + np.arange(CONTEXT + 1)]


def _built_in_prose() -> str:
    """The sentences of Python's help that hold only words: no tables, code or headings."""
    blocks = (block for topic in topics.values() for block in re.split(r"\n\s*\n", topic))
    paragraphs = (" ".join(re.sub(r'["*]', "", block).split()) for block in blocks)
    sentences = (part for text in paragraphs for part in re.split(r"(?<=\.) (?=[A-Z])", text))
    # Some topics repeat others, which would leak training text into the validation text.
    return " ".join(filter(_PLAIN_SENTENCE.fullmatch, dict.fromkeys(sentences)))


def read_text(path: Path | None) -> str:
    if path is None:
        return _built_in_prose()
    with path.open("rb") as file:
        data = file.read(LONGEST_TEXT)
    try:
        text = as_text(io.BytesIO(data)).read()
    except UnicodeError as error:
        raise ValueError(f"Cannot read {path}: {error} Give a text file to train on.") from None
    if not text.strip():
        raise ValueError(f"{path} is empty. Give a text file to train on.")
    if len(text) < SHORTEST_TEXT:
        raise ValueError(f"{path} is too short: {len(text)} characters, of {SHORTEST_TEXT} needed.")
    return text
