"""One fine-tune on two ranks under each trainer, with DDP or FSDP2, and its run in one process."""

import contextlib
import dataclasses
import functools
import os
import tempfile
from pathlib import Path
from unittest import mock

import accelerate
import lightning
import pytest
import torch
import transformers as hf
from lightning.fabric.strategies import ModelParallelStrategy as FabricSharding
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import ModelParallelStrategy as LightningSharding
from torch import distributed
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler

import mezzo
import mezzo.hf
import mezzo.lightning
import ranks
from benchmarks.train.trainer_loops import arguments, forget_accelerators, lightning_trainer
from toys_on_ranks import masters
from tuning import TOKENS, error_of_change, gpt2

RANKS, BATCH, ACCUMULATE, EPOCHS, LIMIT = 2, 2, 2, 2, 0.5
STEPS_PER_EPOCH = len(TOKENS) // (RANKS * BATCH * ACCUMULATE)
# Nothing predicts the first token, but the Trainer would count it in its mean.
EXAMPLES = [
    {"input_ids": row, "labels": row.index_fill(0, torch.tensor(0), -100)} for row in TOKENS
]
SGD = functools.partial(torch.optim.SGD, lr=0.2, momentum=0.9)
ADAM = functools.partial(torch.optim.AdamW, lr=5e-3, weight_decay=0)
BF16 = {"dtype": "bf16"}
# The scale grows in the step after the checkpoint, if the count of good steps is resumed.
FP16 = {"dtype": "fp16", "loss_scale": mezzo.LossScale(1024, growth_interval=3)}


@dataclasses.dataclass
class Run:
    folder: Path
    options: dict
    optimizer_type: functools.partial
    shards: bool = False
    backend: str | None = None  # Of torch.compile.
    in_one_file: bool = True  # Or else a distributed checkpoint.
    resumes: bool = False  # After the first epoch.
    losses: list = dataclasses.field(default_factory=list)  # Of each step, over the ranks.
    _parts: list = dataclasses.field(default_factory=list)

    def model(self):
        """A resumed run starts from other weights, so that all must come from the checkpoint."""
        model = gpt2()
        for weight in model.parameters() if self.resumes else ():
            weight.data.add_(1)
        return model

    def note(self, loss):
        distributed.all_reduce(total := loss.detach().clone())
        self._parts.append(total.item() / (RANKS * ACCUMULATE))
        if len(self._parts) == ACCUMULATE:
            self.losses.append(sum(self._parts))
            self._parts.clear()

    def compiled(self, model):
        return torch.compile(model, backend=self.backend) if self.backend else model


def new_run(*args, **kwargs):
    folder = [tempfile.mkdtemp(dir=ranks.folder()) if distributed.get_rank() == 0 else None]
    distributed.broadcast_object_list(folder)
    return Run(Path(folder[0]), *args, **kwargs)


def require_follows(run, model):
    expected, losses = in_one_process(run.optimizer_type)
    is_fp16 = run.options["dtype"] == "fp16"
    assert run.losses == pytest.approx(losses, rel=3e-4 if is_fp16 else 3e-3)
    if run.optimizer_type is SGD:  # Adam would magnify the noise in a gradient that should be 0.
        (whole := gpt2()).load_state_dict(masters(model))
        assert error_of_change(whole, expected, gpt2()) < (0.004 if is_fp16 else 0.03)


def in_one_process(optimizer_type):
    """Plain PyTorch in fp32."""
    model, losses = gpt2(), []
    optimizer = optimizer_type(model.parameters())
    for rows in TOKENS.repeat(EPOCHS, 1).split(RANKS * BATCH * ACCUMULATE):
        loss = model(rows, labels=rows).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), LIMIT)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return model, losses


@contextlib.contextmanager
def allowing_fsdp():
    """Accelerate uses DDP on CPUs whatever it is asked for, though its FSDP2 runs there too."""
    accelerate.PartialState(cpu=True).distributed_type = accelerate.DistributedType.MULTI_GPU
    with mock.patch.dict(os.environ):  # It leaves a flag there.
        yield


