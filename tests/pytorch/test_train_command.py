"""`stochapprox train`, as a user runs it."""

import csv
import errno
import math
import os
import shutil
import signal
import subprocess
import sysconfig
import tracemalloc
from collections import Counter
from contextlib import closing
from pathlib import Path

import pytest
import torch
from matplotlib.image import imread
from support import assert_identical

from stochapprox._cli import main
from stochapprox._demo import report, text
from stochapprox._demo.checkpoint import Checkpoint
from stochapprox._demo.folder import RunFolder, default_path
from stochapprox._demo.options import InputError, TrainingSettings
from stochapprox._demo.team import joined
from stochapprox._demo.trainer import Trainer

PROSE = text.python_documentation()[:30_000].decode(errors="ignore")


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("book.txt").write_bytes(PROSE.encode())
    monkeypatch.setattr(report, "_SAMPLE_BYTES", 10)  # each takes a forward pass
    inherited = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests may run under nohup
    yield
    signal.signal(signal.SIGHUP, inherited)


def train(*arguments):
    return main(["train", *map(str, arguments)])


def curves(folder):
    return list(csv.DictReader(Path(folder, "loss.csv").read_text().splitlines()))


def stored(folder):
    trainers = torch.load(Path(folder, "checkpoint.pt"), weights_only=True)["trainers"]
    return {name: (state["model"], state["optimizer"]) for name, state in trainers.items()}


def stopped_run(monkeypatch, *arguments, number=signal.SIGINT, status=130):
    """Deliver a real signal in the middle of the third step."""
    step = Trainer.step

    def step_with_signal(trainer):
        if trainer.steps_done == 2:
            signal.raise_signal(number)
        return step(trainer)

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "step", step_with_signal)
        assert train(*arguments) == status


def error_line(capsys, *arguments):
    capsys.readouterr()
    assert train(*arguments) == 1
    (line,) = capsys.readouterr().err.splitlines()
    return line


@pytest.mark.slow
def test_installed_command_learns_the_default_text():
    command = Path(sysconfig.get_path("scripts"), "stochapprox")
    done = subprocess.run(
        [command, "train", "--steps", "60", "--baseline"],
        env=os.environ | {"PYTHONIOENCODING": "ascii"},
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stderr) == (0, "")
    table = {line[:28].strip(): line[28:].split() for line in done.stdout.splitlines()}
    assert table["back end"] == ["cpu", "fused"]
    ours, adamw = map(int, table["optimizer state, kB"])
    assert adamw == 1096
    assert ours <= 1.1 * adamw / 2

    content = text.python_documentation()
    shares = [count / len(content) for count in Counter(content).values()]
    ignoring_context = -sum(share * math.log(share) for share in shares)
    rows = curves("runs/train")
    finals = [float(row["validation_loss"]) for row in rows if row["step"] == "60"]
    assert table["validation loss, nats/byte"] == [f"{loss:.3f}" for loss in finals]
    assert max(finals) < ignoring_context
    # The same weights see the same first batch.
    assert rows[0]["training_loss"] == rows[60]["training_loss"]
    assert imread("runs/train/loss.png").std() > 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("number", "model"),
    [(signal.SIGINT, "gpt2"), (signal.SIGTERM, "rotary-0.13M"), (signal.SIGHUP, "gpt2")],
)
def test_interrupted_run_resumes_exactly(number, model, monkeypatch, capsys):
    settings = ["book.txt", "--model", model, "--steps", 6, "--seed", 3, "--baseline"]
    handler = signal.getsignal(number)
    stopped_run(monkeypatch, *settings, "--out", "broken", number=number)
    assert "step 3" in capsys.readouterr().err
    assert signal.getsignal(number) == handler
    assert train("--resume", "--out", "broken") == 0
    assert train(*settings, "--out", "whole") == 0
    assert curves("broken") == curves("whole")
    assert_identical(stored("broken"), stored("whole"))
    assert train(*settings, "--resume", "--out", "whole") == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--mode", "ratio", "--block", "16"], {"mode": "ratio", "block": 16}),
        (["--block", "row", "--lr", "0.002"], {"block": "row", "initial_lr": 0.002}),
        (["--signal-fraction"], {"signal_fraction": True}),
        (["--spectral"], {"direction": "spectral"}),
        (["--whitened"], {"direction": "whitened"}),
        ([], {"automatic_rate": True}),
        (["--lr", "0.002"], {"direction": None, "mode": "c", "initial_lr": 0.002}),
        (["--model", "rotary-0.13M", "--lr", "0.002"], {"direction": "whitened", "mode": "c"}),
        (["--model", "rotary-1M", "--mode", "ratio"], {"direction": None, "mode": "ratio"}),
    ],
)
def test_flags_reach_the_optimizer(flags, expected):
    assert train("book.txt", "--steps", 1, *flags) == 0
    assert stored("runs/train")["BCOS"][1]["param_groups"][0].items() >= expected.items()


