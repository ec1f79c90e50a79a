"""Every patch that mezzo makes to another library, and the private names that go with each.

A name is written `module:attribute.attribute`. Where versions differ, `|` separates the spellings.
docs/architecture.md explains the patches, and tests/python/compat checks this table.
"""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Feature:
    name: str  # As users know it, for the error that they get without it.
    # Replaced for the whole process, once the feature is installed and this module is imported.
    module: str = "torch"
    patches: tuple[str, ...] = ()
    # Replaced on the objects that users hand to mezzo. The table names them by their classes.
    object_patches: tuple[str, ...] = ()
    # Only read, called or written to.
    needs: tuple[str, ...] = ()
    wraps_getters: bool = False  # Of the properties among its patches. Otherwise their setters.
    hides_frames: bool = False  # Its patches leave themselves out of tracebacks.
    optional: bool = False  # Older libraries lack it, and so need no patch.

    @property
    def names(self) -> tuple[str, ...]:
        return self.patches + self.object_patches + self.needs


def _in(owner: str, names: str) -> tuple[str, ...]:
    prefix = owner + ("." if ":" in owner else ":")
    return tuple(prefix + name.replace("|", f"|{prefix}") for name in names.split())


MODELS = Feature(
    "training",
    object_patches=_in("torch.nn:Module", "forward"),
    needs=(*_in("torch:Tensor", "_cdata _backward_hooks"), "torch._C:_is_fwd_grad_enabled"),
)
MODULE_HOOKS = Feature(
    "forward hooks on an initialized model",
    object_patches=_in("torch.nn:Module", "_call_impl _compiled_call_impl"),
)
MOVING = Feature("moving an initialized model", object_patches=_in("torch.nn:Module", "_apply"))
COPYING = Feature("copy.copy of a module", patches=("torch.nn:Module.__setstate__",))
PARAMETRIZE = Feature("parametrizations", patches=("torch.nn.utils.parametrize:_maybe_set",))
AVERAGING = Feature(
    "AveragedModel", patches=("torch.optim.swa_utils:AveragedModel.update_parameters",)
)
SCHEDULE_FREE = Feature(
    "ScheduleFreeWrapper", module="schedulefree", patches=("schedulefree:ScheduleFreeWrapper.swap",)
)
OPTIMIZERS = Feature(
    "optimizers",
    object_patches=_in("torch.optim:Optimizer", "step zero_grad load_state_dict __getstate__"),
)
CLIPPING = Feature(
    "clipping scaled gradients",
    patches=("torch.nn.utils.clip_grad:_get_total_norm", "torch.nn.utils:get_total_norm"),
)
GRADIENT_HOOKS = Feature(
    "hooks on gradients under a loss scale",
    patches=(
        *_in("torch:Tensor", "register_hook retain_grad"),
        *_in("torch.autograd.function", "_HookMixin._register_hook BackwardCFunction.apply"),
        "torch.utils.hooks:BackwardHook.__init__",
        "torch.nn.modules.module:_WrappedHook.__call__",
    ),
)
SCOPES = Feature(
    "scope rules in mezzo.autocast",
    needs=_in(
        "torch.nn.modules.module",
        "_global_forward_pre_hooks _global_forward_hooks _global_forward_hooks_always_called",
    ),
)
HIGHER_ORDER_OPS = Feature(
    "torch.cond and other higher-order ops",
    needs=_in("torch._ops", "_higher_order_ops _HIGHER_ORDER_OP_DEFAULT_FALLTHROUGH_DISPATCH_KEYS"),
)
CHECKPOINTING = Feature(
    "activation checkpointing",
    module="torch.utils.checkpoint",
    patches=_in(
        "torch.utils.checkpoint",
        "CheckpointFunction.forward _get_autocast_kwargs "
        # In torch 2.16 the second only passes calls on to the first.
        "_checkpoint_without_reentrant_generator_impl|_checkpoint_without_reentrant_generator",
    ),
)
DISTRIBUTIONS = Feature(
    "torch.distributions",
    patches=_in(
        "torch.distributions",
        "ContinuousBernoulli.rsample Dirichlet.rsample GeneralizedPareto.rsample Laplace.rsample "
        "relaxed_bernoulli.LogitRelaxedBernoulli.rsample Uniform.rsample "
        "relaxed_categorical.ExpRelaxedCategorical.rsample",
    ),
)
# src/bindings/python_numbers.cc changes the C pointers behind these, and not the attributes.
NUMBERS = Feature(
    "Python's numbers in a region",
    needs=_in("torch", "tensor as_tensor asarray Tensor.new_tensor Tensor.__setitem__"),
)
LINEAR_LOSS = Feature(
    "linear_cross_entropy", patches=("torch.nn.functional:linear_cross_entropy",), optional=True
)
CAUSAL_LOSS = Feature(
    "the loss of language models",
    module="transformers.modeling_utils",
    patches=("transformers.modeling_utils:PreTrainedModel.loss_function",),
    wraps_getters=True,
)
# _compile/dynamo.py and _compile/tracer.py import more of Dynamo. If that fails, it counts too.
COMPILE = Feature(
    "torch.compile",
    module="torch._dynamo",
    patches=(
        "torch._dynamo.symbolic_convert:InstructionTranslator.run",
        *_in("torch._dynamo.output_graph:OutputGraph", "codegen_suffix call_user_compiler"),
        *_in(
            "torch._dynamo.variables.nn_module",
            "UnspecializedNNModuleVariable.call_function guard_to_detect_forward_monkeypatching",
        ),
        "torch._dynamo.variables.builder:VariableBuilder.wrap_user_defined",
        "torch._dynamo.eval_frame:OptimizedModule._initialize",
        "torch._dynamo.variables.higher_order_ops:"
        "_hop_name_to_variable_class.invoke_subgraph._call_function",
    ),
    needs=(
        *_in(
            "torch._C._dynamo.eval_frame", "_FrameAction _FrameExecStrategy set_code_exec_strategy"
        ),
        *_in(
            "torch._dynamo.trace_rules", "manual_torch_name_rule_map get_torch_obj_rule_map check"
        ),
        "torch._dynamo.trace_rules:torch_non_c_binding_in_graph_functions",
        *_in("torch._dynamo.output_graph:OutputGraph", "add_cleanup_hook create_node new_var"),
        "torch._dynamo.eval_frame:DisableContext",
        "torch._dynamo.external_utils:wrap_inline",
        "torch._subclasses.functional_tensor:FunctionalTensor",
    ),
)
DDP = Feature(
    "DistributedDataParallel",
    module="torch.nn.parallel.distributed",
    patches=(
        "torch.distributed.utils:_sync_module_states",
        "torch.nn.parallel.distributed:_sync_module_states",
        *_in("torch.nn.parallel:DistributedDataParallel", "_ddp_init_helper _sync_final_model"),
    ),
)
_FSDP = "torch.distributed.fsdp._fully_shard"
FSDP = Feature(
    "fully_shard (FSDP2)",
    object_patches=_in(
        f"{_FSDP}._fsdp_param_group:FSDPParamGroup",
        "_init_mp_dtypes unshard wait_for_unshard post_backward",
    ),
    needs=(
        f"{_FSDP}._fsdp_param_group:FSDPParamGroup._to_sharded",
        "torch.distributed.fsdp:FSDPModule._get_fsdp_state",
        *_in("torch.distributed.tensor:DTensor", "_local_tensor _spec"),
    ),
)
# Only torch 2.11 gets this patch, which later versions do not need.
FSDP_MARKS = Feature(
    FSDP.name, module=f"{_FSDP}._fsdp_param", patches=(f"{_FSDP}._fsdp_param:FSDPParam.__init__",)
)
ZERO = Feature(
    "ZeroRedundancyOptimizer",
    needs=_in(
        "torch.distributed.optim:ZeroRedundancyOptimizer",
        "_get_is_trainable_mask _build_param_buckets _sync_param_groups _sync_params "
        "_param_to_rank",
    ),
)
DISTRIBUTED_CHECKPOINT = Feature(
    "torch.distributed.checkpoint",
    module="torch.distributed.checkpoint.state_dict",
    patches=("torch.distributed.checkpoint.state_dict:_broadcast_state_dict",),
)
EXPORT = Feature(
    "mezzo.export",
    needs=(
        *_in("torch.amp.autocast_mode", "_enter_autocast _exit_autocast"),
        *_in("torch.fx.experimental.proxy_tensor", "get_proxy_mode get_proxy_slot"),
        "torch._C:_DisableAutocast",
        "torch._ops:OpOverload",
    ),
)
DIAGNOSE = Feature(
    "mezzo.diagnose",
    needs=(
        *_in("torch:Tensor", "_base _version"),
        "torch._C._functorch:is_functorch_wrapped_tensor",
    ),
)
AMP = Feature(
    "mezzo.amp",
    patches=_in("torch.amp:autocast", "__enter__ __exit__"),
    needs=("torch.amp.autocast_mode:_enter_autocast",),
)
AMP_MODELS = Feature(
    AMP.name,
    patches=_in("torch.nn:Module", "__call__ load_state_dict"),
    hides_frames=True,
    needs=(
        *_in("torch._C", "_are_functorch_transforms_active _current_graph_task_id"),
        "torch._guards:CompileContext.try_get",
        "torch.nn.modules.module:_has_any_global_hook",
    ),
)
AMP_SCALER = Feature(
    AMP.name,
    patches=_in("torch.amp:GradScaler", "scale step update"),
    needs=("torch.amp:GradScaler._found_inf_per_device",),
    hides_frames=True,
)
AMP_STEPS = Feature(AMP.name, needs=("torch.optim:Optimizer.profile_hook_step",))
AMP_BACKWARD = Feature(
    AMP.name,
    patches=(
        *_in("torch.autograd", "backward grad"),
        "torch:Tensor.retain_grad",
        "torch.optim:Optimizer.add_param_group",
    ),
    hides_frames=True,
)
ACCELERATE = Feature(
    "Accelerate",
    object_patches=_in(
        "accelerate:Accelerator",
        "prepare prepare_model prepare_optimizer backward clip_grad_norm_ clip_grad_value_ "
        "unscale_gradients autocast get_state_dict",
    ),
)
TRAINER = Feature(
    "transformers' Trainer",
    object_patches=_in(
        "transformers:Trainer",
        "save_model compute_loss compute_loss_context_manager log _load_scaler "
        "_has_mixed_mesh_grads",
    ),
    needs=("torch.nn.modules.module:_has_any_global_hook",),
)
PRETRAINED = Feature(
    "save_pretrained", object_patches=("transformers:PreTrainedModel.save_pretrained",)
)
PEFT = Feature("PEFT", object_patches=("peft.tuners.tuners_utils:BaseTuner._cast_adapter_dtype",))
LIGHTNING = Feature(
    "Lightning",
    module="lightning",
    patches=(
        "lightning.pytorch.strategies:Strategy.precision_plugin",
        "lightning.fabric.strategies:Strategy.precision",
    ),
    object_patches=(
        *_in("lightning.pytorch.strategies:Strategy", "lightning_module_state_dict setup"),
        "lightning.pytorch.loops:_TrainingEpochLoop.update_lr_schedulers",
        "lightning.pytorch.strategies.launchers:_MultiProcessingLauncher._collect_rank_zero_results",
        *_in(
            "lightning.fabric.strategies:Strategy",
            "setup_optimizer clip_gradients_norm get_module_state_dict",
        ),
    ),
    needs=("lightning.pytorch.plugins:Precision._after_closure",),
)
