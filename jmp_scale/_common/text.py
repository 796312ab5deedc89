"""Turning the bytes of a user's file into text."""

import io
from typing import BinaryIO

import chardet

# A page of numbers with one accented letter gives chardet too little to go on, so it may choose
# only among these.
_ENCODINGS = (
    *("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"),
    *("cp1252", "shift_jis"),
)
_SAMPLE_BYTES = 2**20


def as_text(file: BinaryIO) -> io.TextIOWrapper:
    """Wraps a seekable file. Raises UnicodeError if it holds no text."""
    file.seek(0)
    sample = file.read(_SAMPLE_BYTES)
    found = chardet.detect(sample, include_encodings=_ENCODINGS, max_bytes=_SAMPLE_BYTES)
    file.seek(0)
    # chardet names no encoding for a log that is full of a terminal's colours.
    text = io.TextIOWrapper(file, found["encoding"] or "utf-8", errors="replace")
    if "\0" in text.read(_SAMPLE_BYTES).rstrip("\0"):  # A crash may pad a file with zeros.
        raise UnicodeError("it is binary, and not text.")
    text.seek(0)
    return text
