"""A session that saves what it is fed."""

import io
import threading
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from mezzo import _onnx
from mezzo.onnx._arguments import is_sequence


class Recorder:
    """Stands in for an `onnxruntime.InferenceSession`."""

    def __init__(self, session: Any, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._session = session
        self._folder = folder
        self._lock = threading.Lock()
        self._saved = 0

    def __getattr__(self, name: str) -> Any:
        if name == "_session":  # As while it is copied.
            raise AttributeError(name)
        if name in ("io_binding", "run_with_iobinding"):
            raise AttributeError(
                "bound inputs cannot be recorded; call run, or give optimum use_io_binding=False"
            )
        return getattr(self._session, name)

    def run(self, output_names: Any, input_feed: Mapping[str, Any], run_options: Any = None) -> Any:
        results = self._session.run(output_names, input_feed, run_options)
        self._save(input_feed)
        return results

    def run_with_ort_values(
        self, output_names: Any, input_dict_ort_values: Mapping[str, Any], run_options: Any = None
    ) -> Any:
        results = self._session.run_with_ort_values(
            output_names, input_dict_ort_values, run_options
        )
        self._save(input_dict_ort_values)
        return results

    def run_async(
        self, output_names: Any, input_feed: Mapping[str, Any], *arguments: Any, **options: Any
    ) -> Any:
        self._save(input_feed)
        return self._session.run_async(output_names, input_feed, *arguments, **options)

    def _save(self, feed: Mapping[str, Any]) -> None:
        import numpy as np

        # numpy.savez would take an input called "file" for its own argument.
        contents = io.BytesIO()
        with zipfile.ZipFile(contents, "w") as archive:
            for name, value in _tensors(feed):
                array = np.asarray(value.numpy() if hasattr(value, "numpy") else value)
                with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                    np.save(entry, array.astype(str) if array.dtype == object else array)
        with self._lock:
            while (path := self._folder / f"{self._saved:05}.npz").exists():
                self._saved += 1
            _onnx.write_file(path, contents.getvalue())


def _tensors(feed: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in feed.items():
        if is_sequence(value):
            yield from ((f"{name}/{index}", part) for index, part in enumerate(value))
        elif value is not None:
            yield name, value
