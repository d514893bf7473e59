"""mlpack 4's layer types: what each one's `serialize()` writes and its `WeightSize()` returns."""

import re
from collections.abc import Callable

from ._record import Record

Count = Callable[[Record], int]


class LayerType:
    """`fields` follow the base class, each as `name:form` or, for a `size_t`, as a bare name.
    A form is one that `_binary` reads, or a type of this table that is stored in place."""

    def __init__(
        self, fields: str = "", count_weights: Count | None = None, base: str = "Layer"
    ) -> None:
        own = [(name, form or "size") for name, form in re.findall(r"(\w+):?(\w*)", fields)]
        self.fields = [("value0", base), *own] if base else own
        self.count_weights = count_weights  # without those of the layers that it points to


def _gates(gates: int, vectors: int) -> Count:
    """Each gate of a recurrent layer has a matrix for the input and one for the state."""
    return lambda f: (gates * (f["inSize"] + f["outSize"]) + vectors) * f["outSize"]


def _convolution(f: Record) -> int:
    if not (groups := f["groups"] if "groups" in f.fields else 1):
        raise ValueError("a GroupedConvolution has 0 groups")
    kernels = f["maps"] * f["inMaps"] * f["kernelWidth"] * f["kernelHeight"]
    return kernels // groups + f["maps"] * f.flag("useBias")


_BASE = "inputDimensions:list outputDimensions:list validOutputDimensions:bool training:bool"
_KERNEL = "maps batchSize kernelWidth kernelHeight"
_STRIDES_AND_PADDING = """strideWidth strideHeight padWLeft padWRight padHBottom padHTop
    useBias:bool padding:Padding paddingType:string inMaps higherInDimensions"""
_POOLING = "kernelWidth kernelHeight strideWidth strideHeight channels floor:bool"
_LINEAR = "inSize outSize regularizer:penalty"
_WITHOUT_FIELDS = """BipolarSigmoid CReLU Elish Elliot Gaussian GELU GELUExact HardSigmoid HardSwish
    HyperSinh Identity LiSHT LogSoftMax Mish ReLU Sigmoid SILU Softmax Softmin SoftPlus Swish TanH
    TanhExp"""

TYPES = {
    "Layer": LayerType(_BASE, base=""),
    "RecurrentLayer": LayerType("currentStep:step previousStep:step"),
    "AddMerge": LayerType(base="MultiLayer"),
    "Concat": LayerType("axis useAxis:bool", base="MultiLayer"),
    "DropConnect": LayerType("ratio:double scale:double value1:pointer"),
    "MultiLayer": LayerType("value1:pointers inSize totalInputSize totalOutputSize"),
    "Add": LayerType("outSize weights:matrix", lambda f: f["outSize"]),
    "BatchNorm": LayerType(
        """minAxis maxAxis eps:double count momentum:double average:bool runningMean:matrix
        runningVariance:matrix inputMean:cube inputDimension inputUnits higherDimension""",
        lambda f: 2 * f["size" if "size" in f.fields else "inputUnits"],  # renamed in 4.7
    ),
    "Convolution": LayerType(f"{_KERNEL} {_STRIDES_AND_PADDING}", _convolution),
    "Embedding": LayerType(
        "vocabSize embeddingSize regularizer:penalty", lambda f: f["vocabSize"] * f["embeddingSize"]
    ),
    "FlexibleReLU": LayerType("alpha:matrix", lambda f: 1),
    "GroupedConvolution": LayerType(f"{_KERNEL} groups {_STRIDES_AND_PADDING}", _convolution),
    "GRU": LayerType("inSize outSize", _gates(3, vectors=0), base="RecurrentLayer"),
    "LayerNorm": LayerType("size eps:double", lambda f: 2 * f["size"]),
    "Linear": LayerType(_LINEAR, lambda f: (f["inSize"] + 1) * f["outSize"]),
    "Linear3D": LayerType(
        "outSize regularizer:penalty",
        lambda f: (f.child("value0").child("inputDimensions")["value0"] + 1) * f["outSize"],
    ),
    "LinearNoBias": LayerType(_LINEAR, lambda f: f["inSize"] * f["outSize"]),
    "LinearRecurrent": LayerType(_LINEAR, _gates(1, vectors=1), base="RecurrentLayer"),
    "LSTM": LayerType("inSize outSize", _gates(4, vectors=7), base="RecurrentLayer"),
    "MultiheadAttention": LayerType(
        """tgtSeqLen srcSeqLen embedDim numHeads headDim selfAttention:bool softmax:Softmax
        regularizer:penalty attnMask:cube keyPaddingMask:matrix""",
        lambda f: 4 * (f["embedDim"] + 1) * f["embedDim"],
    ),
    "NoisyLinear": LayerType("outSize inSize", lambda f: 2 * (f["inSize"] + 1) * f["outSize"]),
    "PReLU": LayerType("userAlpha:double", lambda f: 1),
    "TransposedConvolution": LayerType(f"{_KERNEL} {_STRIDES_AND_PADDING}", _convolution),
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
    "SumReduce": LayerType("axis keepDimensions:bool"),
    "YOLOv3Layer": LayerType(
        "imgSize numAttributes gridSize grid anchors:elements predictionsPerCell"
    ),
    **dict.fromkeys(_WITHOUT_FIELDS.split(), LayerType()),
}
UNKNOWN = LayerType()  # Right for a program's own activation; anything else fails a later check.


def parse_kind(name: str) -> str:
    """A C++ type's key in `TYPES`, if it is one of mlpack's."""
    builtin = re.match(r"mlpack::(\w+?)(Type)?<", name)  # the suffix was dropped in 4.7
    return builtin[1] if builtin else name


def is_single_precision(name: str) -> bool:
    """Whether the C++ type of this name has matrices of float32."""
    return "fmat" in name or "Mat<float>" in name


def describe_unknown(kinds: set[str]) -> str:
    """The end of an error message, naming the kinds that `TYPES` lacks."""
    unknown = ", ".join(sorted(kinds - TYPES.keys()))
    return unknown and f"; layer types not understood: {unknown:.300}"
