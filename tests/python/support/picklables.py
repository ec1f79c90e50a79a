"""One of each thing that holds a part of mezzo and can be pickled whole.

Run as a script with a file's name, it writes them as a fixture with the mezzo that is installed.
"""

import contextlib
import functools
import io
import sys

import accelerate
import lightning
import peft
import torch
import transformers as hf
from torch import distributed, nn

import mezzo
import mezzo.hf
import mezzo.lightning
from mezzo.apex import amp, fp16_utils, normalization, optimizers

MASTER = 0.997  # bf16 and fp16 hold other numbers.
POLICY = mezzo.Policy(fp32=["softmax"])


def layer():
    model = nn.Sequential(nn.Linear(1, 1, bias=False))
    nn.init.constant_(model[0].weight, MASTER)
    return model


def language_model():
    sizes = {"n_embd": 4, "n_layer": 1, "n_head": 1, "n_positions": 4, "vocab_size": 4}
    model = hf.GPT2LMHeadModel(hf.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    nn.init.constant_(model.lm_head.weight, MASTER)
    return model


def with_optimizer(model):
    return mezzo.initialize(model, torch.optim.SGD(model.parameters()), policy=POLICY)


def compiled_in_place():
    model = layer()
    model.compile(backend="eager")
    return mezzo.initialize(model)


def data_parallel():
    return nn.parallel.DistributedDataParallel(with_optimizer(layer())[0])


def accelerator():
    return mezzo.hf.enable(accelerate.Accelerator(cpu=True))


def with_adapters():
    adapters = peft.LoraConfig(r=1, target_modules=["c_attn"], fan_in_fan_out=True)
    return accelerator().prepare(peft.get_peft_model(language_model(), adapters))


def trainer():
    arguments = hf.TrainingArguments(".", use_cpu=True, report_to="none", disable_tqdm=True)
    return mezzo.hf.enable(hf.Trainer(language_model(), arguments))


def lightning_strategy():
    strategy = lightning.pytorch.strategies.SingleDeviceStrategy()
    strategy.precision_plugin = mezzo.lightning.Precision(dtype="fp16")
    return strategy


def apex_model():
    model = layer().append(normalization.FusedLayerNorm(1)).append(fp16_utils.tofp16())
    return amp.initialize(model, opt_level="O2", verbosity=0)


def findings():
    model = layer()
    nn.init.constant_(model[0].weight, 1e5)
    return mezzo.diagnose(model, lambda model: model(torch.ones(1)).sum(), dtype="fp16").findings


MAKERS = {
    "policy": lambda: POLICY,
    "loss scale": lambda: mezzo.LossScale(8, growth_interval=3),
    "regions": lambda: [mezzo.autocast("fp16", POLICY), mezzo.fp32()],
    "functions": lambda: [getattr(mezzo, name) for name in mezzo.__all__],
    "apex functions": lambda: [
        getattr(module, name) for module in (amp, fp16_utils) for name in module.__all__
    ],
    "partial": lambda: functools.partial(mezzo.initialize, dtype="fp16"),
    "stats": lambda: mezzo.stats(with_optimizer(layer())[1]),
    "model": lambda: with_optimizer(layer())[0],
    "compiled in place": compiled_in_place,
    "compiled": lambda: torch.compile(mezzo.initialize(layer()), backend="eager"),
    "data parallel": data_parallel,
    "accelerator": accelerator,
    "pretrained": lambda: accelerator().prepare(language_model()),
    "adapters": with_adapters,
    "trainer": trainer,
    "precision": lambda: mezzo.lightning.Precision(dtype="fp16"),
    "lightning strategy": lightning_strategy,
    "apex model": apex_model,
    "apex optimizer": lambda: optimizers.FusedAdam(layer().parameters()),
    "findings": findings,
    "onnx": lambda: [mezzo.onnx.Report, mezzo.onnx.ToleranceError("too far")],
}


def pickled(value):
    file = io.BytesIO()
    torch.save(value, file)
    return file.getvalue()


def unpickled(data):
    return torch.load(io.BytesIO(data), weights_only=False)


@contextlib.contextmanager
def one_rank():
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        yield
    finally:
        distributed.destroy_process_group()


def pickle_all():
    makers = dict(MAKERS)
    with one_rank():
        stored = {"data parallel": pickled(makers.pop("data parallel")())}
    return stored | {name: pickled(make()) for name, make in makers.items()}


if __name__ == "__main__":
    torch.save(pickle_all(), sys.argv[1])
