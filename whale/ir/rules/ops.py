"""The rules of the ops that forward passes, losses and optimizers use."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from itertools import accumulate
from math import gcd
from operator import mul

from whale.ir.graph import WHOLE, Shape, elements
from whale.ir.rules.table import Call, Describe, Factors, all_but, listed, rule, trailing

ELEMENTWISE = """Abs Acos Acosh Add AddN AddV2 Asin Asinh Atan Atan2 Atanh BitwiseAnd BitwiseOr BitwiseXor Cast Ceil
ClipByValue Cos Cosh Digamma Div DivNoNan Elu Equal Erf Erfc Erfinv Exp Expm1 Floor FloorDiv FloorMod Greater
GreaterEqual Inv IsFinite IsInf IsNan LeakyRelu Less LessEqual Lgamma Log Log1p LogicalAnd LogicalNot LogicalOr Maximum
Minimum Mod Mul MulNoNan Neg NotEqual OnesLike Pow RealDiv Reciprocal Relu Relu6 Rint Round Rsqrt SelectV2 Selu Sigmoid
Sign Sin Sinh Softplus Softsign Sqrt Square SquaredDifference Sub Tan Tanh TruncateDiv Xdivy Xlog1py Xlogy ZerosLike
CheckNumerics LeftShift RightShift Angle ApproximateEqual BesselI0 BesselI0e BesselI1 BesselI1e Betainc Bucketize
Complex ComplexAbs Conj Igamma Igammac Imag Invert Ndtri NextAfter Polygamma PopulationCount Real TruncateMod
Zeta"""


@rule(ELEMENTWISE)
def _elementwise(call: Call) -> Factors:
    rank = len(call.outputs[0])
    inputs = [trailing(shape, rank) for shape in call.inputs]
    return Factors("elementwise", inputs, [range(rank)], flops=elements(call.outputs[0]))


@rule("Select")
def _select(call: Call) -> Factors:
    """Unlike `SelectV2`, it matches a smaller condition with the first dims."""
    dims = range(len(call.outputs[0]))
    return Factors("elementwise", [dims[: len(call.inputs[0])], dims, dims], [dims], flops=elements(call.outputs[0]))


@rule("Bitcast")
def _bitcast(call: Call) -> Factors:
    """Between types of unequal size, the smaller has one more dim."""
    shared = min(len(call.inputs[0]), len(call.outputs[0]))
    before, after = (all_but(len(shape), range(shared, len(shape))) for shape in (call.inputs[0], call.outputs[0]))
    return Factors("view", [before], [after])


@rule("CustomGradient")
def _custom_gradient(call: Call) -> Factors | None:
    if not call.attrs["elementwise"]:
        return None
    rank = len(call.outputs[0])
    return Factors("view", [trailing(shape, rank) for shape in call.inputs], [range(rank)] * len(call.outputs))


@rule("BiasAdd")
def _bias(call: Call) -> Factors:
    dims = range(len(call.outputs[0]))
    channel = 1 if call.attrs["data_format"].startswith("NC") else dims[-1]
    return Factors("elementwise", [dims, [channel]], [dims], flops=elements(call.outputs[0]))


@rule("Reshape ExpandDims Squeeze StopGradient")
def _reshape(call: Call) -> Factors:
    """Two dims that start at the same offset share their major part."""
    source, target = call.inputs[0], call.outputs[0]
    starts = {start: dim for dim, start in enumerate(accumulate(source[:-1], mul, initial=1)) if source}
    before, after = [WHOLE] * len(source), [WHOLE] * len(target)
    for dim, (size, start) in enumerate(zip(target, accumulate(target, mul, initial=1), strict=False)):
        if start in starts and gcd(size, source[starts[start]]) > 1:
            before[starts[start]] = after[dim] = dim
    return Factors("view", [before], [after])


@rule("Transpose")
def _transpose(call: Call) -> Factors:
    return Factors("other", [range(len(call.inputs[0]))], [call.constants[1]])


@rule("BroadcastTo")
def _broadcast(call: Call) -> Factors:
    rank = len(call.outputs[0])
    return Factors("other", [trailing(call.inputs[0], rank)], [range(rank)])


@rule("Fill")
def _fill(call: Call) -> Factors:
    return Factors("other", [], [range(len(call.outputs[0]))])


@rule("Tile")
def _tile(call: Call) -> Factors:
    sizes = zip(call.inputs[0], call.outputs[0], strict=True)
    dims = [dim if before in (1, after) else WHOLE for dim, (before, after) in enumerate(sizes)]
    return Factors("other", [dims], [dims])


@rule("StatelessRandomUniformV2 StatelessRandomNormalV2")
def _random(call: Call) -> Factors | None:
    """The generator can skip to any row, so a device draws only its own."""
    rank = len(call.outputs[0])
    if call.constants[3] not in (1, 3) or call.attrs["dtype"] == "float64":  # Philox, four values a count
        return None
    return Factors("other", [], [all_but(rank, range(1, rank))], flops=elements(call.outputs[0]))


@rule("Sum Mean Max Min Prod All Any ArgMax ArgMin EuclideanNorm")
def _reduction(call: Call) -> Factors:
    rank = len(call.inputs[0])
    axes = sorted({axis % rank for axis in listed(call.constants[1])})
    additive = call.type == "Sum" or (call.type == "Mean" and "float" in call.attrs["T"])
    kept = all_but(rank, axes)
    output = kept if len(call.outputs[0]) == rank else [dim for dim in kept if dim != WHOLE]
    work = elements(call.inputs[0])
    return Factors("reduction", [range(rank) if additive else kept], [output], axes if additive else (), work)


def _along(fixed: Callable[[Call], Iterable[int]], data: slice = slice(0, 1), work: int = 0) -> Describe:
    """Describe an op that acts along some dims, and leaves the others of its `data` inputs alone."""

    def factors(call: Call) -> Factors:
        dims = all_but(len(call.outputs[0]), fixed(call))
        positions = range(len(call.inputs))
        inputs = [dims if position in positions[data] else () for position in positions]
        return Factors("other", inputs, [dims] * len(call.outputs), flops=work * elements(call.outputs[0]))

    return factors


rule("Softmax LogSoftmax")(_along(lambda call: [-1], work=4))
rule("TopKV2")(_along(lambda call: [-1]))
rule("MatrixBandPart")(_along(lambda call: [-2, -1]))
rule("Cumsum Cumprod CumulativeLogsumexp ReverseV2")(_along(lambda call: listed(call.constants[1])))
rule("Roll")(_along(lambda call: listed(call.constants[2])))
rule("ConcatV2")(_along(lambda call: [call.constants[len(call.inputs) - 1]], slice(0, -1)))
rule("Split")(_along(lambda call: [call.constants[0]], slice(1, 2)))
rule("SplitV")(_along(lambda call: [call.constants[2]]))
rule("Pad PadV2 MirrorPad")(_along(lambda call: [dim for dim, pair in enumerate(call.constants[1]) if any(pair)]))


def _stacked(inner: int, data: int = 1) -> Describe:
    """Describe an op on a stack of vectors, matrices or images, which are the last `inner` dims of its first input.

    Its first `data` inputs are such stacks, and the rest are settings.
    """

    def factors(call: Call) -> Factors | None:
        stack = call.inputs[0][: max(len(call.inputs[0]) - inner, 0)]
        if any(shape[: len(stack)] != stack for shape in call.inputs[:data]):  # one is broadcast
            return None

        def dims(shape: Shape) -> list[int]:
            """An output that was not asked for, such as the vectors of an `Svd`, is empty."""
            return all_but(len(shape), range(len(stack), len(shape))) if shape[: len(stack)] == stack else []

        inputs, outputs = list(map(dims, call.inputs[:data])), list(map(dims, call.outputs))
        return Factors("other", inputs, outputs, flops=elements(call.inputs[0]))

    return factors


rule("FFT IFFT RFFT IRFFT AdjustHue AdjustSaturation NthElement")(_stacked(1))
rule("Cross LowerBound UpperBound")(_stacked(1, data=2))
rule("FFT2D IFFT2D RFFT2D IRFFT2D MatrixDiagPartV3")(_stacked(2))
rule("Cholesky LogMatrixDeterminant Lu MatrixDeterminant MatrixInverse Qr SelfAdjointEigV2 Svd")(_stacked(2))
rule("MatrixSolve MatrixTriangularSolve MatrixSetDiagV3")(_stacked(2, data=2))
rule("FFT3D IFFT3D RFFT3D IRFFT3D AdjustContrastv2 Dilation2D")(_stacked(3))


@rule("MatrixDiagV3")
def _diagonal(call: Call) -> Factors:
    stack = len(call.outputs[0]) - 2
    before, after = (all_but(len(shape), range(stack, len(shape))) for shape in (call.inputs[0], call.outputs[0]))
    return Factors("other", [before], [after])


@rule("ReverseSequence")
def _reverse_sequence(call: Call) -> Factors:
    dims = all_but(len(call.inputs[0]), [call.attrs["seq_dim"]])
    return Factors("other", [dims, [dims[call.attrs["batch_dim"]]]], [dims])


@rule("Pack Unpack OneHot")
def _new_dim(call: Call) -> Factors:
    stacked = call.inputs[0] if call.type == "Unpack" else call.outputs[0]
    large = all_but(len(stacked), [call.attrs["axis"]])
    small = [dim for dim in large if dim != WHOLE]
    if call.type == "Unpack":
        return Factors("other", [large], [small] * len(call.outputs))
    return Factors("other", [small] * (len(call.inputs) if call.type == "Pack" else 1), [large])


@rule("Slice")
def _slice(call: Call) -> Factors:
    sizes = zip(call.inputs[0], call.outputs[0], strict=True)
    dims = [dim if before == after else WHOLE for dim, (before, after) in enumerate(sizes)]
    return Factors("lookup", [dims], [dims])


@rule("StridedSlice")
def _strided_slice(call: Call) -> Factors:
    """A dim that is taken whole and in order can be split: the bounds clamp to any shard of it."""
    source, target, strides = call.inputs[0], call.outputs[0], call.constants[3]
    before, after = [WHOLE] * len(source), [WHOLE] * len(target)
    new, ellipsis, shrink = (call.attrs[f"{mask}_mask"] for mask in ("new_axis", "ellipsis", "shrink_axis"))
    steps: list[tuple[int, int, int]] = []  # dims taken from the input, dims given to the output, stride
    for position, stride in enumerate(strides):
        bit = 1 << position
        if ellipsis & bit:
            steps += [(1, 1, 1)] * (len(source) - len(strides) + 1 + new.bit_count())
        else:
            steps.append((0, 1, 0) if new & bit else (1, 0, 0) if shrink & bit else (1, 1, stride))
    steps += [(1, 1, 1)] * (len(source) - sum(taken for taken, _, _ in steps))
    dim = out = 0
    for taken, given, stride in steps:
        if stride == 1 and source[dim] == target[out]:
            before[dim] = after[out] = dim
        dim, out = dim + taken, out + given
    return Factors("lookup", [before], [after])


@rule("GatherV2")
def _gather(call: Call) -> Factors:
    """Splitting a table's rows leaves partial sums: each device looks up the rows that it has, and zeros otherwise."""
    rank, shared = len(call.inputs[0]), call.attrs["batch_dims"]
    axis = call.constants[2] % rank
    shared += len(call.inputs[1]) if shared < 0 else 0
    own = list(range(rank, rank + len(call.inputs[1]) - shared))
    output = [*range(axis), *own, *range(axis + 1, rank)]
    indices = [*range(shared), *own]
    if axis == 0 and "float" in call.attrs["Tparams"]:
        return Factors("lookup", [range(rank), indices], [output], [0])
    return Factors("lookup", [all_but(rank, [axis]), indices], [output])


