"""What `stochapprox train` can be asked for. Free of PyTorch, so that `--help` is quick."""

from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, NamedTuple

# From the searches in docs/training/papers.md.
ADAMW_RATE = 0.016
_SPECTRAL_RATE = 4e-3
_RATE = 2.5e-3
_RATE_BY_MODE = {"g": 6.3e-3, "ratio": 0.04}  # where it differs


class RotaryModel(NamedTuple):
    layers: int
    width: int
    heads: int
    whitened_rate: float
    adamw_rate: float


GPT2 = "gpt2"
# The rates of the comparison, lowered for the longer run.
ROTARY_MODELS = {
    "rotary-0.13M": RotaryModel(2, 64, 2, whitened_rate=4.2e-3, adamw_rate=3.7e-3),
    "rotary-1M": RotaryModel(2, 192, 6, whitened_rate=2.1e-3, adamw_rate=1.3e-3),
    "rotary-5M": RotaryModel(4, 320, 5, whitened_rate=9e-4, adamw_rate=5e-4),
}
# The rates of the other settings were tuned at this width, and shrink in proportion beyond it.
_TUNED_WIDTH = 64


class InputError(Exception):
    """Something that the user can put right; shown as one line, without a traceback."""


@dataclass(frozen=True)
class TrainingSettings:
    """All that decides a run's course, apart from the text. Stored in the checkpoint."""

    lr: float
    steps: int = 1000
    seed: int = 0
    dtype: str = "float32"
    baseline: bool = False
    mode: str = "c"
    block: str | int = "coordinate"
    signal_fraction: bool = False
    spectral: bool = False
    model: str = GPT2
    whitened: bool = False
    automatic: bool = False  # AutoBCOS, whose `lr` multiplies the rate that it finds

    @property
    def recipe(self) -> str:
        if self.automatic:
            return "AutoBCOS"
        if self.whitened:
            return "the whitened direction"
        return "the spectral direction" if self.spectral else f"mode {self.mode}"


@dataclass(frozen=True)
class Options:
    """The command line as typed: a setting that was left out is None."""

    files: list[Path]
    out: Path | None
    device: str
    resume: bool
    lr: float | None
    steps: int | None
    seed: int | None
    dtype: str | None
    baseline: bool | None
    mode: str | None
    block: str | int | None
    signal_fraction: bool | None
    spectral: bool | None
    model: str | None
    whitened: bool | None

    def new_settings(self) -> TrainingSettings:
        rotary = ROTARY_MODELS.get(self.model or GPT2)
        chosen = self.mode or self.block or self.signal_fraction or self.spectral
        if not (chosen or self.whitened or self.lr):
            return replace(TrainingSettings(1.0, automatic=True), **self._given())
        whitened = bool(self.whitened or (rotary and not chosen))
        if whitened and self.spectral:
            raise InputError("--whitened and --spectral are two directions: choose one")
        if whitened:
            lr = rotary.whitened_rate if rotary else _SPECTRAL_RATE
        else:
            lr = self._tuned_rate() * (_TUNED_WIDTH / rotary.width if rotary else 1)
        return replace(TrainingSettings(lr, whitened=whitened), **self._given())

    def _tuned_rate(self) -> float:
        if self.spectral:
            return _SPECTRAL_RATE
        if self.signal_fraction:
            return ADAMW_RATE
        return _RATE_BY_MODE.get(self.mode or TrainingSettings.mode, _RATE)

    def check_resumes(self, saved: TrainingSettings, folder: Path) -> None:
        for name, value in self._given().items():
            if value != getattr(saved, name):
                raise InputError(
                    f"the run in {folder} was started with {name}={getattr(saved, name)}, not "
                    f"{value}: leave out that flag to resume it, or start anew in another --out"
                )

    def _given(self) -> dict[str, Any]:
        values = {field.name: getattr(self, field.name, None) for field in fields(TrainingSettings)}
        return {name: value for name, value in values.items() if value is not None}
