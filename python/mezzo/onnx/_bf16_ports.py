"""Gives a session's `run` the arrays of bf16 that ONNX Runtime has no NumPy type for."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from mezzo.onnx import _provider

_BF16 = "tensor(bfloat16)"
_BF16_CODE = 16  # onnx.TensorProto.BFLOAT16


def equip(session: Any) -> None:
    """Changes the session's class if it has a bf16 input or output."""
    if any(port.type == _BF16 for port in [*_inputs(session), *session.get_outputs()]):
        session.__class__ = _subclass_of(session.__class__)
        session._input_types = {port.name: port.type for port in _inputs(session)}
        session._output_types = {port.name: port.type for port in session.get_outputs()}


def _inputs(session: Any) -> list[Any]:
    return [*session.get_inputs(), *session.get_overridable_initializers()]


@functools.cache
def _subclass_of(base: Any) -> type:
    class Bf16Session(base):  # type: ignore[misc]
        """A session whose `run` takes and returns arrays of `ml_dtypes.bfloat16`."""

        def run(
            self,
            output_names: Sequence[str] | None,
            input_feed: Mapping[str, Any],
            run_options: Any = None,
        ) -> Any:
            outputs = {name: self._output_types.get(name) for name in output_names or ()}
            outputs = outputs or self._output_types
            # Only `run` takes any input, and only `run_with_ort_values` returns bf16.
            plain = _BF16 not in outputs.values()
            feed = {
                name: _to_value(name, value, self._input_types.get(name))
                if not plain or self._input_types.get(name) == _BF16
                else value
                for name, value in input_feed.items()
                if value is not None
            }
            if plain:
                return super().run(output_names, feed, run_options)
            results = self.run_with_ort_values(output_names, feed, run_options)
            fed = {value.data_ptr() for value in feed.values() if value.is_tensor()}
            return [_to_array(result, fed) for result in results]

    return Bf16Session


def _to_value(name: str, value: Any, port: str | None) -> Any:
    """The result keeps the array alive, and shares its memory if that is contiguous."""
    import numpy as np

    value_type = _provider.runtime().OrtValue
    if isinstance(value, value_type):
        return value
    element = (port or "").removeprefix("optional(").removeprefix("tensor(").rstrip(")")
    if element == "string" or "(" in element:
        raise TypeError(
            f'the input "{name}" is a {port}, which ONNX Runtime cannot take from Python in a run '
            "that returns bf16; keep the outputs in fp32, with keep_io_types"
        )
    # As in the runtime, lists take the input's type, and an array must have it.
    dtype = {"float": np.float32, "bfloat16": _bfloat16()}.get(element, element or None)
    array = np.asarray(value, None if hasattr(value, "dtype") else dtype, order="C")
    if array.dtype == _bfloat16():
        return value_type.ortvalue_from_numpy_with_onnx_type(array.view(np.uint16), _BF16_CODE)
    return value_type.ortvalue_from_numpy(array)


def _to_array(value: Any, fed: set[int]) -> Any:
    import numpy as np

    if not value.has_value():
        return None
    if not value.is_tensor():
        raise TypeError(
            "ONNX Runtime cannot return a sequence or a map to Python together with bf16; ask for "
            "those outputs in a run of their own"
        )
    if value.data_type() != _BF16:
        array = value.numpy()
    elif 0 in value.shape():
        array = np.empty(value.shape(), _bfloat16())
    else:
        array = np.asarray(_Memory(value)).view(_bfloat16())
    # An output that is also an input comes back as the caller's own memory.
    return array.copy() if value.data_ptr() in fed else array


class _Memory:
    """Shows NumPy a bf16 tensor as integers. The array keeps this, and so the tensor, alive."""

    def __init__(self, value: Any) -> None:
        self._value = value
        self.__array_interface__ = {
            "version": 3,
            "typestr": "=u2",
            "shape": tuple(value.shape()),
            "data": (value.data_ptr(), False),
        }


@functools.cache
def _bfloat16() -> Any:
    try:
        import ml_dtypes
    except ModuleNotFoundError as error:
        raise ImportError("arrays of bf16 need ml_dtypes: pip install ml_dtypes") from error
    return ml_dtypes.bfloat16
