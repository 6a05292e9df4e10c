"""The rules of the ops of gradients, for a step that differentiates in its forward pass or works on its gradients."""

from __future__ import annotations

from whale.ir.graph import WHOLE, elements
from whale.ir.rules.table import Call, Factors, all_but, rule


@rule(
    """ReluGrad Relu6Grad LeakyReluGrad EluGrad SeluGrad SigmoidGrad TanhGrad SoftplusGrad SoftsignGrad SqrtGrad
    RsqrtGrad ReciprocalGrad InvGrad"""
)
def _activation(call: Call) -> Factors:
    dims = range(len(call.outputs[0]))
    return Factors("elementwise", [dims, dims], [dims], flops=elements(call.outputs[0]))


@rule("L2Loss")
def _half_of_squares(call: Call) -> Factors:
    dims = range(len(call.inputs[0]))
    return Factors("reduction", [dims], [()], dims, 2 * elements(call.inputs[0]))


@rule("BiasAddGrad")
def _bias(call: Call) -> Factors:
    dims = range(len(call.inputs[0]))
    channel = 1 if call.attrs["data_format"].startswith("NC") else dims[-1]
    return Factors("reduction", [dims], [[channel]], [dim for dim in dims if dim != channel], elements(call.inputs[0]))


def _by_sample(call: Call) -> list[int]:
    rank = len(call.outputs[0])
    return all_but(rank, range(1, rank))


@rule("Conv2DBackpropFilter Conv3DBackpropFilterV2 DepthwiseConv2dNativeBackpropFilter")
def _filter(call: Call) -> Factors:
    image, incoming = _by_sample(call), call.inputs[2]
    channels = incoming[1 if call.attrs["data_format"].startswith("NC") else -1]
    flops = 2 * elements(incoming) // channels * elements(call.outputs[0])
    return Factors("product", [image, (), image], [()], [0], flops)


@rule("DepthwiseConv2dNativeBackpropInput")
def _depthwise_input(call: Call) -> Factors:
    image = _by_sample(call)
    return Factors("other", [(), (), image], [image], flops=2 * elements(call.inputs[2]) * elements(call.inputs[1][:2]))


@rule("MaxPoolGrad MaxPool3DGrad AvgPoolGrad ResizeBilinearGrad ResizeBicubicGrad ResizeNearestNeighborGrad")
def _per_image(call: Call) -> Factors:
    image = _by_sample(call)
    inputs = [image if len(shape) == len(image) else () for shape in call.inputs]
    return Factors("other", inputs, [image], flops=elements(call.outputs[0]))


@rule("StridedSliceGrad")
def _strided_slice(call: Call) -> Factors | None:
    """Only a first dim that the slice takes whole is split."""
    whole, part = call.outputs[0], call.inputs[4]
    is_changed = (call.attrs["new_axis_mask"] | call.attrs["shrink_axis_mask"]) & 1
    starts_at_first = not call.attrs["ellipsis_mask"] & 1 or len(whole) >= len(call.constants[3])
    if is_changed or not starts_at_first or not part or whole[0] != part[0] or call.constants[3][0] != 1:
        return None
    return Factors("other", [(), (), (), (), [0, *[WHOLE] * (len(part) - 1)]], [_by_sample(call)])
