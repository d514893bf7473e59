"""The table of cases: every program that is timed or compiled, by suite."""

import itertools
import math
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import networks
from benchmarks.norms import NormOptions, Shape
from jax_layernorm._src.core.activations import Activation


class Case(NamedTuple):
    """One program to time: a norm alone or a network that contains norms, and its input."""

    name: str
    network: networks.Network | None  # None for the layer alone
    shape: Shape
    dtype: str = "float32"
    tolerance: float = 0.02  # only detects an unfair comparison; the tests check the accuracy
    steps: tuple[str, ...] = ("forward", "training")  # keys of programs.STEPS
    split: Literal["batch", "features"] | None = None  # the axis of x that an Auto mesh splits
    norm_count: int = 1  # in the network; the compile report divides its figures by this
    # The other fields describe the layer alone.
    options: NormOptions = NormOptions()
    parameter_dtype: str | None = None  # None for the dtype of x
    has_mask: bool = False
    has_residual: bool = False
    # vmap maps the parameters over axis 0, and x too unless the transform is "ensemble".
    transform: Literal["vmap", "ensemble", "eager"] | None = None

    def __str__(self) -> str:
        return f"{self.name} {'x'.join(map(str, self.shape))} {self.dtype}"

    @property
    def tensor_bytes(self) -> int:
        return math.prod(self.shape) * jnp.dtype(self.dtype).itemsize

    @property
    def is_mapped(self) -> bool:
        return self.transform in ("vmap", "ensemble")

    @property
    def split_axis(self) -> int:
        return len(self.shape) - 1 if self.split == "features" else 0

    def shrink(self) -> Self:
        """Returns the same program with an input that a CPU handles quickly."""
        *leading_sizes, width = self.shape
        return self._replace(shape=(*(min(size, 4) for size in leading_sizes), min(width, 64)))


class Group(NamedTuple):
    """The rows and columns of one printed table."""

    title: str
    cases: Sequence[Case]
    contenders: Sequence[str]  # keys of CONTENDERS; the first is the denominator of each ratio


def _build_layers(
    shapes: Sequence[Shape], dtypes: Sequence[str] = ("float32",), **fields: Any
) -> list[Case]:
    """Returns a case of the layer alone for each dtype and shape.

    Each keyword in `fields` names a field of Case or of NormOptions.
    """
    hidden_keys = ("center", "group_count", "parameter_dtype")
    shown = [f"{key}={value}" for key, value in fields.items() if key not in hidden_keys]
    options = NormOptions(**{key: fields.pop(key) for key in NormOptions._fields if key in fields})
    name = " ".join([options.layer_name, *shown])
    return [
        Case(name, None, shape, dtype, 0.05 if "16" in dtype else 1e-3, options=options, **fields)
        for dtype, shape in itertools.product(dtypes, shapes)
    ]


def _build_mlp(
    shape: Shape, width: int, activation: Activation = jax.nn.relu, **fields: Any
) -> Case:
    network = partial(
        networks.apply_stack, activation=activation, depth=3, width=width, output_width=1
    )
    return Case(f"MLP of width {width},", network, shape, **fields)


_FORWARD = ("forward",)
_TRAINING = ("training",)
_DERIVATIVES = ("tangent", "Hessian-vector", "Laplacian gradient")
_DTYPES = ("float32", "bfloat16")
_build_after_gelu = partial(Case, "After GELU", networks.apply_after_gelu, steps=_FORWARD)
_build_gpu_layers = partial(_build_layers, dtypes=["bfloat16"], parameter_dtype="float32")
_build_gpu_model = partial(Case, dtype="bfloat16", tolerance=0.05, norm_count=4)

