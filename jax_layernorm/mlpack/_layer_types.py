"""mlpack 4's layer types: what each one's `serialize()` writes and its `WeightSize()` returns.

A layer's kind is the name of its C++ class without the namespace or the template arguments, such as
"Linear". A field's form is how it is stored, which is one of these:

    size, double, bool, string   a size_t, a double, a bool or a std::string
    element                      a real number in the precision of the network's matrices
    step                         a size_t that only mlpack 4.5 stores
    list, elements               a std::vector of 8-byte items, or of elements
    matrix, cube, umat           an Armadillo matrix or cube of elements, or a matrix of size_t
    regularizer                  the regulariser that the layer's template arguments name
    pointer, pointers            one layer of any kind, or a list of them
    a kind, such as Padding      a layer of that kind, stored in place
"""

import re
from collections.abc import Callable, Iterable
from functools import partial

from ._record import Record

type WeightCounter = Callable[[Record], int]


class LayerType:
    """A row of `LAYER_TYPES`.

    Args:
        fields: The layer's own fields in their stored order, separated by spaces. Each is
            `name:form`, or only a name if its form is `size`.
        count_weights: Takes the layer's fields, and returns how many entries it has in the
            network's `parameters`, excluding those of the layers that it contains.
        base: The kind of the base class, which cereal stores first, as the field "value0".
    """

    def __init__(
        self,
        fields: str = "",
        count_weights: WeightCounter = lambda layer: 0,
        base: str | None = "Layer",
    ) -> None:
        self.fields = [("value0", base)] if base else []
        for field in fields.split():
            name, _, form = field.partition(":")
            self.fields.append((name, form or "size"))
        self.count_weights = count_weights


def _count_recurrent_weights(layer: Record, gate_count: int, vector_count: int) -> int:
    """Counts an input matrix and a state matrix for each gate, and vectors such as biases."""
    matrix_column_count = gate_count * (layer["inSize"] + layer["outSize"])
    return (matrix_column_count + vector_count) * layer["outSize"]


def _count_convolution_weights(layer: Record) -> int:
    group_count = layer["groups"] if "groups" in layer.fields else 1
    if group_count == 0:
        raise ValueError("a GroupedConvolution has 0 groups")
    kernel_count = layer["maps"] * layer["inMaps"]
    kernel_size = layer["kernelWidth"] * layer["kernelHeight"]
    bias_count = layer["maps"] if layer.get_bool("useBias") else 0
    return kernel_count * kernel_size // group_count + bias_count


def _count_linear3d_weights(layer: Record) -> int:
    base = layer.get_child("value0")
    input_size = base.get_child("inputDimensions")["value0"]
    return (input_size + 1) * layer["outSize"]


def _count_batch_norm_weights(layer: Record) -> int:
    size_field = "size" if "size" in layer.fields else "inputUnits"  # mlpack 4.7 renamed it.
    return 2 * layer[size_field]


_BASE = "inputDimensions:list outputDimensions:list validOutputDimensions:bool training:bool"
_KERNEL = "maps batchSize kernelWidth kernelHeight"
_STRIDES_AND_PADDING = """strideWidth strideHeight padWLeft padWRight padHBottom padHTop
    useBias:bool padding:Padding paddingType:string inMaps higherInDimensions"""
_POOLING = "kernelWidth kernelHeight strideWidth strideHeight channels floor:bool"
_LINEAR = "inSize outSize regularizer:regularizer"
_WITHOUT_FIELDS = """BipolarSigmoid CReLU Elish Elliot Gaussian GELU GELUExact HardSigmoid HardSwish
    HyperSinh Identity LiSHT LogSoftMax Mish ReLU Sigmoid SILU Softmax Softmin SoftPlus Swish TanH
    TanhExp"""

