"""mezzo.Policy. The reader of the file format has its own tests, in C++."""

import copy
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import mezzo
from mezzo import _core
from toys import FIXTURES, run_python


def class_of(policy, op, dtype="bf16", scope=""):
    return policy.explain(op, dtype, scope=scope).split(": ")[1].split(",")[0]


def aten_schemas():
    overloads = set(torch._C._dispatch_get_all_op_names())
    return [
        schema
        for schema in torch._C._jit_get_all_schemas()
        if schema.name.startswith("aten::")
        and f"{schema.name}.{schema.overload_name}".rstrip(".") in overloads
    ]


def aten_ops_that_take_tensors():
    return {
        schema.name if schema.name.endswith("__") else schema.name.removesuffix("_")
        for schema in aten_schemas()
        if any("Tensor" in str(argument.type) for argument in schema.arguments)
    }


# Between torch 2.11 and 2.16.
ADDED = {"_flash_attention_forward_no_dropout_inplace", "_foreach_clone", "_foreach_mm"}
ADDED |= {"_philox_key_fold_in", "_philox_key_split", "_philox_normal", "_philox_uniform"}
ADDED |= {"_upsample_lanczos2d_aa", "_upsample_lanczos2d_aa_backward"}
ADDED |= {"dim", "get_device", "is_contiguous", "numel", "storage_offset"}
ADDED |= {"_cudnn_attention_forward_no_dropout_inplace", "_philox_randint", "_quantize_tensor"}
ADDED |= {"_quantize_tensor_dual", "_scaled_addmm", "_upsample_inter_area2d"}
ADDED |= {"linalg_matrix_sqrth", "linalg_polar", "shallow_copy_data"}
REMOVED = {"align_as", "align_tensors", "align_to", "cholesky", "qr", "refine_names", "rename"}


def test_the_table_has_exactly_the_dispatchers_ops():
    table = {name for name in _core.known_ops() if name.startswith("aten::")}
    assert table == aten_ops_that_take_tensors() | {f"aten::{name}" for name in ADDED | REMOVED}


def test_every_op_of_the_dispatcher_has_a_class(dtype):
    policy = mezzo.Policy()
    for op in aten_ops_that_take_tensors():
        assert "in no list" not in policy.explain(op, dtype)


def test_no_op_that_returns_a_view_can_be_cast():
    policy = mezzo.Policy(rules=[{"class": "low"}])
    views = {
        schema.name
        for schema in aten_schemas()
        if any(r.alias_info is not None and not r.alias_info.is_write for r in schema.returns)
    }
    # bf16 has no complex type to be viewed in.
    assert {name for name in views if class_of(policy, name) != "follow"} == {
        "aten::view_as_complex"
    }


def test_arguments_mean_what_the_file_means():
    policy = mezzo.Policy(
        low=["matmul", "conv"],
        fp32=("onnx::Resize", torch.ops.aten.cumsum.default),
        mixed="gelu",
        follow={"mylib::fused"},
        banned=[torch.ops.aten.tan],
        fp16={"fp32": ["sigmoid"]},
        bf16={"fp32": ["exp"]},
        rules=[
            {"scope": "lm_head*", "class": "fp32"},
            {"op": "onnx::Gelu", "when": {"approximate": ["none"]}, "class": "fp32"},
            {"op": "aten::bmm", "class": "low", "accumulate": "low", "output": "fp32"},
        ],
        unknown="error",
    )
    stored = mezzo.Policy.load(FIXTURES / "policy_v1.toml")
    for op in _core.known_ops():
        for place in (("bf16", ""), ("fp16", ""), ("bf16", "lm_head")):
            assert class_of(policy, op, *place) == class_of(stored, op, *place)


@given(
    st.dictionaries(
        st.sampled_from(["matmul", "exp", "aten::cumsum", "onnx::Relu", "mylib::op"]),
        st.sampled_from(["low", "fp32", "mixed", "follow", "banned"]),
    ),
    st.text(st.characters(codec="utf-8")),
)
def test_any_policy_survives_saving_and_pickling(tmp_path_factory, classes, scope):
    lists = {name: [op for op in classes if classes[op] == name] for name in classes.values()}
    policy = mezzo.Policy(**lists, rules=[{"op": "relu", "scope": scope, "output": "fp32"}])
    path = tmp_path_factory.getbasetemp() / "policy.toml"
    policy.save(path)
    for twin in (mezzo.Policy.load(path), pickle.loads(pickle.dumps(policy)), copy.copy(policy)):
        assert twin == policy
        assert all(class_of(twin, op).split()[0] == name for op, name in classes.items())


def test_a_policy_is_immutable():
    with pytest.raises(AttributeError, match="immutable"):
        mezzo.Policy().low = ["exp"]


@pytest.mark.parametrize("name", ["fp16", "FP16", "half", "float16", torch.float16])
def test_types_have_their_usual_names(name):
    assert class_of(mezzo.Policy(), "exp", name) == "fp32"


def test_a_mistake_in_a_file_names_the_file_and_the_line(tmp_path):
    path = tmp_path / "policy.toml"
    path.write_bytes(b'\xef\xbb\xbf# Mine\r\n[half]\r\nfp32 = ["sofmax"]\r\n')
    with pytest.raises(ValueError, match=r'policy\.toml:3: unknown op "sofmax".*"softmax"\?'):
        mezzo.Policy.load(path)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"fp32": ["sofmax"]}, ValueError, 'did you mean "softmax"'),
        ({"low": ["exp"], "fp32": ["exp"]}, ValueError, "keep it in one list"),
        ({"rules": [{"klass": "low"}]}, ValueError, 'did you mean "class"'),
        ({"fp32": [torch.exp]}, TypeError, "takes names"),
    ],
)
def test_a_mistake_in_the_arguments_names_its_cure(arguments, error, message):
    with pytest.raises(error, match=message):
        mezzo.Policy(**arguments)


def test_a_file_that_cannot_be_read_or_written_is_an_os_error(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"absent\.toml"):
        mezzo.Policy.load(tmp_path / "absent.toml")
    (tmp_path / "folder").mkdir()
    with pytest.raises(IsADirectoryError):
        mezzo.Policy().save(tmp_path / "folder")
    assert [path.name for path in tmp_path.iterdir()] == ["folder"]


def test_a_policy_needs_no_torch(tmp_path):
    code = """
        import sys, mezzo
        print(mezzo.Policy(fp32=["gelu"]).explain("gelu", "fp16"), "torch" in sys.modules)
    """
    printed = run_python(code, tmp_path).stdout
    assert printed == 'gelu: fp32, because "gelu" is in fp32 (policy) False\n'


def test_explain_says_where_low_accumulation_is_used():
    policy = mezzo.Policy(rules=[{"op": "matmul", "accumulate": "low"}])
    assert "holds for cuBLAS" in policy.explain("aten::mm", "fp16")
    assert '"low" is unused' in policy.explain("aten::mm", "bf16")
    assert "holds on the targets that sum in 16 bits" in policy.explain("onnx::MatMul", "fp16")
