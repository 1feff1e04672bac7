"""The `stochapprox` command."""

import argparse
import math
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from stochapprox import __version__
from stochapprox._demo.options import GPT2, ROTARY_MODELS, InputError, Options
from stochapprox._extras import require_extra
from stochapprox._modes import MODES

_INTERRUPTED = 130
_MAX_STEPS = 10_000_000  # every step's loss is kept, for the curves


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    given = vars(_parser().parse_args(arguments))
    command = given.pop("command")
    try:
        require_extra("torch")
        if command == "check":
            from stochapprox.optim._installation_check import check

            return 0 if check(given["dtype"]) else 1
        from stochapprox._demo.run import train

        finished = train(Options(**given))
    except (InputError, ModuleNotFoundError, OSError) as error:
        named = isinstance(error, OSError) and error.filename
        reason = f"{error.filename}: {error.strerror}" if named else error  # type: ignore[union-attr]
        print(f"stochapprox: {reason}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return _INTERRUPTED
    return 0 if finished else _INTERRUPTED


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="stochapprox", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"stochapprox {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)

    _add_train_flags(command("train", "train a small byte-level GPT with AutoBCOS"))
    check = command("check", "test the optimizer's kernels on this machine, and time them")
    check.add_argument(
        "--dtype",
        choices=["float32", "bfloat16", "float16"],
        default="float32",
        help="of the weights (default: float32)",
    )
    return parser


def _add_train_flags(train: argparse.ArgumentParser) -> None:
    add = train.add_argument
    add("files", nargs="*", type=Path, metavar="FILE", help="UTF-8 text (default: Python's manual)")
    add(
        "--model",
        choices=[GPT2, *ROTARY_MODELS],
        help="(default: gpt2)",
    )
    add("--steps", type=_whole(1, _MAX_STEPS), help="how many steps to take (default: 1000)")
    add("--seed", type=_whole(0, 2**63 - 1), help="fixes the weights and the batches (default: 0)")
    add("--dtype", choices=["float32", "bfloat16"], help="of the weights (default: float32)")
    add("--device", default="cpu", help="a PyTorch device, such as cuda (default: cpu)")
    add(
        "--out",
        type=Path,
        metavar="DIR",
        help="where the checkpoint and the loss curves go; a new run refuses a folder that has any "
        "(default: runs/train, then runs/train-2, and so on)",
    )
    add(
        "--baseline",
        action="store_true",
        default=None,
        help="also train with fused AdamW, at its tuned rate, on the same batches",
    )
    add("--resume", action="store_true", help="continue the run in DIR (default: the latest)")
    family = train.add_argument_group(
        "BCOS settings", "Any of these trains with BCOS, in place of AutoBCOS."
    ).add_argument
    family(
        "--lr",
        type=_rate,
        help="the peak learning rate. Alone, it gives a rotary model --whitened (default: tuned "
        "for the default text)",
    )
    family(
        "--whitened",
        action="store_true",
        default=None,
        help="the recipe for training from scratch; the next three flags then set only the vectors",
    )
    family("--mode", choices=list(MODES), help="(default: c)")
    family("--block", type=_block, help="coordinate (default), row, tensor, or a length")
    family(
        "--signal-fraction",
        action="store_true",
        default=None,
        help="shrink the steps of tensors whose gradient is mostly noise",
    )
    family(
        "--spectral",
        action="store_true",
        default=None,
        help="give hidden matrices the spectral direction; the flags above then set the rest",
    )


def _whole(least: int, most: int) -> Callable[[str], int]:
    def whole_number(text: str) -> int:
        if not least <= int(text) <= most:
            raise argparse.ArgumentTypeError(f"must be from {least} to {most:,}, not {text}")
        return int(text)

    whole_number.__name__ = "whole number"  # argparse quotes it
    return whole_number


def _rate(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"must be a positive number, not {text!r}")


def _block(text: str) -> str | int:
    if text in ("coordinate", "row", "tensor"):
        return text
    if text.isdecimal() and int(text) > 0:
        return int(text)
    raise argparse.ArgumentTypeError(f"must be coordinate, row, tensor or a length, not {text!r}")
