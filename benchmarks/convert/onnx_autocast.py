"""Runs in ModelOpt's venv: `onnx_autocast.py SOURCE DESTINATION [SAMPLE.npz]`."""

import shutil
import sys
import tempfile

import onnx
from modelopt.onnx.autocast import convert_to_mixed_precision


def main(source, destination, sample=None):
    with tempfile.TemporaryDirectory() as folder:
        if sample:  # AutoCast cuts a lone file into batches, but takes those in a folder whole.
            shutil.copy(sample, folder)
        model = convert_to_mixed_precision(
            source, "fp16", keep_io_types=True, calibration_data=folder if sample else None
        )
    onnx.save(model, destination)


if __name__ == "__main__":
    main(*sys.argv[1:])
