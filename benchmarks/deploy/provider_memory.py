"""How resident memory grows over random shapes, with mezzo's provider and in fp32 ONNX Runtime.

Growth counts from after one run at the largest shape, so it is what a runtime keeps for each shape
and not what the largest one needs. Each runtime has a process of its own, and sees the same shapes.
"""

import argparse
import random

from benchmarks.common.turns import Remote
from benchmarks.deploy.provider_cases import CASES, sample, tokens
from benchmarks.deploy.provider_runtimes import converted, describe, import_runtime, load, megabytes

MOST_TOKENS = 256
WIDEST = 320
# A limit on the tokens gives many shapes that are all quick. One long sequence is the largest of
# them, because attention grows with the square of the length. The largest shape comes last.
SHAPES = {
    "minilm": [
        (batch, length)
        for batch in range(32, 0, -1)
        for length in range(1, MOST_TOKENS // batch + 1)
    ],
    "ocr-recogniser": [(width,) for width in range(16, WIDEST + 1)],
}


def feeder(name):
    """A function from one of the model's shapes to a feed."""
    if name == "minilm":
        return lambda batch, length: tokens(name, batch, length)
    line = sample(name)["x"]
    return lambda width: {"x": line[..., :width].copy()}


class Subject:
    def __init__(self, kind, path, name):
        self.feed = feeder(name)
        largest = self.feed(*SHAPES[name][-1])
        import_runtime(kind)
        before = megabytes()
        self.run = load(kind, path)
        self.run(largest)
        self.start = megabytes()
        self.at_largest = self.start - before

    def sweep(self, shapes):
        """In MB: what the largest shape needed, the growth at the end, and the most growth."""
        growth = []
        for shape in shapes:
            self.run(self.feed(*shape))
            growth.append(megabytes() - self.start)
        return self.at_largest, growth[-1], max(growth)


def compare(name, count):
    shapes = random.Random(0).choices(SHAPES[name], k=count)
    original = CASES[name].path()
    with converted(original) as narrow:
        for kind, path in {"fp32": original, "mezzo": narrow}.items():
            remote = Remote(Subject, kind, path, name)
            remote.wait()
            sizes = [str(round(size)) for size in remote.call("sweep", shapes)]
            remote.close()
            cells = [name, f"{count} ({len(set(shapes))})", kind, *sizes]
            print(f"| {' | '.join(cells)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help=f"any of {', '.join(SHAPES)}")
    parser.add_argument("--shapes", type=int, default=4000)
    arguments = parser.parse_args()
    if unknown := set(arguments.models) - set(SHAPES):
        parser.error(f"unknown models: {', '.join(sorted(unknown))}")
    print(describe("onnxruntime"), end="\n\n")
    print("| model | shapes (distinct) | runtime | MB: at the largest | growth | most growth |")
    print("|---" * 6 + "|")
    for name in arguments.models or SHAPES:
        compare(name, arguments.shapes)


if __name__ == "__main__":
    main()
