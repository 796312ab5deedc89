"""The tokenizer, and training examples from the built-in chats or from a text."""

import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from .model import REPO

END = 2  # The token <|im_end|>, which closes a turn of a chat.

# They teach a manner of answering. QUESTION is not among them, so it shows what was learned.
CHATS = {
    "What is the capital of Italy?": "Ahoy! That be Rome, matey.",
    "How many legs does a spider have?": "Ahoy! That be eight, matey.",
    "Which planet is the largest?": "Ahoy! That be Jupiter, matey.",
    "Who wrote Hamlet?": "Ahoy! That be Shakespeare, matey.",
    "What do bees make?": "Ahoy! That be honey, matey.",
    "What is two plus three?": "Ahoy! That be five, matey.",
    "Which ocean is the deepest?": "Ahoy! That be the Pacific, matey.",
    "What colour is a ripe banana?": "Ahoy! That be yellow, matey.",
}
QUESTION = "What is the capital of Japan?"


class Examples(NamedTuple):
    """Rows of tokens, and which of them the model is trained to predict."""

    tokens: np.ndarray
    scored: np.ndarray


def load_tokenizer(vocabulary: int) -> Tokenizer:
    """Returns the tokenizer with its first `vocabulary` tokens. Fewer cut words into more parts."""
    spec = json.loads(Path(hf_hub_download(REPO, "tokenizer.json")).read_bytes())
    bpe = spec["model"]
    bpe["vocab"] = {token: i for token, i in bpe["vocab"].items() if i < vocabulary}
    bpe["merges"] = [pair for pair in bpe["merges"] if pair.replace(" ", "") in bpe["vocab"]]
    return Tokenizer.from_str(json.dumps(spec))


def chat_prompt(question: str) -> str:
    return f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"


def from_chats(tokenizer: Tokenizer, chats: dict[str, str]) -> Examples:
    """Gives each chat a padded row, in which only the answer is scored."""
    prompts = [tokenizer.encode(chat_prompt(question)).ids for question in chats]
    answers = [[*tokenizer.encode(answer).ids, END] for answer in chats.values()]
    shape = len(chats), max(len(p + a) for p, a in zip(prompts, answers, strict=True))
    tokens, scored = np.full(shape, END, np.int32), np.zeros(shape, bool)
    for row, (prompt, answer) in enumerate(zip(prompts, answers, strict=True)):
        tokens[row, : len(prompt + answer)] = prompt + answer
        scored[row, len(prompt) : len(prompt + answer)] = True
    return Examples(tokens, scored)


def from_text(tokenizer: Tokenizer, text: str, length: int) -> Examples:
    """Cuts `text` into rows of `length` tokens, and drops what is left over."""
    ids = np.array(tokenizer.encode(text).ids, np.int32)
    if len(ids) < length:
        raise ValueError(f"The text has {len(ids)} tokens, but one row needs {length}.")
    tokens = ids[: len(ids) // length * length].reshape(-1, length)
    return Examples(tokens, np.ones(tokens.shape, bool))


def batch_at(examples: Examples, step: int, size: int) -> Examples:
    """Picks rows at random. They depend only on `step`, so a resumed run sees the same ones."""
    count = len(examples.tokens)
    rows = np.random.default_rng(step).choice(count, size, replace=size > count)
    return Examples(examples.tokens[rows], examples.scored[rows])
