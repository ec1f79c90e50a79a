"""Refuses the set-ups of a `Trainer` and of an `Accelerator` that mezzo cannot serve."""

import warnings
from typing import Any

from mezzo._compat import patching, table
from mezzo._modules.state import module_state
from mezzo._optim.state import inner_optimizer
from mezzo._trainers.recipe import USE_DATA_PARALLEL, Recipe, check_device, refuse


def check_trainer(trainer: Any, recipe: Recipe) -> None:
    patching.require(table.TRAINER)
    args = trainer.args
    for flag in ("fp16_full_eval", "bf16_full_eval"):
        if getattr(args, flag):
            refuse(f"a Trainer with {flag}=True", "turn it off; evaluation runs in mezzo's type")
    if args.deepspeed:
        refuse("DeepSpeed", USE_DATA_PARALLEL)
    if args.n_gpu > 1:
        refuse(f"DataParallel over {args.n_gpu} GPUs", "choose one with CUDA_VISIBLE_DEVICES")
    _check_precomputed(trainer, recipe)
    recipe.check_clipping("TrainingArguments.max_grad_norm", args.max_grad_norm)
    if trainer.optimizer is not None:
        recipe.check_optimizers([inner_optimizer(trainer.optimizer)])
    elif trainer.optimizer_cls_and_kwargs is not None:
        recipe.check_optimizer_name(getattr(trainer.optimizer_cls_and_kwargs[0], "__name__", ""))
    else:
        recipe.check_optimizer_name(getattr(args.optim, "value", args.optim))


def _check_precomputed(trainer: Any, recipe: Recipe) -> None:
    """trl can run its reference model, or else the model itself, while it makes the trainer."""
    if getattr(trainer.args, "precompute_ref_log_probs", False):
        reference = getattr(trainer, "ref_model", None) or trainer.model
        if module_state(reference) is None and recipe.settings.opt_level != "O0":
            warnings.warn(
                "precompute_ref_log_probs=True has run the reference without mezzo, so the rewards "
                "start as rounding noise and not at 0; turn it off, or pass the models to "
                "mezzo.initialize before you make the trainer",
                stacklevel=4,
            )


def check_accelerator(accelerator: Any, recipe: Recipe) -> None:
    patching.require(table.ACCELERATE)
    kind = accelerator.distributed_type.value
    if kind == "FSDP":
        _check_fsdp(accelerator, recipe)
    elif kind not in {"NO", "MULTI_CPU", "MULTI_GPU"}:
        refuse("DeepSpeed" if kind == "DEEPSPEED" else kind, USE_DATA_PARALLEL)
    if (mesh := accelerator.parallelism_config) and mesh.non_data_parallel_size > 1:
        refuse("tensor, context or sequence parallelism", USE_DATA_PARALLEL)
    check_device(accelerator.device)
    recipe.check_optimizers(list(map(inner_optimizer, accelerator._optimizers)))


def _check_fsdp(accelerator: Any, recipe: Recipe) -> None:
    if not accelerator.is_fsdp2:
        refuse("FSDP1", "set the version of FSDP to 2")
    recipe.check_sharding()