def test_line_ends_and_byte_order_mark_do_not_matter():
    Path("windows.txt").write_bytes(PROSE.replace("\n", "\r\n").encode("utf-8-sig"))
    assert text.read_files([Path("windows.txt")]) == PROSE.encode()


def test_shortest_text_trains():
    Path("short.txt").write_text("ab" * (text.MIN_BYTES // 2))
    assert train("short.txt", "--steps", 2) == 0


def test_held_out_text_is_a_tenth_that_training_never_sees():
    rest, held = text.hold_out(torch.arange(123_457))
    assert len(held) == pytest.approx(12_346, abs=10)
    assert torch.cat([rest, held]).sort().values.tolist() == list(range(123_457))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["book.txt", "absent.txt"], "absent.txt: No such file"),
        (["."], "Is a directory"),
        (["short.txt"], "short.txt: too short at 5 bytes; 2,000 are needed"),
        (["wide.txt"], "wide.txt: not UTF-8"),
        (["huge.txt"], "huge.txt: more than the limit"),
        (["--device", "abacus"], "cannot use the device 'abacus'"),
        (["--device", "meta"], "cannot use the device 'meta'"),
        (["--signal-fraction", "--mode", "g"], "has no meaning"),
        (["--whitened", "--spectral"], "choose one"),
        (["--resume"], "no checkpoint to resume"),
        (["--out", "book.txt"], "book.txt: File exists"),
    ],
)
def test_bad_input_gets_one_line(arguments, message, capsys):
    Path("short.txt").write_text("hello")
    Path("wide.txt").write_text(PROSE, "utf-16")
    with Path("huge.txt").open("wb") as file:
        file.truncate(text.MAX_BYTES + 1)
    assert message in error_line(capsys, *arguments)
    assert not Path("runs").exists()


@pytest.mark.parametrize("flag", ["--steps=0", "--steps=x", "--lr=nan", "--seed=-1", "--block=0"])
def test_bad_flag_is_named(flag, capsys):
    with pytest.raises(SystemExit):
        train(flag)
    assert f"argument {flag.split('=')[0]}" in capsys.readouterr().err


@pytest.mark.slow
def test_divergence_is_reported(capsys):
    assert "diverged" in error_line(capsys, "book.txt", "--steps", 20, "--lr", 1e30)
    assert train("book.txt", "--steps", 3, "--lr", 5) == 0
    assert "did not converge" in capsys.readouterr().out


@pytest.mark.slow
def test_unfinished_run_is_protected(monkeypatch, capsys):
    stopped_run(monkeypatch, "book.txt", "--steps", 6)
    path = Path("runs/train/checkpoint.pt")
    before = path.read_bytes()
    again = error_line(capsys, "book.txt", "--out", path.parent)
    assert "stopped at step 3 of 6: add --resume" in again
    assert "steps=6, not 9" in error_line(capsys, "--resume", "--steps", 9)

    def full_disk(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full_disk)
        assert "No space left" in error_line(capsys, "--resume")
    Path("book.txt").write_text(PROSE.upper())
    assert "other text" in error_line(capsys, "--resume")
    assert path.read_bytes() == before
    assert not list(path.parent.glob(".*.partial"))

    path.write_bytes(before[: len(before) // 2])
    assert "damaged" in error_line(capsys, "--resume")


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).glob("[!.]*")}


