"""Converts a file to fp16 with a peer, and prints what that cost beyond the imports, as JSON."""

import argparse
import json
import resource
import time
import warnings

import onnx
import onnxconverter_common.float16
import onnxruntime.transformers.float16

PEERS = {
    "onnxconverter-common": onnxconverter_common.float16.convert_float_to_float16,
    "onnxruntime": onnxruntime.transformers.float16.convert_float_to_float16,
}


def convert(peer, source, destination, infer_shapes=True):
    with warnings.catch_warnings(action="ignore"):  # One for each weight that is clamped.
        model = PEERS[peer](
            onnx.load(source), keep_io_types=True, disable_shape_infer=not infer_shapes
        )
    onnx.save(model, destination)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", choices=PEERS)
    parser.add_argument("source")
    parser.add_argument("destination")
    parser.add_argument("--no-inference", action="store_true")
    arguments = parser.parse_args()
    imports = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    start = time.perf_counter()
    convert(arguments.peer, arguments.source, arguments.destination, not arguments.no_inference)
    print(json.dumps({"seconds": time.perf_counter() - start, "import_bytes": imports}))


if __name__ == "__main__":
    main()
