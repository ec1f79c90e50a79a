"""Whether a converted file can be used. A process of its own finds out, as a bad one can crash."""

import subprocess
import sys

SOUND = "sound"
UNOPTIMIZED = "loads only with graph optimizations off"
USABLE = {SOUND, UNOPTIMIZED}


def verdict(converter, path):
    """SOUND, UNOPTIMIZED, "invalid" or "does not load". The cause goes to stderr."""
    result = subprocess.run(
        [sys.executable, __file__, converter, path], capture_output=True, text=True
    )
    if result.returncode:
        cause = result.stderr.strip().rpartition("\n")[2][:300] or f"status {result.returncode}"
        print(f"{converter}: {cause}", file=sys.stderr)
    return result.stdout.splitlines()[-1]


def _examine(converter, path):
    """Before each test, prints the verdict for a file that fails it."""
    # Imported here, so that callers stay small.
    import onnx
    import onnxruntime
    from onnxruntime.transformers.onnx_model import OnnxModel

    print("invalid", flush=True)
    if converter == "onnxruntime":  # It appends its casts, and sorts when OnnxModel saves.
        model = onnx.load(path)
        OnnxModel(model).topological_sort()
        onnx.save(model, path)
    onnx.checker.check_model(path, full_check=True)
    levels = onnxruntime.GraphOptimizationLevel
    options = onnxruntime.SessionOptions()
    for failure, level in [
        ("does not load", levels.ORT_DISABLE_ALL),
        (UNOPTIMIZED, levels.ORT_ENABLE_ALL),
    ]:
        print(failure, flush=True)
        options.graph_optimization_level = level
        onnxruntime.InferenceSession(path, options)
    print(SOUND)


if __name__ == "__main__":
    _examine(*sys.argv[1:])