@pytest.fixture
def short_run():
    """Arguments for one step, with little to validate on."""
    Path("short.txt").write_text(PROSE[: text.MIN_BYTES])
    return "short.txt", "--steps", 1


@pytest.mark.slow
def test_runs_without_out_take_fresh_folders_and_the_latest_resumes(short_run, monkeypatch, capsys):
    assert train(*short_run) == 0
    first = contents("runs/train")
    assert "runs/train already holds" in error_line(capsys, *short_run, "--out", "runs/train")
    stopped_run(monkeypatch, "short.txt", "--steps", 4)
    assert "at step 3, in runs/train-2." in capsys.readouterr().err
    second = contents("runs/train-2")
    stopped_run(monkeypatch, "short.txt", "--steps", 5)
    assert train("--resume") == 0
    assert capsys.readouterr().out.endswith("in runs/train-3\n")
    assert len(curves("runs/train-3")) == 5
    assert (contents("runs/train"), contents("runs/train-2")) == (first, second)


def test_a_run_without_out_goes_beside_one_that_has_not_saved_yet(short_run):
    with joined("cpu") as team, closing(RunFolder(Path("runs/train"), team)) as folder:
        folder.claim()
        assert train(*short_run) == 0
    assert contents("runs/train") == {}
    assert len(curves("runs/train-2")) == 1


@pytest.mark.parametrize("name", ["loss.csv", "loss.png", "checkpoint.pt"])
def test_a_new_run_refuses_a_folder_with_the_user_s_file(name, short_run, capsys):
    Path(name).write_text("mine")
    Path(".lock").write_text("mine")
    line = error_line(capsys, *short_run, "--out", ".")
    assert f"already holds {name}, which a new run would overwrite: choose another --out" in line
    assert Path(name).read_text() == Path(".lock").read_text() == "mine"


@pytest.mark.parametrize("path", ["train-10/loss.png", "train-10/checkpoint.pt", "train-10"])
def test_the_default_folder_comes_after_all_that_are_taken(path):
    Path("runs/train-9").mkdir(parents=True)
    Path("runs", path).parent.mkdir(exist_ok=True)
    Path("runs", path).write_text("mine")
    assert default_path(resume=False) == Path("runs/train-11")
    assert default_path(resume=True) == Path("runs/train-10")


def test_a_folder_that_fills_while_the_run_is_set_up_is_refused(short_run, monkeypatch, capsys):
    read_files = text.read_files

    def read_while_another_run_ends(files):
        Path("out").mkdir()
        Path("out/checkpoint.pt").write_text("theirs")
        return read_files(files)

    monkeypatch.setattr(text, "read_files", read_while_another_run_ends)
    assert "already holds checkpoint.pt" in error_line(capsys, *short_run, "--out", "out")
    assert contents("out") == {"checkpoint.pt": b"theirs"}


@pytest.mark.slow
def test_resuming_overwrites_no_curves(short_run, monkeypatch, capsys):
    folder = Path("runs/train")
    stopped_run(monkeypatch, short_run[0], "--steps", 4)
    for name in ("loss.csv", "loss.png"):
        (folder / name).write_text("mine")
        before = contents(folder)
        assert f"did not write {name}" in error_line(capsys, "--resume")
        assert contents(folder) == before
        (folder / name).unlink()

    step = Trainer.step

    def step_while_the_user_writes(trainer):
        (folder / "loss.csv").write_text("mine")
        return step(trainer)

    monkeypatch.setattr(Trainer, "step", step_while_the_user_writes)
    for _ in ("at the end of the last step", "at once, when the run has finished"):
        assert "did not write loss.csv" in error_line(capsys, "--resume")
        assert (folder / "loss.csv").read_text() == "mine"
    shutil.move(folder / "loss.csv", folder / "loss.png")
    assert train("--resume") == 0
    assert len(curves(folder)) == 4
    assert (folder / "loss.png").read_text() == "mine"


def test_run_under_nohup_outlives_a_hang_up(monkeypatch):
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    stopped_run(monkeypatch, "book.txt", "--steps", 4, number=signal.SIGHUP, status=0)


