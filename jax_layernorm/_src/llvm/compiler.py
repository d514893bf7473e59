"""Compiles LLVM IR to object code, or reads that from the disk cache, and links it.

Linked code is never unloaded, because any program that XLA has compiled may still call it.
"""

import ctypes
import hashlib
import itertools
import os
from functools import cache

import llvmlite
from llvmlite import binding as llvm
from llvmlite import ir

from jax_layernorm._src.llvm import disk_cache, host
from jax_layernorm._src.llvm.errors import CodeLimitError, call_llvmlite

# Each linked function takes about two memory mappings. Linux's default vm.max_map_count allows a
# process 65,530, and LLVM aborts the process when they run out.
MAX_FUNCTION_COUNT = 4096

# LLVM's JITLink linker keeps an object's sections adjacent, which allows 32-bit relative addresses
# (the small code model). llvmlite's Windows build lacks it, so there addresses are 64 bits wide.
_HAS_JIT_LINK = os.name != "nt"
_addresses_by_symbol: dict[str, int] = {}
# LLVM never releases a library's name, even if linking fails or is interrupted. So each attempt
# takes a new name.
_library_ids = itertools.count()


def link_function(function: ir.Function) -> str:
    """Compiles a function and links it into this process, unless equal code is linked already.

    This is not thread-safe: `functions.compile_function` holds a lock around it. It may be
    interrupted at any point, because its last step is the only one that records anything.

    Args:
        function: The only function that its module defines. The module may also declare
            functions of the C library, and symbols that earlier calls returned.

    Returns:
        The function's symbol: its name and a hash of its IR, so the same in every process.

    Raises:
        CodeLimitError: The function is new, and `MAX_FUNCTION_COUNT` functions are linked.
        CompilerError: llvmlite failed.
    """
    source = call_llvmlite(str, function.module)
    symbol = f"{function.name}_{hashlib.sha256(source.encode()).hexdigest()[:24]}"
    if symbol in _addresses_by_symbol:
        return symbol
    if len(_addresses_by_symbol) >= MAX_FUNCTION_COUNT:
        raise CodeLimitError(
            f"this process has reached its limit of {MAX_FUNCTION_COUNT} compiled functions"
        )
    key = call_llvmlite(compute_cache_key, source)
    code = disk_cache.read_entry(key)
    if code is None:
        code = call_llvmlite(compile_object, source)
        disk_cache.write_entry(key, code)
    _addresses_by_symbol[symbol] = call_llvmlite(_link_object, code, function)
    return symbol


def get_address(symbol: str) -> int:
    """Returns the address of the function for which `link_function` returned `symbol`."""
    return _addresses_by_symbol[symbol]


def compute_cache_key(source: str) -> str:
    """Returns a string of everything that the object code for the IR in `source` depends on."""
    processor = host.get_processor()
    versions = (llvmlite.__version__, llvm.llvm_version_info)
    target = (processor.triple, processor.name, host.format_features(processor))
    return repr((versions, target, source))


def compile_object(source: str) -> bytes:
    """Compiles the IR in `source` to an object file for this processor."""
    machine = get_target_machine(host.get_processor())
    return bytes(machine.emit_object(optimize_module(source, machine)))


def optimize_module(source: str, machine: llvm.TargetMachine) -> llvm.ModuleRef:
    """Parses the IR in `source`, and optimises it for `machine`.

    Tracing has already inlined, unrolled and vectorised the code. So these few passes only move
    variables from the stack to registers, fold constants and delete dead code.
    """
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
    """Returns LLVM's code generator for `processor`."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_triple(processor.triple)
    return target.create_target_machine(
        processor.name,
        host.format_features(processor),
        opt=2,
        reloc="pic" if _HAS_JIT_LINK else "static",
        codemodel="small" if _HAS_JIT_LINK else "jitdefault",
        jit=True,
    )


def _link_object(code: bytes, function: ir.Function) -> int:
    """Loads `code`, which was compiled from `function`, and returns the function's address."""
    linker = llvm.JITLibraryBuilder()
    linker.add_object_img(code)
    linker.add_current_process()  # This resolves the functions of the C library.
    for callee in function.module.globals.keys() & _addresses_by_symbol.keys():
        linker.import_symbol(callee, _addresses_by_symbol[callee])
    linker.export_symbol(function.name)
    library = linker.link(_get_jit(), f"library_{next(_library_ids)}")
    library.detach()  # Otherwise the code would be unloaded when `library` is collected.
    return int(library[function.name])


@cache
def _get_jit() -> llvm.LLJIT:
    # If a security policy forbids executable memory, this raises. Linking would crash instead.
    llvm.check_jit_execution()
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    jit = llvm.create_lljit_compiler(use_jit_link=_HAS_JIT_LINK)
    # This extra reference leaks `jit`. Its destructor would unload code that XLA's threads may
    # still be running while Python exits.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(jit))
    return jit