@rule("GatherNd")
def _gather_nd(call: Call) -> Factors:
    *leading, depth = call.inputs[1]
    output = range(len(call.outputs[0]))
    table = [*[WHOLE] * depth, *output[len(leading) :]]
    return Factors("lookup", [table, [*output[: len(leading)], WHOLE]], [output])


@rule("UnsortedSegmentSum")
def _segment_sum(call: Call) -> Factors:
    dims, id_rank = range(len(call.inputs[0])), len(call.inputs[1])
    output = [len(dims), *dims[id_rank:]]
    return Factors("other", [dims, dims[:id_rank]], [output], dims[:id_rank], elements(call.inputs[0]))


@rule("ScatterNd")
def _scatter(call: Call) -> Factors | None:
    """It adds up the updates of equal indices, so splitting the updates leaves partial sums."""
    if len(call.inputs[0]) < 2 or call.attrs["T"] in ("bool", "string"):
        return None
    *leading, depth = call.inputs[0]
    updates, rows = range(len(call.inputs[1])), range(len(leading))
    output = [*[WHOLE] * depth, *updates[len(leading) :]]
    return Factors("other", [[*rows, WHOLE], updates], [output], rows, elements(call.inputs[1]))


@rule("DenseBincount")
def _bincount(call: Call) -> Factors | None:
    """Of a matrix, it counts each row apart. Without weights, that input is empty."""
    if len(call.inputs[0]) != 2:
        return None
    weights = [0, WHOLE] if call.inputs[2] == call.inputs[0] else []
    return Factors("other", [[0, WHOLE], (), weights], [[0, WHOLE]], flops=elements(call.inputs[0]))


