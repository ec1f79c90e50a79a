"""ONNX Runtime's WebGPU provider, reached with no help from mezzo."""

import functools

import onnx
import onnxruntime
import onnxruntime_ep_webgpu


@functools.cache
def _device():
    library = onnxruntime_ep_webgpu.get_library_path()
    onnxruntime.register_execution_provider_library("webgpu", library)
    name = onnxruntime_ep_webgpu.get_ep_name()
    return next(device for device in onnxruntime.get_ep_devices() if device.ep_name == name)


def on_webgpu(model):
    options = onnxruntime.SessionOptions()
    options.add_provider_for_devices([_device()], {})
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    return onnxruntime.InferenceSession(source, options, enable_fallback=False)
