"""Whatever users can pickle whole opens again: from this release, and from each earlier one."""

import io

import lightning
import pytest
import torch
from torch import nn

import mezzo
import picklables
from benchmarks.train.trainer_loops import forget_accelerators
from picklables import MASTER, POLICY, one_rank, unpickled
from toys import FIXTURES, run_python, step

RELEASED = FIXTURES / "pickles_v1.pt"


@pytest.fixture(scope="module")
def current():
    forget_accelerators()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        patch.setattr(picklables.amp, "_amp_state", type(picklables.amp._amp_state)())
        yield picklables.pickle_all()


@pytest.fixture(scope="module", params=["version 1", "current"])
def load(request, current):
    stored = current if request.param == "current" else torch.load(RELEASED)
    return lambda name: unpickled(stored[name])


def masters(model):
    return [weight.flatten()[0].item() for weight in mezzo.fp32_state_dict(model).values()]


def test_values_come_back_equal(load):
    assert load("policy") == POLICY
    assert load("loss scale") == mezzo.LossScale(8, growth_interval=3)
    assert load("stats").loss_scale == 1
    assert (load("findings")[0].module, load("findings")[0].op) == ("0", "weight")
    report, error = load("onnx")
    assert (report, type(error)) == (mezzo.onnx.Report, mezzo.onnx.ToleranceError)


def test_functions_and_classes_come_back_as_themselves(load):
    assert all(each is getattr(mezzo, each.__name__) for each in load("functions"))
    assert mezzo.apex.amp.half_function in load("apex functions")
    assert load("partial")(picklables.layer())[0].weight.dtype == torch.float16
    assert isinstance(load("apex optimizer"), mezzo.apex.optimizers.FusedAdam)


def test_regions_can_be_entered(load):
    autocast, fp32 = load("regions")
    ones = torch.ones(2, 2)
    with autocast:
        assert [(ones @ ones).dtype, ones.half().softmax(0).dtype] == [torch.float16, torch.float32]
        with fp32:
            assert (ones.half() @ ones.half()).dtype == torch.float32


@pytest.mark.parametrize("name", ["model", "compiled in place", "compiled", "apex model"])
def test_a_model_keeps_its_masters_and_runs_in_16_bits(load, name):
    model = load(name)
    assert masters(model)[0] == pytest.approx(MASTER, abs=1e-7)
    first = next(module for module in model.modules() if isinstance(module, nn.Linear))
    assert first(torch.ones(1)).item() == first.weight.item() != masters(model)[0]
    assert model(torch.ones(1)).dtype == torch.float32


def test_a_wrapper_for_data_parallelism_trains_on(load):
    with one_rank():
        wrapper = load("data parallel")
        optimizer = torch.optim.SGD(wrapper.parameters(), lr=1e-4)
        mezzo.initialize(wrapper, optimizer, policy=POLICY)
        step(wrapper(torch.ones(1)).sum(), optimizer)
    assert masters(wrapper) == pytest.approx([MASTER - 1e-4], abs=1e-7)


def test_a_pretrained_model_still_saves_its_masters(load, tmp_path):
    model = load("pretrained")
    model.save_pretrained(tmp_path)
    saved = type(model).from_pretrained(tmp_path).lm_head.weight
    assert saved.equal(torch.full_like(saved, MASTER, dtype=torch.float32))


def test_adapters_stay_the_weights_that_an_optimizer_holds(load):
    model = load("adapters")
    model.base_model._cast_adapter_dtype("default")
    assert {w.dtype for w in model.parameters() if w.requires_grad} == {torch.bfloat16}


def test_an_accelerator_and_a_trainer_are_still_enabled(load):
    assert load("accelerator").prepare(picklables.layer())[0].weight.dtype == torch.bfloat16
    trainer = load("trainer")
    stored = trainer.accelerator.get_state_dict(trainer.model)["lm_head.weight"]
    assert stored[0, 0].item() == pytest.approx(MASTER, abs=1e-7)


def test_lightnings_plugin_keeps_its_options(load):
    assert load("precision").precision == "16-true"
    assert load("lightning strategy").precision_plugin.precision == "16-true"


def test_an_old_pickle_opens_in_a_process_that_has_not_imported_mezzo():
    run_python(f"""
        import io, torch
        data = torch.load("{RELEASED}")["model"]
        assert torch.load(io.BytesIO(data), weights_only=False)(torch.ones(1)).item() == 255 / 256
    """)


def test_new_pickles_name_only_public_modules(current):
    files = map(io.BytesIO, current.values())
    names = {
        n for file in files for n in torch.serialization.get_unsafe_globals_in_checkpoint(file)
    }
    modules = {name.rpartition(".")[0] for name in names if name.startswith("mezzo")}
    assert "mezzo.pickling" in modules
    assert [module for module in modules if "._" in module] == []


def test_a_fabric_module_can_be_pickled():
    fabric = lightning.Fabric(accelerator="cpu", plugins=mezzo.lightning.Precision())
    module = unpickled(picklables.pickled(fabric.setup(picklables.layer())))
    assert masters(module) == pytest.approx([MASTER], abs=1e-7)
    assert module(torch.ones(1)).item() == 255 / 256


def test_the_modules_that_a_pickle_names_are_imported_already():
    """cloudpickle, which Ray and joblib use, would otherwise try to pickle the classes whole."""
    run_python("""
        import sys, torch, mezzo
        model = mezzo.initialize(torch.nn.Linear(1, 1))
        assert type(model.forward).__module__ in sys.modules
    """)
