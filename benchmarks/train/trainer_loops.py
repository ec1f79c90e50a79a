"""One fine-tune of a language model, written for each of the four trainers as its users would."""

import dataclasses
import logging
import warnings
from collections.abc import Callable
from pathlib import Path

import accelerate
import lightning
import torch
import transformers as hf
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader

import mezzo.hf
import mezzo.lightning


@dataclasses.dataclass
class Job:
    model: torch.nn.Module
    tokens: torch.Tensor  # One row for each example, read in order in each epoch.
    folder: Path  # For a checkpoint after each epoch, if `saves`.
    options: dict | None = None  # For mezzo. Without them, the trainer is on its own.
    own_bf16: bool = False
    batch: int = 2
    accumulate: int = 1
    epochs: int = 1
    lr: float = 1e-4
    max_grad_norm: float = 1.0
    optimizer_type: type = torch.optim.AdamW
    saves: bool = False
    resumes: bool = False  # After the first epoch.
    after_step: Callable[[], None] = lambda: None

    @property
    def steps_per_epoch(self):
        return len(self.tokens) // (self.batch * self.accumulate)

    def examples(self):
        """Nothing predicts the first token, but the Trainer would count it in its mean."""
        labels = self.tokens.index_fill(1, torch.tensor(0), -100)
        return [{"input_ids": x, "labels": y} for x, y in zip(self.tokens, labels, strict=True)]

    def batches(self):
        return DataLoader(self.examples(), self.batch)

    def optimizers(self):
        """With a rate that falls to zero."""
        optimizer = self.optimizer_type(self.model.parameters(), self.lr)
        steps = self.epochs * self.steps_per_epoch
        return optimizer, hf.get_linear_schedule_with_warmup(optimizer, 0, steps)

    def precision(self):
        if self.options is not None:
            return {"plugins": mezzo.lightning.Precision(**self.options)}
        return {"precision": "bf16-mixed" if self.own_bf16 else "32-true"}


def quiet():
    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", "PyTorch has no fast")
    warnings.filterwarnings("ignore", module="lightning")


def forget_accelerators():
    """They share their precision through a global."""
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    accelerate.state.GradientState._reset_state()


def arguments(folder, kind=hf.TrainingArguments, **changes):
    local = {"use_cpu": True, "report_to": "none", "disable_tqdm": True, "save_strategy": "no"}
    return kind(str(folder), **local | changes)


def with_trainer(job):
    class AfterStep(hf.TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            job.after_step()

    forget_accelerators()
    args = arguments(
        job.folder,
        bf16=job.own_bf16,
        per_device_train_batch_size=job.batch,
        gradient_accumulation_steps=job.accumulate,
        num_train_epochs=job.epochs,
        max_grad_norm=job.max_grad_norm,
        train_sampling_strategy="sequential",
        save_strategy="epoch" if job.saves else "no",
    )
    trainer = hf.Trainer(
        job.model, args, None, job.examples(), callbacks=[AfterStep], optimizers=job.optimizers()
    )
    trainer.remove_callback(hf.PrinterCallback)
    if job.options is not None:
        mezzo.hf.enable(trainer, **job.options)
    trainer.train(job.resumes and str(job.folder / f"checkpoint-{job.steps_per_epoch}"))
    return trainer.optimizer


def with_accelerate(job):
    forget_accelerators()
    accelerator = accelerate.Accelerator(
        cpu=True,
        mixed_precision="bf16" if job.own_bf16 else "no",
        gradient_accumulation_steps=job.accumulate,
    )
    if job.options is not None:
        mezzo.hf.enable(accelerator, **job.options)
    model, optimizer, scheduler, batches = accelerator.prepare(
        job.model.train(), *job.optimizers(), job.batches()
    )
    if job.resumes:
        accelerator.load_state(job.folder / "0")
    for epoch in range(job.resumes, job.epochs):
        for batch in batches:
            with accelerator.accumulate(model):
                accelerator.backward(model(**batch).loss)
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), job.max_grad_norm)
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
            if accelerator.sync_gradients:
                job.after_step()
        if job.saves:
            accelerator.save_state(job.folder / str(epoch))
    return optimizer


class Module(lightning.LightningModule):
    def __init__(self, job):
        super().__init__()
        self.job, self.network = job, job.model.train()

    def training_step(self, batch):
        return self.network(**batch).loss

    def on_train_batch_end(self, outputs, batch, index):
        if (index + 1) % self.job.accumulate == 0:
            self.job.after_step()

    def configure_optimizers(self):
        optimizer, scheduler = self.job.optimizers()
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def lightning_trainer(**changes):
    off = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    return lightning.Trainer(**{"accelerator": "cpu"} | dict.fromkeys(off, False) | changes)


def with_lightning(job):
    keep = -1 if job.saves else 0
    trainer = lightning_trainer(
        max_epochs=job.epochs,
        accumulate_grad_batches=job.accumulate,
        gradient_clip_val=job.max_grad_norm,
        enable_checkpointing=True,
        callbacks=[ModelCheckpoint(job.folder, "{epoch}", save_top_k=keep)],
        **job.precision(),
    )
    checkpoint = job.folder / "epoch=0.ckpt" if job.resumes else None
    trainer.fit(Module(job), job.batches(), ckpt_path=checkpoint)
    return trainer.optimizers[0]


def with_fabric(job):
    fabric = lightning.Fabric(accelerator="cpu", **job.precision())
    optimizer, scheduler = job.optimizers()
    model, optimizer = fabric.setup(job.model.train(), optimizer)
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    if job.resumes:
        fabric.load(job.folder / "0.ckpt", state)
    for epoch in range(job.resumes, job.epochs):
        for count, batch in enumerate(job.batches(), start=1):
            fabric.backward(model(**batch).loss / job.accumulate)
            if count % job.accumulate:
                continue
            limit = job.max_grad_norm
            fabric.clip_gradients(model, optimizer, max_norm=limit, error_if_nonfinite=False)
            optimizer.step()
            if job.options is None or not mezzo.stats(optimizer).skipped:
                scheduler.step()
            optimizer.zero_grad()
            job.after_step()
        if job.saves:
            fabric.save(job.folder / f"{epoch}.ckpt", state)
    return optimizer


LOOPS = {
    "Trainer": with_trainer,
    "Accelerate": with_accelerate,
    "Lightning": with_lightning,
    "Fabric": with_fabric,
}