def fsdp_accelerator(dynamo_plugin=None, mixed_precision=None, accumulate=1, **changes):
    forget_accelerators()
    wrapping = {"fsdp_version": 2, "auto_wrap_policy": "transformer_based_wrap"}
    with allowing_fsdp():
        return accelerate.Accelerator(
            cpu=True,
            mixed_precision=mixed_precision,
            gradient_accumulation_steps=accumulate,
            fsdp_plugin=accelerate.FullyShardedDataParallelPlugin(**wrapping | changes),
            dynamo_plugin=dynamo_plugin,
        )


def _state_dict_type(run):
    return "FULL_STATE_DICT" if run.in_one_file else "SHARDED_STATE_DICT"


def make_trainer(run, model, **changes):
    forget_accelerators()
    work = {
        run.options["dtype"]: True,
        "per_device_train_batch_size": BATCH,
        "gradient_accumulation_steps": ACCUMULATE,
        "num_train_epochs": EPOCHS,
        "max_grad_norm": LIMIT,
        "lr_scheduler_type": "constant",
        "train_sampling_strategy": "sequential",
        "logging_steps": 1,
        "save_strategy": "epoch",
        "torch_compile_backend": run.backend,
    }
    if run.shards:
        work |= {"fsdp": True, "fsdp_config": {"state_dict_type": _state_dict_type(run)}}
    args = arguments(run.folder, **work | changes)
    rule = (run.optimizer_type.func, dict(run.optimizer_type.keywords))
    with allowing_fsdp() if run.shards else contextlib.nullcontext():
        trainer = hf.Trainer(model, args, None, EXAMPLES, EXAMPLES, optimizer_cls_and_kwargs=rule)
    trainer.remove_callback(hf.PrinterCallback)
    return trainer


def with_trainer(run):
    trainer = make_trainer(run, model := run.model())
    mezzo.hf.enable(trainer, **run.options)
    trainer.train(run.resumes and str(run.folder / f"checkpoint-{STEPS_PER_EPOCH}"))
    run.losses = logged(trainer, "loss")[STEPS_PER_EPOCH * run.resumes :]
    if run.shards:
        trainer.accelerator.state.fsdp_plugin.set_state_dict_type("FULL_STATE_DICT")
    trainer.save_model(run.folder / "model")
    distributed.barrier()
    return model, trainer.optimizer, _open_pretrained(run.folder / "model")


def logged(trainer, key):
    return [entry[key] for entry in trainer.state.log_history if key in entry]


def _open_pretrained(folder):
    return hf.GPT2LMHeadModel.from_pretrained(folder).state_dict()


def with_accelerate(run):
    dynamo = accelerate.utils.TorchDynamoPlugin(backend=run.backend or "no")
    if run.shards:
        kind = _state_dict_type(run)
        accelerator = fsdp_accelerator(
            dynamo, run.options["dtype"], ACCUMULATE, state_dict_type=kind
        )
    else:
        forget_accelerators()
        accelerator = accelerate.Accelerator(
            cpu=True, gradient_accumulation_steps=ACCUMULATE, dynamo_plugin=dynamo
        )
    mezzo.hf.enable(accelerator, **run.options)
    model = run.model()
    wrapper, optimizer, batches = accelerator.prepare(
        model, run.optimizer_type(model.parameters()), DataLoader(EXAMPLES, BATCH)
    )
    if run.resumes:
        accelerator.load_state(run.folder / "0")
    for epoch in range(run.resumes, EPOCHS):
        for batch in batches:
            with accelerator.accumulate(wrapper):
                accelerator.backward(loss := wrapper(**batch).loss)
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(wrapper.parameters(), LIMIT)
                optimizer.step()
                optimizer.zero_grad()
            run.note(loss)
        accelerator.save_state(run.folder / str(epoch))
    state = accelerator.get_state_dict(wrapper)
    if accelerator.is_main_process:
        state = {key.removeprefix("_orig_mod."): value for key, value in state.items()}
        model.save_pretrained(run.folder / "model", state_dict=state)
    distributed.barrier()
    return model, optimizer, _open_pretrained(run.folder / "model")


