"""Converts a file to fp16 with a peer, and prints what that cost beyond the imports, as JSON.

For modelopt, which has a process of its own, the time includes the imports.
"""

import argparse
import json
import resource
import subprocess
import sys
import time
import warnings
from pathlib import Path

import onnx
import onnxconverter_common.float16
import onnxruntime.transformers.float16

from benchmarks.convert.onnx_packages import venv_python

IN_PROCESS = {
    "onnxconverter-common": onnxconverter_common.float16.convert_float_to_float16,
    "onnxruntime": onnxruntime.transformers.float16.convert_float_to_float16,
}
PEERS = [*IN_PROCESS, "modelopt"]
# What AutoCast imports on a CPU, besides the environment's torch and onnxruntime.
MODELOPT_DEPENDENCIES = [
    "cppimport",
    "lief",
    "nvidia-ml-py",
    "onnx~=1.21.0",
    "onnx-graphsurgeon>=0.6.1",
    "onnxslim>=0.1.78",
    "polygraphy>=0.53.4",
]


def _autocast(*files):
    python = venv_python("nvidia-modelopt", "0.49.0", MODELOPT_DEPENDENCIES)
    script = Path(__file__).with_name("onnx_autocast.py")
    subprocess.run([python, script, *filter(None, files)], stdout=sys.stderr, check=True)


def convert(peer, source, destination, infer_shapes=True, sample=None):
    """Inputs and outputs keep their types.

    ModelOpt's AutoCast always infers shapes. It alone calibrates: on the sample, an .npz file, or
    else on random inputs.
    """
    if peer == "modelopt":
        _autocast(source, destination, sample)
        return
    with warnings.catch_warnings(action="ignore"):  # One for each weight that is clamped.
        model = IN_PROCESS[peer](
            onnx.load(source), keep_io_types=True, disable_shape_infer=not infer_shapes
        )
    onnx.save(model, destination)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", choices=PEERS)
    parser.add_argument("source")
    parser.add_argument("destination")
    parser.add_argument("--no-inference", action="store_true")
    parser.add_argument("--sample", help="an .npz file for modelopt to calibrate on")
    arguments = parser.parse_args()
    imports = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    start = time.perf_counter()
    files = arguments.source, arguments.destination
    convert(arguments.peer, *files, not arguments.no_inference, arguments.sample)
    print(json.dumps({"seconds": time.perf_counter() - start, "import_bytes": imports}))


if __name__ == "__main__":
    main()
