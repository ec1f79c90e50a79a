import sys

import hypothesis
import pytest
import torch

from mezzo._extension import native

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--device",
        choices=["cpu", "cuda"],
        help="run only the tests that take a device, on this one",
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "only_on(device): the test has no meaning on the other one")
    config.addinivalue_line("markers", "slow: `make test-full` runs it, and `make test` does not")
    config.addinivalue_line("markers", "not_simulated: it needs what the simulated GPU lacks")


def pytest_ignore_collect(collection_path, config):
    """Without importing the file, which may need parts that were not built."""
    if not config.getoption("--device") or not collection_path.match("test_*.py"):
        return None
    return 'usefixtures("device")' not in collection_path.read_text() or None


def pytest_generate_tests(metafunc):
    if "device" in metafunc.fixturenames:
        chosen = metafunc.config.getoption("--device")
        present = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
        metafunc.parametrize("device", [chosen] if chosen else present, indirect=True)


def _applies(item, config):
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    device = parameters.get("device")
    if device is None:
        return not config.getoption("--device")
    if "simulated_cuda" in sys.modules:
        if item.get_closest_marker("not_simulated"):
            return False
    elif "simulator" in item.fixturenames:
        return False
    if device == "cuda" and parameters.get("route") == "widened":  # A GPU has one route.
        return False
    return all(mark.args == (device,) for mark in item.iter_markers("only_on"))


def pytest_collection_modifyitems(config, items):
    config.hook.pytest_deselected(items=[item for item in items if not _applies(item, config)])
    items[:] = [item for item in items if _applies(item, config)]


@pytest.fixture(scope="session")
def _strict_simulator():
    if simulated := sys.modules.get("simulated_cuda"):
        simulated.refuse_missing_types()


@pytest.fixture
def device(request, _strict_simulator):
    """Where the test's tensors are made. fp32 is the oracle, so it keeps all its digits."""
    if request.param == "cpu":
        yield "cpu"
        return
    cudnn = torch.backends.cudnn
    with (
        torch.device("cuda"),
        cudnn.flags(cudnn.is_available(), deterministic=True, allow_tf32=False),
    ):
        yield "cuda"


@pytest.fixture
def simulator():
    """The simulated GPU, which counts launches and waits. See tests/simulator."""
    return sys.modules["simulated_cuda"]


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
