import itertools

import pytest
import torch

import mezzo

pytestmark = pytest.mark.usefixtures("device")

_libraries = itertools.count()


@pytest.fixture
def library():
    with torch.library._scoped_library(f"custom{next(_libraries)}", "FRAGMENT") as library:
        yield library


def define_spy(library, schema="spy(Tensor x, Tensor[] others) -> Tensor"):
    """An op that notes the types that reach it."""
    seen = []

    def spy(x, others):
        seen.extend(tensor.dtype for tensor in (x, *others))
        return x.clone()

    library.define(schema)
    library.impl("spy", spy, "CompositeExplicitAutograd")
    return getattr(torch.ops, library.ns).spy, seen


@pytest.mark.parametrize(
    ("op_class", "inside", "result"),
    [
        ("low", torch.bfloat16, torch.bfloat16),
        ("fp32", torch.float32, torch.float32),
        ("mixed", torch.float32, torch.bfloat16),
        ("follow", torch.float32, torch.float32),
    ],
)
def test_an_op_of_the_users_can_be_in_any_class(library, op_class, inside, result):
    policy = mezzo.Policy(**{op_class: [f"{library.ns}::spy"]})  # Before the op exists.
    spy, seen = define_spy(library)
    with mezzo.autocast("bf16", policy):
        assert spy(torch.ones(1, dtype=torch.bfloat16), [torch.ones(1)]).dtype == result
    assert seen == [inside, inside]


def test_it_can_be_banned_by_a_glob(library):
    spy, _ = define_spy(library)
    policy = mezzo.Policy(rules=[{"op": f"{library.ns}::*", "class": "banned"}])
    with mezzo.autocast("bf16", policy), pytest.raises(RuntimeError, match="spy is banned"):
        spy(torch.ones(1), [])


def test_what_it_writes_to_is_not_cast(library):
    spy, seen = define_spy(library, "spy(Tensor x, Tensor(a!)[] others) -> Tensor")
    with mezzo.autocast("bf16", mezzo.Policy(low=[spy])):
        spy(torch.ones(1), [torch.ones(1)])
    assert seen == [torch.bfloat16, torch.float32]


def test_gradients_flow_through_its_casts():
    @torch.library.custom_op("custom_autograd::square", mutates_args=())
    def square(x: torch.Tensor) -> torch.Tensor:
        return x @ x

    square.register_autograd(lambda context, gradient: 3 * gradient)
    x = torch.ones(1, 1, requires_grad=True)
    with mezzo.autocast("fp16", mezzo.Policy(low=[square])):
        y = square(x)
    y.backward()
    assert (y.dtype, x.grad.dtype, x.grad.item()) == (torch.float16, torch.float32, 3)


def test_an_op_in_no_list_is_left_alone_as_loudly_as_the_policy_says(library):
    spy, seen = define_spy(library)
    x = torch.ones(1)
    with mezzo.autocast("bf16", mezzo.Policy(unknown="ignore")):
        spy(x, [x.half()])
    assert seen == [torch.float32, torch.float16]
    with mezzo.autocast("bf16"):
        with pytest.warns(UserWarning, match="spy is in no list"):
            spy(x, [])
        spy(x, [])  # Only once: warnings are errors in these tests.
    strict = mezzo.autocast("bf16", mezzo.Policy(unknown="error"))
    with strict, pytest.raises(RuntimeError, match="spy is in no list"):
        spy(x, [])


def test_an_op_that_is_defined_again_gets_its_new_schema(device):
    policy = mezzo.Policy(low=["redefined::op"])
    for schema, args in (("op(int n, Tensor x)", (1,)), ("op(Tensor x)", ())):
        with torch.library._scoped_library("redefined", "FRAGMENT") as library:
            library.define(f"{schema} -> Tensor")
            library.impl("op", lambda *a: a[-1].clone(), device.upper())
            with mezzo.autocast("bf16", policy):
                assert torch.ops.redefined.op(*args, torch.ones(1)).dtype == torch.bfloat16


def test_a_misspelt_op_or_argument_is_pointed_out(library):
    define_spy(library)
    with pytest.warns(UserWarning, match=f'did you mean "{library.ns}::spy"'):
        mezzo.autocast("bf16", mezzo.Policy(low=[f"{library.ns}::spie"]))
    rule = {"op": "gelu", "when": {"aproximate": "tanh"}, "class": "fp32"}
    with pytest.warns(UserWarning, match='did you mean "approximate"'):
        mezzo.autocast("bf16", mezzo.Policy(rules=[rule]))
