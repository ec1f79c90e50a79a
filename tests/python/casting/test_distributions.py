"""`rsample` of every distribution that has one, on 16-bit parameters, against fp32."""

import inspect

import pytest
import torch
from torch import distributions

import mezzo
from toys import relative_error

pytestmark = pytest.mark.usefixtures("device")

SAMPLERS = [
    name
    for name, each in vars(distributions).items()
    if isinstance(each, type) and issubclass(each, distributions.Distribution) and each.has_rsample
]
# From three vectors of positive numbers. Any other takes one for each argument that it requires.
ARGUMENTS = {
    "ContinuousBernoulli": lambda a, b, c: (None, a - 2),
    "GeneralizedPareto": lambda a, b, c: (a, b, c / 32),
    "Independent": lambda a, b, c: (distributions.Normal(a, b), 1),
    "LowRankMultivariateNormal": lambda a, b, c: (a, b[:, None], c),
    "MultivariateNormal": lambda a, b, c: (a, b.diag()),
    "OneHotCategoricalStraightThrough": lambda a, b, c: (None, a),
    "RelaxedBernoulli": lambda a, b, c: (b[0], None, a),
    "RelaxedOneHotCategorical": lambda a, b, c: (b[0], None, a),
    "StudentT": lambda a, b, c: (a, b, c / 4),  # Around 0, its mean would be mere noise.
    "TransformedDistribution": lambda a, b, c: (
        distributions.Normal(a, b),
        distributions.TanhTransform(),
    ),
    "Wishart": lambda a, b, c: (c[0], (a / 8).diag()),
}


def distribution(name, *vectors):
    make = getattr(distributions, name)
    if name in ARGUMENTS:
        return make(*ARGUMENTS[name](*vectors))
    required = [p for p in inspect.signature(make).parameters.values() if p.default is p.empty]
    return make(*vectors[: len(required)])


def draw(name, values, count, region):
    torch.manual_seed(0)
    # Wishart's second tries cannot be differentiated, in fp32 either.
    options = {"max_try_correction": 0} if name == "Wishart" else {}
    with region:
        return distribution(name, *values.requires_grad_()).rsample((count,), **options)


# torch's own check of a Wishart sample warns of the regular ones, in fp32 too.
@pytest.mark.filterwarnings("ignore:Singular sample detected")
@pytest.mark.parametrize("name", SAMPLERS)
def test_thousands_of_draws_have_fp32s_mean_and_gradient(name, dtype):
    def outcome(values, region):
        # Bounded, since some have no mean, and uneven, since some sum to 1.
        means = (draw(name, values, 8000, region).float() / 8).atan().mean(0)
        loss = (means * 4.0 ** torch.arange(means.size(-1))).sum()
        return means, torch.autograd.grad(loss * 64, values)[0]

    values = torch.tensor([[2.5, 3, 3.5], [4, 5, 6], [7, 8, 9]])
    actual = outcome(values.to(dtype), mezzo.autocast(dtype))
    # The draws themselves may depend on the type.
    assert max(map(relative_error, actual, outcome(values, torch.enable_grad()))) < 0.1


@pytest.mark.parametrize(
    "name", ["ContinuousBernoulli", "GeneralizedPareto", "Kumaraswamy", "Laplace", "Uniform"]
)
def test_uniform_noise_has_more_values_than_16_bits_can_hold(name, dtype):
    values = torch.tensor([[3], [4], [5]], dtype=dtype)
    assert draw(name, values, 20_000, mezzo.autocast(dtype)).unique().numel() > 19_000


def test_a_lopsided_beta_has_fp32s_gradient(dtype):
    def gradient(values, region):
        return torch.autograd.grad(draw("Beta", values, 100, region).sum() * 64, values)[0]

    values = torch.tensor([4096, 0.75])
    actual = gradient(values.to(dtype), mezzo.autocast(dtype))
    assert relative_error(actual, gradient(values, torch.enable_grad())) < torch.finfo(dtype).eps


def test_a_distribution_is_left_as_it_is_and_outside_a_region_draws_in_its_own_type(dtype):
    uniform = distributions.Uniform(*torch.tensor([0, 1], dtype=dtype))
    with mezzo.autocast(dtype):
        assert uniform.rsample().dtype == torch.float32
    assert uniform.rsample().dtype == dtype