_HEADLINE_SHAPES = [(32, 128), (512, 768), (4096, 768), (2048, 4096), (65536, 64), (16, 65536)]
_INTERFACE_SHAPES = [(32, 128), (2048, 1024)]
_VMAP_SHAPES = [(8, 32, 64), (16, 256, 768), (4096, 1, 256)]
_ROUTE_SHAPES = [(1024, 768), (16384, 64)]
_GRID = [
    *_build_layers([(1, 768), (8, 768), (128, 768), (1, 16), (1, 65536), (1_000_000, 16)]),
    *_build_layers([(20_000, 32), (3000, 197), (2000, 1000), (64, 50257)]),
    *_build_layers([(100_000, 24), (3000, 197), (4096, 1024)], ["bfloat16", "float16", "float64"]),
    *_build_layers([(16, 100), (768, 256), (768, 4096), (128, 768, 768), (50257, 32)], axis=0),
    *_build_layers([(768, 4096)], ["bfloat16"], axis=0),
    *_build_layers([(32, 96, 3136), (256, 384, 49), (2048, 256, 4)], axis=1),
    *_build_layers(_INTERFACE_SHAPES, has_parameters=False),
    *_build_layers(_INTERFACE_SHAPES, center=False),
    *_build_layers(_INTERFACE_SHAPES, interface="linen"),
    *_build_layers(_INTERFACE_SHAPES, interface="nnx"),
    *_build_layers(_INTERFACE_SHAPES, transform="eager"),
    *_build_layers(_INTERFACE_SHAPES, transform="eager", interface="linen"),
    *_build_layers(_INTERFACE_SHAPES, transform="eager", interface="nnx"),
    *_build_layers(_VMAP_SHAPES, transform="vmap"),
    *_build_layers(_VMAP_SHAPES, transform="ensemble"),
]
_OPTIONS = [
    *_build_layers([(2048, 1024)], _DTYPES, center=False, interface="linen"),
    *_build_layers([(2048, 1024)], _DTYPES, center=False, scale_offset=1.0),
    *_build_layers([(16, 256, 1152)], _DTYPES, parameter_axis=0, scale_offset=1.0),  # adaLN
    *_build_layers([(4, 512, 16, 64)], _DTYPES, center=False, parameter_axis=2),  # per head
    *_build_layers([(4096, 256)], _DTYPES, activation="relu"),
    *_build_layers([(4096, 256)], _DTYPES, activation="silu"),
    *_build_layers([(2048, 768)], _DTYPES, has_mask=True),
    *_build_layers([(4096, 768)], _DTYPES, has_residual=True),
]
_MODELS = [
    *(
        _build_mlp((row_count, 8), width, steps=_TRAINING)
        for row_count, width in [(4, 16), (64, 64), (256, 256), (4096, 128), (1024, 1024)]
    ),
    Case("GPT-2 block", networks.apply_gpt_block, (4, 256, 768), steps=_TRAINING),
    Case("Small transformer block", networks.apply_gpt_block, (16, 64, 128), steps=_TRAINING),
    Case("ConvNeXt block", networks.apply_convnext_block, (4, 14, 14, 96), steps=_TRAINING),
    Case("UNet block", networks.apply_unet_block, (8, 32, 32, 64), steps=_TRAINING),
    Case("Pair update", networks.apply_pair_update, (128, 128, 128), "bfloat16", steps=_TRAINING),
]
_ROUTES = [
    *map(_build_after_gelu, [(32, 128), (512, 512), (8, 196, 384), (16, 32, 32, 64)]),
    _build_mlp((32, 3), 64, jnp.tanh, steps=_DERIVATIVES),
    _build_mlp((1024, 3), 128, jnp.tanh, steps=_DERIVATIVES),
    *_build_layers(_ROUTE_SHAPES, has_mask=True),
]
_build_image_norms = partial(_build_layers, interface="linen")
_IMAGE_NORMS = [  # all have parameters per channel
    *_build_image_norms([(8, 32, 32, 64), (4, 128, 128, 32)], reduction_axes=(1, 2)),
    *_build_image_norms([(8, 64, 32, 32)], reduction_axes=(2, 3), axis=1),
    *_build_image_norms([(64, 16, 16, 32), (2, 64, 64, 128)], reduction_axes=(1, 2, 3)),
    *_build_image_norms([(32, 64, 14, 14)], reduction_axes=(0, 2, 3), axis=1),
    *_build_image_norms([(8, 1024, 8, 16)], reduction_axes=(1, 3)),
]
_build_group_norms = partial(_build_layers, group_count=networks.GROUP_COUNT, activation="silu")
_IMAGE_SHAPES = [  # (batch, height, width, channels)
    (2, 12, 12, 1280),
    (2, 24, 24, 640),
    (2, 48, 48, 320),
    (8, 32, 32, 128),
    (1, 96, 96, 256),
    (1, 192, 192, 128),
]
_CHANNELS_FIRST_SHAPES = [(batch, channels, *size) for batch, *size, channels in _IMAGE_SHAPES]
_GROUP_NORM_BLOCK = Case("GroupNorm block", networks.apply_group_norm_block, (1, 128, 128, 64))
_MESHES = [
    *_build_layers([(2048, 768), (16384, 96)], split="batch"),
    _build_mlp((4096, 8), 128, split="batch"),
    *_build_layers([(2048, 768)], split="features"),
]
GPU_CASES = [  # the most important first, in case the time budget runs out
    _build_gpu_model("GPT", networks.apply_gpt, (64, 256, 768)),
    _build_gpu_model("Llama", networks.apply_llama, (32, 256, 2048)),
    _build_gpu_model("BERT", networks.apply_bert, (128, 128, 1024)),
    _build_gpu_model("Dense-norm-GELU", networks.apply_stack, (32768, 1024)),
    *_build_gpu_layers([(131072, 1024), (32768, 4096), (16384, 8192), (8192, 768), (1048576, 128)]),
    *_build_gpu_layers([(65536, 1024)], dtypes=["float32"]),
    *_build_gpu_layers([(32768, 4096)], center=False),
    *_build_gpu_layers([(4096, 32768), (16, 4096)]),
    _build_gpu_model("DiT", networks.apply_dit, (64, 256, 1152)),
    _build_gpu_model("Gemma", networks.apply_gemma, (32, 256, 1536), norm_count=12),
    _build_gpu_model("ViT, QK norm", networks.apply_vit, (64, 256, 768), norm_count=8),
    _build_gpu_model("GPT decoding", networks.apply_gpt, (8, 1, 2048), steps=_FORWARD),
    _build_gpu_model("Llama decoding", networks.apply_llama, (1, 1, 4096), steps=_FORWARD),
    _build_gpu_model("Dense-norm-GELU", networks.apply_stack, (256, 256), dtype="float32"),
    _build_gpu_model("GPT", networks.apply_gpt, (8, 128, 512), dtype="float32"),
    _build_gpu_model("GPT, residual=", networks.apply_gpt_with_fused_add, (64, 256, 768)),
    _build_gpu_model("GPT, scan", networks.apply_scanned_gpt, (64, 256, 768)),
    _build_gpu_model("Dense-norm, activation=", networks.apply_fused_stack, (65536, 512)),
    _build_gpu_model("Dense-norm-GELU, mask=", networks.apply_masked_stack, (32768, 1024)),
    _build_gpu_model("Channels first", networks.apply_channels_first, (64, 192, 3136)),
    _build_gpu_model("GroupNorm stack", networks.apply_group_norm_stack, (16, 64, 64, 320)),
    _build_gpu_model("GroupNorm stack", networks.apply_group_norm_stack, (4, 256, 256, 128)),
    _build_gpu_model("GroupNorm stack", networks.apply_group_norm_stack, (24, 30, 22, 640)),
]

