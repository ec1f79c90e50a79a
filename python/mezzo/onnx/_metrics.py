"""Turns the argument `metric` into the extension's metrics."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from mezzo import _onnx

Function: TypeAlias = Callable[[Any, Any], float]
MetricLike: TypeAlias = str | Function | Sequence[str] | Mapping[str, str | Function] | None
_Outputs: TypeAlias = dict[str, list[_onnx.Array]]

_ROUNDING = 1e-3  # One minus a similarity may come out just below zero.


def metrics_of(metric: MetricLike) -> list[_onnx.Metric]:
    if metric is None:
        return []
    if isinstance(metric, str):
        return [_onnx.Metric(metric)]
    if callable(metric):
        return [_own("", metric, metric)]
    if isinstance(metric, Mapping):
        return [_for_output(output, each) for output, each in metric.items()]
    if isinstance(metric, list | tuple):
        return [one for each in metric for one in metrics_of(each)]
    raise TypeError(
        "metric is a name, a dict from outputs to names, or a function of the expected and the "
        f"actual outputs, but got {metric!r}"
    )


def _for_output(output: str, metric: str | Function) -> _onnx.Metric:
    if not callable(metric):
        return _onnx.Metric(f"{output}={metric}")

    def worst(expected: dict[str, Any], actual: dict[str, Any]) -> float:
        import numpy as np

        return float(np.max([_as_error(metric(expected[name], actual[name])) for name in expected]))

    return _own(output, metric, worst)


def _own(outputs: str, named: object, function: Function) -> _onnx.Metric:
    def measure(expected: _Outputs, actual: _Outputs) -> float:
        return _as_error(function(_as_arrays(expected), _as_arrays(actual)))

    name = getattr(named, "__name__", "")
    return _onnx.Metric(name if name.isidentifier() else "", outputs, measure)


def _as_error(value: Any) -> float:
    """False and a negated score would both pass any tolerance."""
    try:
        error = float(value)
    except (TypeError, ValueError):
        raise TypeError(f"a metric returns one number, but got {value!r}") from None
    is_verdict = isinstance(value, bool) or str(getattr(value, "dtype", "")).endswith("bool")
    if is_verdict or error < -_ROUNDING:
        raise ValueError(
            f"a metric returns an error, which is 0 for equal outputs and grows as they differ, "
            f"but got {value!r}"
        )
    return error


def _as_arrays(outputs: _Outputs) -> dict[str, Any]:
    return {
        name: _as_array(parts[0]) if len(parts) == 1 else list(map(_as_array, parts))
        for name, parts in outputs.items()
    }


def _as_array(array: _onnx.Array) -> Any:
    from onnx import TensorProto, numpy_helper

    tensor = TensorProto(data_type=array.type, dims=array.shape, string_data=array.strings)
    if array.data:
        tensor.raw_data = array.data
    return numpy_helper.to_array(tensor).copy()
