"""The file from which `stochapprox train --resume` continues."""

import io
import zipfile
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from stochapprox._demo.options import InputError, TrainingSettings
from stochapprox._files import replacing

NAME = "checkpoint.pt"
# Version 2 adds the settings "model" and "whitened", and version 3 "automatic". Their defaults are
# what the earlier versions ran.
_FORMAT_VERSION = 3


@dataclass(frozen=True)
class Checkpoint:
    settings: TrainingSettings
    files: list[str]  # absolute, so that a run resumes from any folder
    text_digest: str
    trainers: dict[str, Any]

    @property
    def steps_done(self) -> int:
        return min(len(trainer["losses"]) for trainer in self.trainers.values())

    def save(self, folder: Path) -> None:
        stored = vars(self) | {"settings": asdict(self.settings), "format_version": _FORMAT_VERSION}
        # PyTorch reports a full disk as a bare RuntimeError; Python's own write names the cause.
        buffer = io.BytesIO()
        torch.save(stored, buffer)
        with replacing(folder / NAME) as file:
            file.write(buffer.getbuffer())

    @staticmethod
    def load(folder: Path) -> "Checkpoint":
        path = folder / NAME
        if not path.exists():
            raise InputError(f"{path}: no checkpoint to resume; check --out, or drop --resume")
        content = io.BytesIO(path.read_bytes())
        try:
            _verify(content)
            stored = torch.load(content, map_location="cpu", weights_only=True)
            version = stored.pop("format_version")
            if version in range(1, _FORMAT_VERSION + 1):
                return Checkpoint(**stored | {"settings": TrainingSettings(**stored["settings"])})
        except Exception as error:  # a damaged file can fail in any way
            raise InputError(
                f"{path}: damaged, or not written by `stochapprox train`; check --out, or start "
                "anew in another"
            ) from error
        raise InputError(f"{path}: format version {version} is too new; upgrade stochapprox")


def _verify(content: io.BytesIO) -> None:
    """PyTorch writes a ZIP archive with checksums, but does not compare them when it reads."""
    with zipfile.ZipFile(content) as archive:
        # Nor does it read anything into a tensor whose entry has the attributes of a folder.
        if archive.testzip() or any(entry.external_attr for entry in archive.infolist()):
            raise zipfile.BadZipFile("an entry has changed since it was written")
    content.seek(0)