@rule("InTopKV2")
def _in_top_k(call: Call) -> Factors:
    return Factors("reduction", [[0, WHOLE], [0]], [[0]], flops=elements(call.inputs[0]))


@rule("SparseSoftmaxCrossEntropyWithLogits SoftmaxCrossEntropyWithLogits")
def _cross_entropy(call: Call) -> Factors:
    """Splitting the classes leaves partial losses, after the devices exchange each row's maximum and sum."""
    labels = range(len(call.inputs[1]))
    return Factors("reduction", [[0, 1], labels], [[0], [0, 1]], [1], 5 * elements(call.inputs[0]))


@rule("DenseCTCLoss")
def _ctc(call: Call) -> Factors:
    """Its scores, and their gradient, are by time step, sample and class. Two passes weigh every pair of states."""
    (steps, samples, classes), states = call.inputs[0], 2 * (call.inputs[1][1] + 1)
    flops = 8 * steps * samples * states * (states + classes // 2)
    scores = [WHOLE, 0, WHOLE]
    return Factors("other", [scores, [0, WHOLE], [0], [0]], [[0], scores], flops=flops)


def _contraction(call: Call, equation: str) -> Factors | None:
    left, right = equation.split("->")
    shapes = [*call.inputs, *call.outputs]
    named = []
    for term, shape in zip([*left.split(","), right], shapes, strict=True):
        head, dots, tail = term.partition("...")
        hidden = range(len(shape) - len(head) - len(tail), 0, -1) if dots else ()
        named.append([*map(ord, head), *hidden, *map(ord, tail)])
    if any(len(set(dims)) < len(dims) for dims in named):  # a diagonal
        return None
    sizes: dict[int, int] = {}
    for dims, shape in zip(named, shapes, strict=True):
        for factor, size in zip(dims, shape, strict=True):
            sizes[factor] = max(size, sizes.get(factor, 1))
    sums = [factor for factor in sizes if factor not in named[-1]]
    return Factors("product", named[:-1], named[-1:], sums, len(call.inputs) * elements(sizes.values()))


@rule("Einsum")
def _einsum(call: Call) -> Factors | None:
    return _contraction(call, call.attrs["equation"])


@rule("MatMul BatchMatMul BatchMatMulV2 BatchMatMulV3")
def _matmul(call: Call) -> Factors | None:
    flags = ("transpose_a", "transpose_b") if call.type == "MatMul" else ("adj_x", "adj_y")
    left, right = ("km" if call.attrs[flags[0]] else "mk"), ("nk" if call.attrs[flags[1]] else "kn")
    return _contraction(call, f"...{left},...{right}->...mn")


_BATCH, _IN, _OUT = range(3)


def _image(call: Call, channel: int, batch: int = _BATCH) -> list[int]:
    spatial = [WHOLE] * (len(call.outputs[0]) - 2)
    channels_first = call.attrs.get("data_format", "").startswith("NC")
    return [batch, channel, *spatial] if channels_first else [batch, *spatial, channel]


def _positions(call: Call, image: Shape) -> int:
    return elements(size for size, factor in zip(image, _image(call, _IN), strict=True) if factor != _IN)


@rule("Conv2D Conv3D DepthwiseConv2dNative")
def _convolution(call: Call) -> Factors:
    image, kernel = call.inputs[:2]
    flops = 2 * _positions(call, call.outputs[0]) * elements(kernel)
    if call.type == "DepthwiseConv2dNative":
        into, out, weights = _IN, _IN, [_IN, WHOLE]
    elif image[_image(call, _IN).index(_IN)] != kernel[-2]:  # grouped
        into, out, weights = WHOLE, WHOLE, [WHOLE, WHOLE]
    else:
        into, out, weights = _IN, _OUT, [_IN, _OUT]
    inputs = [_image(call, into), [WHOLE] * (len(kernel) - 2) + weights]
    return Factors("product", inputs, [_image(call, out)], [_IN], flops)


@rule("Conv2DBackpropInput Conv3DBackpropInputV2")
def _transposed_convolution(call: Call) -> Factors:
    _, kernel, image = call.inputs
    inputs = [(), [WHOLE] * (len(kernel) - 2) + [_OUT, _IN], _image(call, _IN)]
    return Factors("product", inputs, [_image(call, _OUT)], [_IN], 2 * _positions(call, image) * elements(kernel))


@rule("MaxPool AvgPool MaxPool3D AvgPool3D")
@rule("ResizeArea ResizeBilinear ResizeNearestNeighbor ResizeBicubic ScaleAndTranslate")
def _per_channel(call: Call) -> Factors:
    dims = _image(call, _IN)
    window = call.attrs.get("ksize", [1] * len(dims))
    dims = [factor if size == 1 else WHOLE for factor, size in zip(dims, window, strict=True)]
    return Factors("other", [dims], [dims], flops=elements(call.outputs[0]) * elements(window))


@rule("ImageProjectiveTransformV2 ImageProjectiveTransformV3")
def _projection(call: Call) -> Factors:
    dims = _image(call, _IN)
    return Factors("other", [dims, [_BATCH, WHOLE]], [dims], flops=8 * elements(call.outputs[0]))


@rule("DepthToSpace SpaceToDepth ExtractImagePatches ExtractVolumePatches LRN RGBToHSV HSVToRGB")
def _per_image(call: Call) -> Factors:
    dims = all_but(len(call.outputs[0]), range(1, len(call.outputs[0])))
    return Factors("other", [dims], [dims])


@rule("SpaceToSamples SamplesToSpace")
def _dilation(call: Call) -> Factors:
    """`SpaceToBatchND` and its inverse around a dilated convolution, with each sample's blocks kept together."""
    dims = all_but(len(call.outputs[0]), range(1, len(call.constants[1]) + 1))
    return Factors("other", [dims], [dims])
