import hypothesis
import pytest
import torch

from mezzo._extension import native

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _seeded_and_tidy():
    torch.manual_seed(0)
    yield
    assert not torch.is_autocast_enabled("cpu"), "a region was left on"


@pytest.fixture(params=[torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
def dtype(request):
    return request.param


@pytest.fixture
def widened():
    native.force_widening(True)
    yield
    native.force_widening(None)


@pytest.fixture(params=["widened", "native"])
def route(request):
    """Both kinds of CPU, on either: PyTorch's own 16-bit kernels run anywhere, if slowly."""
    native.force_widening(request.param == "widened")
    yield request.param
    native.force_widening(None)
