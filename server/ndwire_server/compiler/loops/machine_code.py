"""Compiles LLVM's text for this processor, and keeps a bounded number of compiled loops.

Only the compiler's thread may call this. llvmlite has one lock, which it holds while it compiles.
"""

import weakref
from functools import cache
from typing import Any

from ndwire._cache import SizedCache
from ndwire_server.compiler.loops.form import Loop
from ndwire_server.compiler.loops.llvm_printer import print_loop

# The cache keeps this many loops. Plans may keep others alive, up to the second number in all.
_CACHED_LOOPS, _MAX_LOOPS = 256, 1024


class TooMuchCode(Exception):
    """No more loops can be compiled until some plans are dropped."""


@cache
def _llvm() -> Any:
    from llvmlite import binding

    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    return binding


def has_feature(name: str) -> bool:
    """Says whether this processor has one of LLVM's features, such as "avx512f"."""
    return bool(_llvm().get_host_cpu_features().get(name))


class MachineCode:
    """A compiled function, which stays at its address for as long as this object lives."""

    def __init__(self, text: str, name: str = "main") -> None:
        llvm = _llvm()
        for key in [key for key, (owner, _) in _ENGINES.items() if not owner()]:
            _ENGINES.pop(key)[1].close()
        if len(_ENGINES) >= _MAX_LOOPS:
            raise TooMuchCode
        target = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
            llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten(), jit=True
        )
        with llvm.parse_assembly(text) as module, llvm.create_pipeline_tuning_options(1) as options:
            module.triple, module.data_layout = target.triple, str(target.target_data)
            module.verify()
            with (
                llvm.create_pass_builder(target, options) as builder,
                llvm.create_new_module_pass_manager() as passes,
            ):
                passes.add_sroa_pass()
                passes.add_simplify_cfg_pass()
                passes.add_loop_rotate_pass()
                passes.run(module, builder)
            image = target.emit_object(module)
        engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target)
        engine.add_object_file(llvm.ObjectFileRef.from_data(image))
        engine.finalize_object()
        self.address: int = engine.get_function_address(name)
        self.find = engine.get_function_address
        _ENGINES[id(engine)] = weakref.ref(self), engine


# Whichever thread drops a loop, its engine is closed here, so that no other waits for the lock.
_ENGINES: dict[int, tuple[weakref.ref[MachineCode], Any]] = {}
_LOOPS: SizedCache[Loop, MachineCode] = SizedCache(_CACHED_LOOPS)


def compiled(loop: Loop) -> MachineCode:
    """Compiles a loop, unless that has been done lately."""
    if not (code := _LOOPS.get(loop)):
        _LOOPS.put(loop, code := MachineCode(print_loop(loop)), 1)
    return code
