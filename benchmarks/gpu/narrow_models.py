"""GPT-2, a Llama and ResNet-50 at their full depth, and so narrow that only the host counts."""

import contextlib

import torch
import transformers as hf

import mezzo

TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def _tokens():
    tokens = torch.randint(64, (1, 8))
    return {"input_ids": tokens, "labels": tokens, "use_cache": False}


def gpt2():
    sizes = {"vocab_size": 64, "n_embd": 16, "n_layer": 12, "n_head": 2, "n_positions": 16}
    model = hf.GPT2LMHeadModel(hf.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    model.loss_type = "ForCausalLM"
    return model, _tokens()


def llama():
    sizes = {"vocab_size": 64, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 24}
    config = hf.LlamaConfig(**sizes, num_attention_heads=2, num_key_value_heads=1)
    return hf.LlamaForCausalLM(config), _tokens()


def resnet50():
    config = hf.ResNetConfig(embedding_size=4, hidden_sizes=[8] * 4, num_labels=4)
    batch = {"pixel_values": torch.randn(4, 3, 32, 32), "labels": torch.arange(4)}
    return hf.ResNetForImageClassification(config), batch


MODELS = {"GPT-2": gpt2, "Llama": llama, "ResNet-50": resnet50}


class _Trainee:
    """AdamW with clipping, on torch's default device. `low` is "bf16" or "fp16"."""

    def __init__(self, name, **adam):
        torch.manual_seed(0)
        self.model, self.batch = MODELS[name]()
        self.optimizer = torch.optim.AdamW(self.model.parameters(), **adam)
        self.region = contextlib.nullcontext

    def forward(self):
        with self.region():
            return self.model(**self.batch).loss

    def step(self, micro_batches=1):
        for _ in range(micro_batches):
            self.backward(self.forward())
        self.update()


class UnderAutocast(_Trainee):
    def __init__(self, name, low):
        super().__init__(name, fused=True)
        device = self.model.device.type
        self.region = lambda: torch.autocast(device, TYPES[low])
        self.scaler = torch.amp.GradScaler(device, init_scale=1.0, enabled=low == "fp16")

    def backward(self, loss):
        self.scaler.scale(loss).backward()

    def update(self):
        self.scaler.unscale_(self.optimizer)
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()


class UnderMezzo(_Trainee):
    def __init__(self, name, low, level):
        super().__init__(name)
        scale = mezzo.LossScale(init_scale=1.0) if low == "fp16" else None
        settings = {"opt_level": level, "dtype": low, "loss_scale": scale, "max_grad_norm": 1.0}
        mezzo.initialize(self.model, self.optimizer, **settings)

    def backward(self, loss):
        with mezzo.scale_loss(loss, self.optimizer) as scaled:
            scaled.backward()

    def update(self):
        self.optimizer.step()
        self.optimizer.zero_grad()
