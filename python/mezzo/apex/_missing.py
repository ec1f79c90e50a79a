"""What apex had and this package lacks, and what to use in its place."""

from collections.abc import Callable
from typing import NoReturn

# Names within one string share their replacement.
_ENTRIES = {
    "apex": {
        "RNN": "torch.nn.LSTM, GRU or RNN",
        "contrib": (
            "torch.nn's LayerNorm, cross_entropy, scaled_dot_product_attention and "
            "clip_grad_norm_, or apex.optimizers.FusedAdam and apex.fp16_utils.FP16_Optimizer"
        ),
        "fused_dense mlp": "torch.nn.Linear",
        "pyprof": "torch.profiler",
        "reparameterization": "torch.nn.utils.parametrizations.weight_norm",
        "transformer": "torch.distributed.tensor.parallel and torch.distributed.pipelining",
    },
    "apex.amp": {
        "lists": "mezzo.Policy",
        "compat rnn_compat utils wrap": "amp.half_function and amp.float_function",
        "opt": "amp.init().wrap_optimizer",
    },
    "apex.fp16_utils": {
        "DynamicLossScaler LossScaler": "the arguments of FP16_Optimizer, or mezzo.LossScale",
        "FP16Model FP16_Module convert_module": "amp.initialize at O2, or convert_network",
        "Fused_Weight_Norm": "torch.nn.utils.parametrizations.weight_norm",
        "clip_grad_norm": "torch.nn.utils.clip_grad_norm_",
        "fp16_to_fp32 fp32_to_fp16": "Tensor.float and Tensor.half",
    },
    "apex.multi_tensor_apply": {
        "MultiTensorApply": "torch's _foreach ops, or torch.nn.utils.get_total_norm for a norm",
    },
    "apex.normalization": {
        "FusedRMSNorm MixedFusedRMSNorm": "torch.nn.RMSNorm",
        "MixedFusedLayerNorm": "torch.nn.LayerNorm",
        "FusedLayerNormAffineFunction FusedLayerNormFunction fused_layer_norm_affine": (
            "torch.nn.functional.layer_norm"
        ),
        "InstanceNorm3dNVFuser": "torch.nn.InstanceNorm3d",
    },
    "apex.optimizers": {
        "FP16_Optimizer fp16_optimizer": "apex.fp16_utils.FP16_Optimizer",
        "FusedAdagrad fused_adagrad": "torch.optim.Adagrad",
        "FusedLAMB FusedMixedPrecisionLamb fused_lamb": "timm.optim.Lamb",
        "FusedNovoGrad fused_novograd": "timm.optim.NvNovoGrad",
    },
    "apex.parallel": {
        "LARC": "timm.optim.Lars with trust_clip=True",
        "ReduceOp Reducer flat_dist_call": "torch.distributed.all_reduce",
        "SyncBatchNorm optimized_sync_batchnorm sync_batchnorm": "torch.nn.SyncBatchNorm",
        "create_syncbn_process_group": "torch.distributed.new_subgroups",
        "multiproc": "python -m mezzo.apex -m torch.distributed.run",
    },
}

_REPLACEMENTS = {
    f"{package}.{name}": replacement
    for package, entries in _ENTRIES.items()
    for names, replacement in entries.items()
    for name in names.split()
}


def message(path: str) -> str:
    replacement = _REPLACEMENTS.get(path, "what mezzo's docs/migration.md lists for it")
    return f"mezzo.apex does not have {path}; use {replacement}"


def refuser(package: str) -> Callable[[str], NoReturn]:
    """A module's `__getattr__`. `from ... import` would drop the text of an AttributeError."""

    def refuse(name: str) -> NoReturn:
        path = f"{package}.{name}"
        raise (ModuleNotFoundError if path in _REPLACEMENTS else AttributeError)(message(path))

    return refuse