@pytest.mark.parametrize("flags", [["book.txt", "--out", "runs/train"], ["--resume"]])
def test_second_run_in_one_folder_is_refused(flags, monkeypatch, capsys):
    step, refusals = Trainer.step, []

    def step_beside_another_run(trainer):
        refusals.append(error_line(capsys, *flags))
        return step(trainer)

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "step", step_beside_another_run)
        assert train("book.txt", "--steps", 2) == 0
    assert ["another run is using it" in line for line in refusals] == [True, True]
    assert train("--resume") == 0


@pytest.mark.slow
def test_no_flipped_byte_changes_a_checkpoint_unnoticed():
    saved = Checkpoint(TrainingSettings(0.1), [], "digest", {"BCOS": torch.arange(5.0) + 0.1})
    saved.save(Path())
    whole = Path("checkpoint.pt").read_bytes()
    for place in range(len(whole)):
        flipped = bytearray(whole)
        flipped[place] ^= 0xFF
        Path("checkpoint.pt").write_bytes(flipped)
        try:
            loaded = Checkpoint.load(Path())
        except InputError:
            continue
        assert (loaded.settings, loaded.text_digest) == (saved.settings, "digest")
        assert torch.equal(loaded.trainers["BCOS"], saved.trainers["BCOS"])


def test_an_emoji_costs_no_memory_beyond_its_bytes():
    content = ("😀" + PROSE * 1500).encode()
    Path("long.txt").write_bytes(content)
    tracemalloc.start()
    read = text.read_files([Path("long.txt")])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert read == content
    assert peak < 1.5 * len(content)


class RunsCodeWhenUnpickled:
    def __reduce__(self):
        return Path.touch, (Path("unpickled"),)


def test_checkpoint_is_never_unpickled(capsys):
    torch.save(RunsCodeWhenUnpickled(), "checkpoint.pt")
    assert "not written by" in error_line(capsys, "--resume", "--out", ".")
    assert not Path("unpickled").exists()


@pytest.mark.slow
def test_torchrun_gives_one_process_s_curve(monkeypatch):
    # Products in bfloat16 would magnify the order in which the gradients are added up.
    monkeypatch.setattr(
        "stochapprox.optim._rules.orthogonalise.multiplies_bfloat16", lambda _: False
    )
    Path("in_float32.py").write_text(
        "from stochapprox.optim._rules import orthogonalise\n"
        "orthogonalise.multiplies_bfloat16 = lambda _: False\n"
        "import runpy; runpy.run_module('stochapprox', run_name='__main__')\n"
    )
    arguments = ["book.txt", "--steps", "4", "--model", "rotary-0.13M"]
    assert train(*arguments) == 0
    first = contents("runs/train")
    launch = ["--nproc-per-node", "2", "--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0"]
    launch += ["--local-addr", "127.0.0.1", "in_float32.py", "train"]
    torchrun = Path(sysconfig.get_path("scripts"), "torchrun")
    done = subprocess.run([torchrun, *launch, *arguments], capture_output=True)
    assert done.returncode == 0, done.stderr
    alone, team = (
        [float(row["training_loss"] or 0) for row in curves(f)]
        for f in ("runs/train", "runs/train-2")
    )
    assert team == pytest.approx(alone, abs=1e-3)
    assert contents("runs/train") == first
    assert sorted(path.name for path in Path("runs").iterdir()) == ["train", "train-2"]


@pytest.mark.slow
def test_bfloat16_run_learns_and_resumes_exactly(monkeypatch):
    arguments = ["book.txt", "--steps", "8", "--dtype", "bfloat16"]
    assert train(*arguments, "--out", "whole") == 0
    stopped_run(monkeypatch, *arguments, "--out", "parts")
    assert train("--resume", "--out", "parts") == 0
    assert_identical(stored("parts"), stored("whole"))
    ((weights, _),) = stored("whole").values()
    assert {tensor.dtype for tensor in weights.values()} == {torch.bfloat16}
    assert float(curves("whole")[-1]["validation_loss"]) < math.log(256) - 0.5
