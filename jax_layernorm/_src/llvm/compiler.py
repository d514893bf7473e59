"""Turns LLVM IR into object code, by way of a disk cache, and links it into this process."""

import contextlib
import ctypes
import hashlib
import os
import tempfile
from functools import cache
from pathlib import Path

import llvmlite
from llvmlite import binding as llvm
from llvmlite import ir

from jax_layernorm._src.llvm import host

_DIGEST_BYTES = 32
# JITLink keeps an object's sections adjacent, as the small code model needs. llvmlite's Windows
# build lacks it, so there every address is 64 bits wide.
_HAS_JIT_LINK = os.name != "nt"
_addresses: dict[str, int] = {}  # of each function linked so far, by symbol


def link_function(function: ir.Function) -> str:
    """Compiles and links the only function defined in a module. Calls must not overlap.

    Returns the symbol by which later modules can call it, which is the same in every process.
    """
    source = str(function.module)
    symbol = f"{function.name}_{_compute_digest(source.encode()).hex()[:24]}"
    if symbol in _addresses:
        return symbol
    linker = llvm.JITLibraryBuilder()
    linker.add_object_img(_load_or_compile(symbol, source))
    linker.add_current_process()  # for the C library
    for name in function.module.globals.keys() & _addresses.keys():
        linker.import_symbol(name, _addresses[name])
    linker.export_symbol(function.name)
    try:
        library = linker.link(_get_jit(), symbol)
    except RuntimeError as error:
        raise OSError(f"LLVM cannot link code for {host.get_processor().triple}: {error}") from None
    library.detach()  # so that it is never unloaded
    _addresses[symbol] = library[function.name]
    return symbol


def get_address(symbol: str) -> int:
    return _addresses[symbol]


def compile_object(source: str) -> bytes:
    machine = get_target_machine(host.get_processor())
    return bytes(machine.emit_object(optimize_module(source, machine)))


def optimize_module(source: str, machine: llvm.TargetMachine) -> llvm.ModuleRef:
    """Tracing has already inlined, unrolled and vectorised, so a few passes are enough."""
    module = llvm.parse_assembly(source)
    module.triple = machine.triple
    module.data_layout = str(machine.target_data)
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_sccp_pass()
    passes.add_aggressive_dce_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.PipelineTuningOptions()))
    return module


@cache
def get_target_machine(processor: host.Processor) -> llvm.TargetMachine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_triple(processor.triple)
    features = host.format_features(processor)
    relocation, code_model = ("pic", "small") if _HAS_JIT_LINK else ("static", "jitdefault")
    return target.create_target_machine(
        processor.name, features, opt=2, reloc=relocation, codemodel=code_model, jit=True
    )


@cache
def _get_jit() -> llvm.LLJIT:
    llvm.check_jit_execution()  # a policy against executable memory would otherwise end in a crash
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    jit = llvm.create_lljit_compiler(use_jit_link=_HAS_JIT_LINK)
    # Disposing of it would unload the code, which XLA's threads may still run while Python exits.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(jit))
    return jit


def _load_or_compile(symbol: str, source: str) -> bytes:
    """The cache only saves time, so a missing, damaged or unwritable one is no error."""
    with contextlib.suppress(OSError):
        entry = _get_cache_path(symbol).read_bytes()
        if entry[:_DIGEST_BYTES] == _compute_digest(entry[_DIGEST_BYTES:]):
            return entry[_DIGEST_BYTES:]
    code = compile_object(source)
    with contextlib.suppress(OSError):
        path = _get_cache_path(symbol)
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            file.write(_compute_digest(code) + code)
        os.replace(file.name, path)
    return code


def _get_cache_path(symbol: str) -> Path:
    """Expands `~` and `$NAME`, which no shell has done for a Dockerfile or a .env file."""
    default = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "jax_layernorm")
    setting = os.environ.get("JAX_LAYERNORM_CACHE_DIR") or default
    directory = os.path.expanduser(os.path.expandvars(setting))
    if directory.startswith(("~", "$")):
        raise FileNotFoundError(f"Cannot expand the cache directory {setting!r}.")
    processor = host.get_processor()
    target = (processor.triple, processor.name, host.format_features(processor))
    key = _compute_digest(repr((llvmlite.__version__, target)).encode())
    return Path(directory, f"{symbol}-{key.hex()[:16]}")


def _compute_digest(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()
