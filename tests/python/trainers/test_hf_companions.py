"""The models that a Trainer holds beside the one that it trains."""

import copy

import accelerate
import pytest
import torch
import transformers as hf
from torch import nn

import mezzo
import mezzo.hf
from benchmarks.train.trainer_loops import arguments, forget_accelerators
from toys import assert_identical
from tuning import EXAMPLES, TOKENS, flat, gpt2, quick_collections, t5  # noqa: F401


@pytest.fixture(autouse=True)
def _apart():
    forget_accelerators()
    yield
    forget_accelerators()


class Comparing(hf.Trainer):
    """Notes at each step how far its model is from the reference, as DPO's rewards do."""

    def __init__(self, model, folder, reference):
        work = {"max_steps": 2, "per_device_train_batch_size": 2, "learning_rate": 1e-2}
        super().__init__(model, arguments(folder, **work), train_dataset=EXAMPLES)
        self.reference = lambda inputs: reference(**inputs).logits  # Out of mezzo's sight.
        self.distances = []

    def compute_loss(self, model, inputs, **kwargs):
        outputs = model(**inputs)
        with torch.no_grad():
            self.distances.append(torch.dist(outputs.logits, self.reference(inputs)).item())
        return outputs.loss


def holding(name, wrap=lambda reference: reference):
    return lambda trainer, reference: setattr(trainer, name, wrap(reference))


PLACES = {
    "attribute": holding("ref_model"),
    "list": holding("reward_funcs", lambda reference: [len, reference, reference]),
    "dict": holding("teachers", lambda reference: {"first": reference}),
    "container": holding("teachers", lambda reference: nn.ModuleList([reference])),
    "accelerator": lambda trainer, reference: trainer.accelerator.prepare_model(
        reference, evaluation_mode=True
    ),
    "loss": lambda trainer, reference: setattr(
        trainer, "loss", nn.Sequential(trainer.model, reference)
    ),
}


@pytest.mark.parametrize("place", PLACES)
def test_a_reference_starts_equal_to_the_model_wherever_it_is_held(place, tmp_path):
    reference = gpt2()
    trainer = Comparing(gpt2(), tmp_path, reference)
    PLACES[place](trainer, reference)
    mezzo.hf.enable(trainer).train()
    assert trainer.distances[0] == 0 < trainer.distances[1]
    assert_identical(flat(reference), flat(gpt2()))


@pytest.mark.parametrize("level", ["O1", "O2", "O3"])
@pytest.mark.parametrize("stored", [torch.float16, torch.float32], ids=str)
def test_so_does_a_frozen_one_with_values_halfway_between_two_of_bf16(
    level, dtype, stored, tmp_path
):
    model = t5().half().to(stored)
    reference = copy.deepcopy(model).requires_grad_(False)
    trainer = Comparing(model, tmp_path, reference)
    trainer.ref_model = reference
    mezzo.hf.enable(trainer, opt_level=level, dtype=dtype, loss_scale=16).train()
    assert trainer.distances[0] == 0
    assert not any(weight.requires_grad for weight in reference.parameters())


def test_a_teacher_of_another_shape_is_converted_unless_it_was_initialized(tmp_path):
    trainer = Comparing(gpt2(), tmp_path, None)
    trainer.teacher, trainer.exact = t5(), mezzo.initialize(t5(), opt_level="O0")
    mezzo.hf.enable(trainer)
    assert trainer.teacher.lm_head.weight.dtype == torch.bfloat16
    inputs = {"input_ids": TOKENS, "labels": TOKENS}
    assert_identical(trainer.exact(**inputs).logits, t5()(**inputs).logits)


def test_an_offloaded_one_is_refused_before_any_is_converted(tmp_path):
    trainer = Comparing(gpt2(), tmp_path, None)
    trainer.teachers = [gpt2(), accelerate.cpu_offload(gpt2())]
    with pytest.raises(ValueError, match="offloaded"):
        mezzo.hf.enable(trainer)
    assert trainer.model.dtype == trainer.teachers[0].dtype == torch.float32


def test_outputs_that_the_reference_gave_before_get_a_warning_unless_mezzo_computed_them(tmp_path):
    trainer = Comparing(gpt2(), tmp_path, None)
    trainer.args.precompute_ref_log_probs, trainer.ref_model = True, gpt2()
    with pytest.warns(UserWarning, match=r"precompute_ref_log_probs.* mezzo\.initialize"):
        mezzo.hf.enable(trainer)
    trainer = Comparing(gpt2(), tmp_path, None)
    trainer.args.precompute_ref_log_probs, trainer.ref_model = True, mezzo.initialize(gpt2())
    assert mezzo.hf.enable(trainer).model.lm_head.weight.dtype == torch.bfloat16