def shard(model, mesh):
    for module in (*model.transformer.h, model):
        fully_shard(module, mesh=mesh["data_parallel"])
    return model


def _sizes(run):
    layout = {"data_parallel_size": RANKS, "tensor_parallel_size": 1}
    return layout | {"save_distributed_checkpoint": not run.in_one_file}


def _open_checkpoint(path, key):
    """`torch.load` refuses any class of mezzo's."""
    if path.is_dir():
        dcp_to_torch_save(path, path := path.with_suffix(f".{distributed.get_rank()}"))
    stored = torch.load(path, weights_only=True)[key]
    return {k.replace("_orig_mod.", "").removeprefix("network."): v for k, v in stored.items()}


class Module(lightning.LightningModule):
    def __init__(self, run):
        super().__init__()
        self.run, self.network = run, run.model().train()

    def configure_model(self):
        if self.run.shards:
            shard(self.network, self.device_mesh)
            if self.run.backend:
                self.network.compile(backend=self.run.backend)

    def training_step(self, batch):
        return self.network(**batch).loss

    def on_train_batch_end(self, outputs, batch, index):
        self.run.note(outputs["loss"] * ACCUMULATE)

    def configure_optimizers(self):
        return self.run.optimizer_type(self.parameters())


def with_lightning(run):
    trainer = lightning_trainer(
        devices=RANKS,
        strategy=LightningSharding(**_sizes(run)) if run.shards else "ddp",
        plugins=mezzo.lightning.Precision(**run.options),
        max_epochs=EPOCHS,
        accumulate_grad_batches=ACCUMULATE,
        gradient_clip_val=LIMIT,
        enable_checkpointing=True,
        callbacks=[ModelCheckpoint(run.folder, "{epoch}", save_top_k=-1)],
    )
    module = Module(run)
    checkpoint = run.folder / "epoch=0.ckpt" if run.resumes else None
    given = module if run.shards else run.compiled(module)
    batches = DataLoader(EXAMPLES, BATCH, sampler=DistributedSampler(EXAMPLES, shuffle=False))
    trainer.fit(given, batches, ckpt_path=checkpoint)
    trainer.save_checkpoint(path := run.folder / "model.ckpt")
    return module.network, trainer.optimizers[0], _open_checkpoint(path, "state_dict")


def with_fabric(run):
    fabric = lightning.Fabric(
        accelerator="cpu",
        devices=RANKS,
        strategy=FabricSharding(shard, **_sizes(run)) if run.shards else "ddp",
        plugins=mezzo.lightning.Precision(**run.options),
    )
    fabric.launch()
    wrapper = fabric.setup_module(run.compiled(model := run.model()))
    optimizer = fabric.setup_optimizers(run.optimizer_type(wrapper.parameters()))
    batches = fabric.setup_dataloaders(DataLoader(EXAMPLES, BATCH))
    state = {"model": wrapper, "optimizer": optimizer}
    if run.resumes:
        fabric.load(run.folder / "0.ckpt", state)
    for epoch in range(run.resumes, EPOCHS):
        for count, batch in enumerate(batches, start=1):
            with fabric.no_backward_sync(wrapper, enabled=count % ACCUMULATE != 0):
                fabric.backward((loss := wrapper(**batch).loss) / ACCUMULATE)
            run.note(loss)
            if count % ACCUMULATE == 0:
                fabric.clip_gradients(wrapper, optimizer, max_norm=LIMIT)
                optimizer.step()
                optimizer.zero_grad()
        fabric.save(path := run.folder / f"{epoch}.ckpt", state)
    return model, optimizer, _open_checkpoint(path, "model")


# Each returns the model, its optimizer, and the weights that plain PyTorch finds in what it saved.
LOOPS = {
    "Trainer": with_trainer,
    "Accelerate": with_accelerate,
    "Lightning": with_lightning,
    "Fabric": with_fabric,
}
