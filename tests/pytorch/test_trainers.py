"""Hugging Face's Trainer, Accelerate and Lightning, with the real libraries."""

from functools import partial
from pathlib import Path

import pandas as pd
import pytest
import torch
from support import assert_identical, model_loss, small_model

from stochapprox._demo.text import python_documentation
from stochapprox.optim import BCOS, AutoBCOS, DropInBCOS, Monitor, release_gradients

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(("dtype", "flags"), [("float32", []), ("bfloat16", ["--low-memory"])])
def test_hugging_face_trainer_learns_and_resumes_exactly(dtype, flags):
    from transformers import ByT5Tokenizer, GPT2Config, GPT2LMHeadModel

    from examples.hugging_face_trainer import fine_tune, parse

    torch.manual_seed(0)
    size = {"vocab_size": 384, "n_positions": 128, "n_embd": 32, "n_layer": 1, "n_head": 2}
    GPT2LMHeadModel(GPT2Config(bos_token_id=1, eos_token_id=1, **size)).save_pretrained("tiny")
    ByT5Tokenizer().save_pretrained("tiny")
    Path("book.txt").write_bytes(python_documentation()[:20_000].decode(errors="ignore").encode())
    arguments = ["book.txt", "--model", "tiny", "--steps", "20", "--lr", "1e-2", "--dtype", dtype]
    arguments += flags

    unbroken = fine_tune(parse([*arguments, "--out", "first"]))
    resumed = fine_tune(parse([*arguments, "--out", "second", "--resume", "first/checkpoint-10"]))
    assert unbroken.evaluate()["eval_loss"] < 4  # it starts near log(384) = 5.95
    assert not Path("second/checkpoint-10").exists()
    assert_identical(resumed.model.state_dict(), unbroken.model.state_dict())
    assert resumed.optimizer.optimizer.backends_used == ("cpu",)

    if dtype == "float32":
        adamw = fine_tune(parse([*arguments, "--out", "third", "--adamw"]))
        swapped = fine_tune(
            parse([*arguments, "--out", "fourth", "--resume", "third/checkpoint-10"])
        )
        assert isinstance(swapped.optimizer.optimizer, DropInBCOS)
        losses = [trainer.evaluate()["eval_loss"] for trainer in (adamw, swapped, unbroken)]
        assert losses == pytest.approx([losses[0]] * 3, abs=0.02)


@pytest.mark.parametrize("precision", ["32-true", "bf16-true"])
def test_lightning_learns_and_resumes_exactly(precision):
    from lightning.pytorch.callbacks import ModelCheckpoint

    from examples.lightning_module import fit

    settings = {"precision": precision, "accelerator": "cpu", "logger": False}
    saver = ModelCheckpoint("saved", "{epoch}", every_n_epochs=5, save_top_k=-1)
    unbroken = fit(callbacks=[saver], **settings)
    resumed = fit("saved/epoch=4.ckpt", **settings)
    assert unbroken.callback_metrics["loss"] < 0.01  # predicting zero gives 0.5
    assert_identical(resumed.model.state_dict(), unbroken.model.state_dict())
    assert resumed.optimizers[0].backends_used == ("cpu",)


def lightning_parts():
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = small_model()

        def training_step(self, batch):
            return model_loss(self.net, int(batch))

    settings = {"accelerator": "cpu", "max_epochs": 1, "enable_checkpointing": False}
    return Module, settings, torch.utils.data.DataLoader(range(4))


def test_lightning_builds_it_from_a_configuration_file(monkeypatch):
    from lightning.pytorch.cli import LightningCLI

    module, settings, batches = lightning_parts()
    Path("config.yaml").write_text(
        "optimizer:\n"
        "  class_path: stochapprox.optim.DropInBCOS\n"
        "  init_args: {lr: 0.02, betas: [0.8, 0.9], fused: true}\n"
    )
    monkeypatch.setattr("sys.argv", ["train"])
    cli = LightningCLI(
        module,
        args=["--config", "config.yaml"],
        run=False,
        save_config_callback=None,
        trainer_defaults=settings | {"logger": False, "gradient_clip_val": 100.0},
    )
    cli.trainer.fit(cli.model, batches)
    expected = small_model()
    train(expected, DropInBCOS(expected.parameters(), 0.02, (0.8, 0.9)))
    assert_identical(cli.model.net.state_dict(), expected.state_dict())


