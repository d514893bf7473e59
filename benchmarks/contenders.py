"""The table of contenders: how each one runs a step of a case, and which cases it supports."""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import NamedTuple

import jax

from benchmarks import norms, onednn, programs, pytorch
from benchmarks.cases import Case
from benchmarks.workload import Call, JaxCall, Workload


class Contender(NamedTuple):
    """An implementation to time. It has exactly one of `build_norm` and `build_call`.

    Attributes:
        build_norm: Builds a norm, which JAX then compiles into the case's program.
        build_call: Builds the whole call of one step, for a contender that does not use JAX.
        supports: Returns whether the contender can run a case.
        package: The package that must be installed.
        is_norm: False for a contender that only bounds the time, so its results are not compared.
    """

    build_norm: norms.NormFactory | None = None
    build_call: Callable[[Workload, str], Call] | None = None
    supports: Callable[[Case], bool] = lambda case: True
    package: str = "jax"
    is_norm: bool = True


def build_call(contender: Contender, workload: Workload, step: str) -> Call | None:
    """Returns the call that runs `step`, or None if `contender` is missing or cannot run it."""
    case = workload.case
    if not find_spec(contender.package) or not contender.supports(case):
        return None
    try:
        if contender.build_call:
            return contender.build_call(workload, step)
        if case.transform != "eager":
            return JaxCall(contender.build_norm, workload, step)
    except NotImplementedError:
        if contender.build_norm:  # For a JAX program, this error means a missing rule, a bug.
            raise
        return None
    except ValueError as error:
        if "does not support" not in str(error):
            raise
        return None
    function = programs.build_function(case, contender.build_norm, step)
    arguments = workload.device_arguments.select(step)
    return lambda: jax.block_until_ready(function(arguments))


def _is_plain(case: Case) -> bool:
    """Returns whether `case` is a jitted LayerNorm alone, over the last axis and with no option."""
    has_options = case.options._replace(interface="function") != norms.NormOptions()
    has_operands = case.has_mask or case.has_residual
    return not (case.network or case.transform or has_options or has_operands)


def _is_supported_by_onednn(case: Case) -> bool:
    is_group_norm = case.options.group_count is not None
    return _is_plain(case) or (is_group_norm and not case.has_mask)


def _build_onednn(workload: Workload, step: str) -> Call:
    if not onednn.get_version() or workload.case.dtype not in onednn.DTYPES:
        raise NotImplementedError(f"no oneDNN for {workload.case.dtype}")
    (x, _, params), _, dy = workload.draw_arguments().select(step)
    return onednn.build_call(x, params["scale"], params["bias"], dy, workload.case.options)


def _build_onnx(workload: Workload, step: str) -> Call:
    if step != "forward" or workload.case.dtype != "float32":
        raise NotImplementedError("the ONNX model is a float32 forward pass")
    import onnx.parser
    import onnxruntime

    model = onnx.parser.parse_model(
        f"""<ir_version: 8, opset_import: ["": 17]>
        norm (float[rows, n] x, float[n] scale, float[n] bias) => (float[rows, n] y) {{
            y = LayerNormalization<epsilon = {norms.EPSILON:f}>(x, scale, bias)
        }}"""
    )
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.force_spinning_stop", "1")
    runtime = onnxruntime.InferenceSession(model.SerializeToString(), options)
    x, _, params = workload.draw_arguments().operands
    inputs = params | {"x": x.reshape(-1, x.shape[-1])}
    return lambda: runtime.run(None, inputs)


def _build_xla_copy(workload: Workload, step: str) -> Call:
    """Returns a jitted call that reads and writes as many bytes as the layer does."""
    operands, _, dy = workload.device_arguments.select(step)
    copy = jax.jit(lambda x, dy: [x + x] if dy is None else [x + x, x + dy])
    return lambda: copy(operands.x, dy)[0].block_until_ready()


def _build_raw_copy(is_streamed: bool, workload: Workload, step: str) -> Call:
    from benchmarks import raw_copy  # It imports llvmlite, which a GPU machine may lack.

    operands, _, dy = workload.device_arguments.select(step)
    return raw_copy.build_copy(operands.x, dy, is_streamed)


_define_copy = partial(
    Contender, supports=lambda case: case.transform in (None, "vmap"), is_norm=False
)
CONTENDERS = {
    "ours": Contender(norms.build_ours),
    "xla": Contender(partial(norms.build_ours, implementation="xla")),
    "mosaic_gpu": Contender(partial(norms.build_ours, implementation="mosaic_gpu")),
    "unfused": Contender(
        partial(norms.build_unfused, norms.build_ours),
        supports=lambda case: bool(case.has_residual or case.options.activation),
    ),
    "Flax": Contender(norms.build_flax),
    "Equinox": Contender(norms.build_equinox, supports=_is_plain, package="equinox"),
    "PyTorch": Contender(build_call=pytorch.build_call, supports=pytorch.supports, package="torch"),
    "oneDNN": Contender(build_call=_build_onednn, supports=_is_supported_by_onednn),
    "ONNX RT": Contender(build_call=_build_onnx, supports=_is_plain, package="onnxruntime"),
    "no norm": Contender(
        norms.build_identity, supports=lambda case: bool(case.network), is_norm=False
    ),
    "XLA copy": _define_copy(build_call=_build_xla_copy),
    "cached copy": _define_copy(build_call=partial(_build_raw_copy, False)),
    "streamed copy": _define_copy(build_call=partial(_build_raw_copy, True)),
}