LAYER_TYPES = {
    # Base classes.
    "Layer": LayerType(_BASE, base=None),
    "RecurrentLayer": LayerType("currentStep:step previousStep:step"),
    # Containers of other layers.
    "AddMerge": LayerType(base="MultiLayer"),
    "Concat": LayerType("axis useAxis:bool", base="MultiLayer"),
    "DropConnect": LayerType("ratio:double scale:double value1:pointer"),
    "MultiLayer": LayerType("value1:pointers inSize totalInputSize totalOutputSize"),
    # Layers with weights.
    "Add": LayerType("outSize weights:matrix", lambda layer: layer["outSize"]),
    "BatchNorm": LayerType(
        """minAxis maxAxis eps:double count momentum:double average:bool runningMean:matrix
        runningVariance:matrix inputMean:cube inputDimension inputUnits higherDimension""",
        _count_batch_norm_weights,
    ),
    "Convolution": LayerType(f"{_KERNEL} {_STRIDES_AND_PADDING}", _count_convolution_weights),
    "Embedding": LayerType(
        "vocabSize embeddingSize regularizer:regularizer",
        lambda layer: layer["vocabSize"] * layer["embeddingSize"],
    ),
    "FlexibleReLU": LayerType("alpha:matrix", lambda layer: 1),
    "GroupedConvolution": LayerType(
        f"{_KERNEL} groups {_STRIDES_AND_PADDING}", _count_convolution_weights
    ),
    "GRU": LayerType(
        "inSize outSize",
        partial(_count_recurrent_weights, gate_count=3, vector_count=0),
        base="RecurrentLayer",
    ),
    "LayerNorm": LayerType("size eps:double", lambda layer: 2 * layer["size"]),
    "Linear": LayerType(_LINEAR, lambda layer: (layer["inSize"] + 1) * layer["outSize"]),
    "Linear3D": LayerType("outSize regularizer:regularizer", _count_linear3d_weights),
    "LinearNoBias": LayerType(_LINEAR, lambda layer: layer["inSize"] * layer["outSize"]),
    "LinearRecurrent": LayerType(
        _LINEAR,
        partial(_count_recurrent_weights, gate_count=1, vector_count=1),
        base="RecurrentLayer",
    ),
    "LSTM": LayerType(
        "inSize outSize",
        partial(_count_recurrent_weights, gate_count=4, vector_count=7),
        base="RecurrentLayer",
    ),
    "MultiheadAttention": LayerType(
        """tgtSeqLen srcSeqLen embedDim numHeads headDim selfAttention:bool softmax:Softmax
        regularizer:regularizer attnMask:cube keyPaddingMask:matrix""",
        lambda layer: 4 * (layer["embedDim"] + 1) * layer["embedDim"],
    ),
    "NoisyLinear": LayerType(
        "outSize inSize", lambda layer: 2 * (layer["inSize"] + 1) * layer["outSize"]
    ),
    "PReLU": LayerType("userAlpha:double", lambda layer: 1),
    "TransposedConvolution": LayerType(
        f"{_KERNEL} {_STRIDES_AND_PADDING}", _count_convolution_weights
    ),
    # Layers without weights.
    "AdaptiveMaxPooling": LayerType("poolingLayer:MaxPooling outputWidth outputHeight"),
    "AdaptiveMeanPooling": LayerType("poolingLayer:MeanPooling outputWidth outputHeight"),
    "AlphaDropout": LayerType("ratio:double alphaDash:double a:double b:double"),
    "CELU": LayerType("alpha:double"),
    "Concatenate": LayerType("concat:matrix"),
    "Dropout": LayerType("ratio:double"),
    "ELU": LayerType("alpha:double lambda:double"),
    "FTSwish": LayerType("T:double"),
    "HardTanH": LayerType("maxValue:double minValue:double"),
    "LeakyReLU": LayerType("alpha:element"),
    "MaxPooling": LayerType(_POOLING),
    "MeanPooling": LayerType(_POOLING),
    "NearestInterpolation": LayerType("scaleFactors:list"),
    "Padding": LayerType("padWLeft padWRight padHTop padHBottom totalInMaps"),
    "RBF": LayerType("distances:matrix centres:matrix betas:double"),
    "Repeat": LayerType("multiples:list interleave:bool outIdxs:umat sizeMult backIdxs:umat"),
    "Scale": LayerType("scaleFactor:element"),
    "SumReduce": LayerType("axis keepDimensions:bool"),
    "YOLOv3Layer": LayerType(
        "imgSize numAttributes gridSize grid anchors:elements predictionsPerCell"
    ),
    **dict.fromkeys(_WITHOUT_FIELDS.split(), LayerType()),
}
# An unknown kind is assumed to have no fields and no weights, like an activation that a user's C++
# program defines. If it has any, the file's length or its weight count does not match, and the file
# is refused.
UNKNOWN_TYPE = LayerType()


def parse_kind(name: str) -> str:
    """Returns the kind of the C++ type `name`, or all of `name` if it is not mlpack's."""
    builtin = re.match(r"mlpack::(\w+?)(Type)?<", name)  # mlpack 4.7 dropped the suffix.
    return builtin[1] if builtin else name


def is_single_precision(name: str) -> bool:
    """Returns whether the C++ type `name` has matrices of float32."""
    return "fmat" in name or "Mat<float>" in name


def describe_unknown_kinds(kinds: Iterable[str]) -> str | None:
    """Returns an error message that names the `kinds` missing from `LAYER_TYPES`, if any are."""
    unknown_kinds = ", ".join(sorted(set(kinds) - LAYER_TYPES.keys()))
    return f"layer types not understood: {unknown_kinds:.300}" if unknown_kinds else None