@pytest.mark.parametrize(
    ("kind", "setting"), [(BCOS, {"beta": 0.7}), (DropInBCOS, {"betas": (0.7, 0.9)})]
)
def test_lightning_logs_the_momentum(kind, setting):
    from lightning.pytorch import Trainer, callbacks, loggers

    module, settings, batches = lightning_parts()
    module.configure_optimizers = lambda self: kind(self.parameters(), **setting)
    monitor = callbacks.LearningRateMonitor("step", log_momentum=True)
    logger = loggers.CSVLogger("logs")
    trainer = Trainer(callbacks=[monitor], logger=logger, log_every_n_steps=1, **settings)
    trainer.fit(module(), batches)
    logged = pd.read_csv(Path(logger.log_dir, "metrics.csv"))[f"lr-{kind.__name__}-momentum"]
    assert logged.tolist() == [0.7] * 4


def test_hugging_face_trainer_runs_autobcos_and_resumes_exactly():
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

    tokens = torch.tensor(list(python_documentation()[: 32 * 200])).view(-1, 32)
    rows = [{"input_ids": row, "labels": row} for row in tokens]

    def trained(folder, resume=None):
        torch.manual_seed(0)
        size = {"vocab_size": 256, "n_positions": 32, "n_embd": 32, "n_layer": 1, "n_head": 2}
        model = GPT2LMHeadModel(GPT2Config(bos_token_id=1, eos_token_id=1, **size))
        settings = {"max_steps": 20, "save_steps": 10, "use_cpu": True, "disable_tqdm": True}
        arguments = TrainingArguments(folder, warmup_steps=2, **settings)
        trainer = Trainer(model, arguments, train_dataset=rows, optimizers=(AutoBCOS(model), None))
        trainer.train(resume)
        return model

    unbroken = trained("first")
    assert unbroken(tokens, labels=tokens).loss < 3.5  # it starts near log(256) = 5.5
    assert_identical(trained("second", "first/checkpoint-10").state_dict(), unbroken.state_dict())


def test_lightning_runs_autobcos_logs_its_rate_and_resumes_exactly():
    from lightning.pytorch import Trainer, callbacks, loggers

    module, settings, batches = lightning_parts()
    module.configure_optimizers = lambda self: AutoBCOS(self)
    module.on_train_batch_end = lambda self, *_: self.log("rate", self.optimizers().optimizer.rate)

    def trained(epochs, resume=None):
        monitor = callbacks.LearningRateMonitor("step", log_momentum=True)
        logging = {"callbacks": [monitor], "logger": loggers.CSVLogger("logs")}
        trainer = Trainer(log_every_n_steps=1, **logging | settings | {"max_epochs": epochs})
        trainer.fit(module(), batches, ckpt_path=resume)
        return trainer

    trained(1).save_checkpoint("half.ckpt")
    unbroken, resumed = trained(2), trained(2, "half.ckpt")
    assert_identical(resumed.model.state_dict(), unbroken.model.state_dict())
    rates = pd.read_csv(Path(unbroken.logger.log_dir, "metrics.csv"))["rate"].dropna()
    assert len(rates) == 8
    assert rates.iloc[-1] == pytest.approx(unbroken.optimizers[0].rate)


def train(model, optimizer, backward=torch.Tensor.backward):
    for step in range(4):
        optimizer.zero_grad()
        backward(model_loss(model, step))
        optimizer.step()


@pytest.mark.parametrize("kind", [BCOS, DropInBCOS])
def test_monitor_and_release_work_through_accelerates_wrapper(kind):
    from accelerate import Accelerator

    expected = small_model()
    optimizer = kind(expected.parameters())
    with Monitor(optimizer, every=2) as unwrapped:
        train(expected, optimizer)

    accelerator = Accelerator(cpu=True)
    for feature in (partial(Monitor, every=2), release_gradients):
        model = small_model()
        model, wrapper = accelerator.prepare(model, kind(model.parameters()))
        with feature(wrapper) as handle:
            train(model, wrapper, accelerator.backward)
        assert_identical(model.state_dict(), expected.state_dict())
        if feature is release_gradients:
            assert all(param.grad is None for param in model.parameters())
        else:
            assert handle.history == unwrapped.history


def test_accelerates_clipping_is_refused_under_release():
    from accelerate import Accelerator

    accelerator, model = Accelerator(cpu=True), small_model()
    model, wrapper = accelerator.prepare(model, BCOS(model.parameters()))
    with release_gradients(wrapper):
        accelerator.backward(model_loss(model, 0))
        with pytest.raises(RuntimeError, match="would clip nothing"):
            accelerator.clip_grad_norm_(model.parameters(), 1.0)
    accelerator.backward(model_loss(model, 0))
    assert accelerator.clip_grad_norm_(model.parameters(), 1.0) > 0


def test_release_works_through_lightnings_wrapper():
    from lightning.pytorch.core.optimizer import LightningOptimizer

    model, expected = small_model(), small_model()
    optimizer = BCOS(model.parameters())
    with LightningOptimizer(optimizer).release_gradients():
        train(model, optimizer)
    train(expected, BCOS(expected.parameters()))
    assert_identical(model.state_dict(), expected.state_dict())