_COPIES = ("XLA copy", "cached copy", "streamed copy")
_MAIN_CONTENDERS = ("ours", "Flax", "PyTorch", "oneDNN")
_ALL_CONTENDERS = (*_MAIN_CONTENDERS, "Equinox", "ONNX RT", "xla", *_COPIES)
_MODEL_CONTENDERS = ("ours", "Flax", "no norm")


def get_suites(seed: int) -> dict[str, list[Group]]:
    """Returns the tables of each suite. `seed` selects the shapes of the suite "drawn"."""

    def group_by_dtype(shapes: Sequence[Shape]) -> list[Group]:
        return [Group(dtype, _build_layers(shapes, [dtype]), _ALL_CONTENDERS) for dtype in _DTYPES]

    group_norms = [
        Group(f"{title}, {dtype}", _build_group_norms(shapes, [dtype], axis=axis), _MAIN_CONTENDERS)
        for title, shapes, axis in [
            ("Channels last", _IMAGE_SHAPES, -1),
            ("Channels first", _CHANNELS_FIRST_SHAPES, 1),
        ]
        for dtype in _DTYPES
    ]
    return {
        "headline": group_by_dtype(_HEADLINE_SHAPES),
        "drawn": group_by_dtype(_draw_shapes(seed)),
        "grid": [Group("Grid", _GRID, (*_MAIN_CONTENDERS, *_COPIES))],
        "options": [
            Group("Options", _OPTIONS, ("ours", "Flax", "PyTorch", "unfused")),
            Group("After an activation", [_build_after_gelu((576, 640))], _MODEL_CONTENDERS),
        ],
        "groups": [*group_norms, Group("In a model", [_GROUP_NORM_BLOCK], _MODEL_CONTENDERS)],
        "models": [Group("Models", _MODELS, _MODEL_CONTENDERS)],
        "routes": [
            Group("Routes", _ROUTES, _MODEL_CONTENDERS),
            Group("Several axes", _IMAGE_NORMS, ("ours", "Flax")),
            Group("The XLA path", _build_layers(_ROUTE_SHAPES), ("xla", "Flax")),
        ],
        "meshes": [Group("Two devices of an Auto mesh", _MESHES, ("ours", "Flax"))],
        "gpu": [Group("GPU", GPU_CASES, ("ours", "Flax", "mosaic_gpu", "xla", "PyTorch"))],
    }


def get_kernel_cases(widths: Iterable[int]) -> list[Case]:
    """Returns the cases whose GPU kernels are compiled to machine code, at each of `widths`."""
    shapes = [(8192 + 1, width) for width in widths]  # the last tile is partial
    return [
        *_build_gpu_layers(shapes),
        *_build_gpu_layers(shapes, dtypes=["float16"], center=False, scale_offset=1.0),
        *_build_gpu_layers(shapes, activation="silu"),
        *_build_gpu_layers(shapes, dtypes=["float32"], has_residual=True),
    ]


def select_cases(cases: Iterable[Case], patterns: Sequence[str]) -> list[Case]:
    """Returns the cases whose description contains any of `patterns`, or all if there is none."""
    return [case for case in cases if any(pattern in str(case) for pattern in patterns or [""])]


def _draw_shapes(seed: int) -> list[Shape]:
    """Returns eight random shapes, of 4 thousand to 16 million elements."""
    generator = np.random.default_rng(seed)
    shapes = []
    for element_count in np.geomspace(2**12, 2**24, 8):
        log_width = generator.uniform(math.log(16), math.log(min(element_count, 65536)))
        width = round(math.exp(log_width))
        shapes.append((round(element_count / width), width))
    return shapes
