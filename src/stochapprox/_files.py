"""Files that are either whole or absent."""

import glob
import json
import os
import shutil
import uuid
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

_TAG_LENGTH = 12
_CRC_KEY = "crc32"


def writable_target(path: Path) -> Path:
    """The file that `path` leads to, whose folder must exist."""
    target = Path(os.path.realpath(path))
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: there is no folder {target.parent}")
    return target


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Write to a neighbour of `path`, which takes its place only once it is safely on disk.

    A symbolic link is followed, and an existing file's permissions are kept.
    """
    target = writable_target(path)
    partial = target.with_name(f".{target.name}.{uuid.uuid4().hex[:_TAG_LENGTH]}.partial")
    try:
        with partial.open("wb") as file:
            with suppress(FileNotFoundError):
                shutil.copymode(target, partial)
            yield file
            file.flush()
            os.fsync(file.fileno())
        try:
            partial.replace(target)
        except FileNotFoundError:
            # A save that overlapped this one has removed it, and counts as the later of the two.
            if not target.exists():
                raise
    finally:
        partial.unlink(missing_ok=True)
    _remove_partial_files(target)


def _remove_partial_files(target: Path) -> None:
    """Those of saves that were killed."""
    tag = "[0-9a-f]" * _TAG_LENGTH
    for partial in target.parent.glob(f".{glob.escape(target.name)}.{tag}.partial"):
        with suppress(OSError):  # another user's, or open on Windows
            partial.unlink()


def to_checked_json(content: dict[str, Any]) -> bytes:
    """With a checksum of the values, which a changed digit breaks and a new layout does not."""
    plain = json.loads(json.dumps(content, default=lambda array: array.tolist()))
    return json.dumps(plain | {_CRC_KEY: _crc(plain)}).encode()


def from_checked_json(text: bytes) -> dict[str, Any]:
    """A file that has no checksum is taken as it is."""
    content: dict[str, Any] = json.loads(text)
    if _CRC_KEY in content and content.pop(_CRC_KEY) != _crc(content):
        raise ValueError(
            f"its values do not match its checksum, {_CRC_KEY!r}. If you or another program "
            "edited or rewrote it on purpose, remove that key"
        )
    return content


def _crc(content: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(content, sort_keys=True).encode())
