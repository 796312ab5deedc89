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
# Lines of ASCII, and a terminal's colours and backspaces, say nothing about the encoding.
_CONTROLS = bytes.maketrans(bytes(range(1, 9)) + bytes(range(14, 32)), b" " * 26)


def as_text(file: BinaryIO) -> io.TextIOWrapper:
    """Wraps a seekable file. Raises UnicodeError if it holds no text."""
    file.seek(0)
    head = file.read(_SAMPLE_BYTES)
    if head.endswith(bytes(4)):  # A crash may leave a file padded with zeros.
        head = head.rstrip(b"\0")
    lines = head.translate(_CONTROLS).splitlines(keepends=True)
    sample = b"".join(line for line in lines if not line.isascii() or 0 in line)
    file.seek(0)
    found = chardet.detect(sample, include_encodings=_ENCODINGS, max_bytes=_SAMPLE_BYTES)
    if encoding := found["encoding"]:
        text = io.TextIOWrapper(file, encoding, errors="replace")
        if "\0" not in text.read(_SAMPLE_BYTES).rstrip("\0"):
            text.seek(0)
            return text
    raise UnicodeError("it is binary, and not text.")
