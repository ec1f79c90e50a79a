"""Models of one long sum each, with their feeds."""

import numpy as np
import onnx

import mezzo
from graphs import parse, session, with_weights

LOW_SUMS = mezzo.Policy(rules=[{"op": "*", "class": "low", "accumulate": "low"}])


def normal(*shape, mean=0.0, scale=1.0):
    return np.random.default_rng(shape).normal(mean, scale, shape).astype(np.float32)


def model_for(body, x, opset=18, **weights):
    """`body` makes y from x, which has that array's shape."""
    io = f"(float{list(x.shape)} x) => (float[] y)"
    model = with_weights(parse(body, "", io, opset, ["com.microsoft"]), **weights)
    (y,) = session(model).run(None, {"x": x})
    declared = onnx.helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, y.shape)
    model.graph.output[0].CopyFrom(declared)
    return model, {"x": x}


def _product(body, x, w, **more):
    return model_for(body, normal(*x), w=normal(*w), **{k: normal(*v) for k, v in more.items()})


# Each sums more than 1,024 products.
PRODUCTS = {
    "matmul": lambda: _product("y = MatMul(x, w)", (9, 2500), (2500, 33)),
    "batches": lambda: _product("y = MatMul(x, w)", (2, 1, 5, 1500), (3, 1500, 7)),
    "vector": lambda: _product("y = MatMul(x, w)", (70, 1100), (1100,)),
    "gemm": lambda: _product(
        "y = Gemm<transA = 1, alpha = 0.5, beta = 8.0>(x, w, b)", (2048, 9), (2048, 20), b=(20,)
    ),
    "linear": lambda: _product("y = Gemm<transB = 1>(x, w, b)", (8, 5000), (24, 5000), b=(8, 1)),
    "odd linear": lambda: model_for(
        "y = Gemm<transB = 1>(x, w)", abs(normal(4, 3675)), w=abs(normal(8, 3675))
    ),
    "conv": lambda: _product(
        "y = Conv<pads = [1, 0, 2, 1], strides = [2, 1], dilations = [1, 2]>(x, w, b)",
        (2, 130, 7, 9),
        (6, 130, 3, 3),
        b=(6,),
    ),
    "same": lambda: _product(
        'y = Conv<auto_pad = "SAME_LOWER", strides = [2]>(x, w)', (1, 300, 21), (8, 300, 4)
    ),
    "strided": lambda: _product(
        'y = Conv<auto_pad = "SAME_UPPER", strides = [4]>(x, w)', (1, 1100, 24), (8, 1100, 1)
    ),
    "transposed": lambda: _product(
        "y = ConvTranspose<strides = [2, 2], pads = [1, 1, 0, 0]>(x, w, b)",
        (1, 320, 4, 5),
        (320, 4, 4, 4),
        b=(4,),
    ),
}

GROUPED = {
    "groups": lambda: _product("y = Conv<group = 2>(x, w)", (1, 256, 6, 6), (8, 128, 3, 3)),
    "transposed groups": lambda: _product(
        "y = ConvTranspose<group = 2, strides = [2]>(x, w)", (1, 1200, 9), (1200, 4, 4)
    ),
}


def _reduction(op, shape, axes):
    return model_for(f"y = {op}(x, axes)", normal(*shape, mean=1), axes=np.array(axes))


OTHERS = {
    "global pool": lambda: model_for("y = GlobalAveragePool(x)", normal(2, 64, 10, 10, mean=1)),
    "pool": lambda: model_for(
        "y = AveragePool<kernel_shape = [9, 9], pads = [2, 2, 2, 2]>(x)",
        normal(1, 8, 12, 12, mean=1),
    ),
    "sum": lambda: _reduction("ReduceSum", (300, 40, 8), [0, -1]),
    "mean": lambda: _reduction("ReduceMean", (64, 20000), [1]),
    "norm": lambda: _reduction("ReduceL2", (64, 4096), [1]),
    "running": lambda: model_for(
        "y = CumSum<reverse = 1, exclusive = 1>(x, axis)", normal(4, 512, mean=1), axis=np.array(1)
    ),
}
