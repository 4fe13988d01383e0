"""Compiles the Metal source that MLX generates into a shared library that runs on the CPU."""

import functools
import hashlib
import importlib.util
import os
import platform
import re
import subprocess
import sys
import tempfile
from pathlib import Path

INCLUDE = Path(__file__).parent / "include"

_THREADGROUP_VARIABLE = re.compile(r"\bthreadgroup\s+([\w:<>, ]+?)\s+(\w+)\s*((?:\[[^;]*\])?);")
# This matches the line with which MLX instantiates a templated kernel.
_INSTANCE = re.compile(r"template \[\[host_name.*decltype\((.*)\) .*;")
_FORBIDDEN = re.compile(r"\b(double|long\s+long|std\s*::|new|delete|goto|virtual|throw)\b")
# These give the spelling of Metal's address spaces in plain C++ and in C++ for OpenCL.
_HOST_SPACES = {"device": "", "constant": "", "threadgroup": "", "thread": ""}
_OPENCL_SPACES = {
    "device": "__global",
    "constant": "__constant",
    "threadgroup": "__local",
    "thread": "__private",
}


class ShaderError(RuntimeError):
    """A shader that Apple's compiler or GPU would reject, or that has undefined behaviour."""


def build(source: str, counts_loads: bool = False) -> Path:
    """Check a kernel's source, compile it, and return the path of the shared library.

    Libraries are cached in vLLM's cache folder under a hash of the source. With `counts_loads`,
    the library is instrumented to count the bytes that the kernel loads.
    """
    digest = hashlib.sha256(_emulator_source() + source.encode()).hexdigest()
    root = Path(os.environ.get("VLLM_CACHE_ROOT", "~/.cache/vllm")).expanduser()
    library = root / "metal_emulator" / f"{digest}{'-counting' * counts_loads}.so"
    if library.exists():
        return library
    source = re.sub(r"//.*|#include <metal_\w+>", "", source)
    _check_metal_rules(source)
    library.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=library.parent) as folder:
        _run_zig(
            *("clang", "-x", "c++", "-std=c++17", "-O2", "-mf16c", "-ffp-contract=off", "-fPIC"),
            *("-fno-exceptions", "-fno-strict-aliasing", "-fvisibility=hidden", "-w"),
            *("-fsanitize=array-bounds,alignment,signed-integer-overflow", "-nostdinc"),
            *["-fsanitize-coverage=func,trace-loads"] * counts_loads,
            *("-fsanitize-minimal-runtime", f"-I{INCLUDE}", "-c", "-", "-o", f"{folder}/kernel.o"),
            source=_host_source(source),
        )
        _run_zig("ld.lld", "-shared", f"{folder}/kernel.o", "-o", f"{folder}/kernel.so")
        Path(folder, "kernel.so").replace(library)
    return library


def _check_metal_rules(source: str) -> None:
    """Raise `ShaderError` for source that is valid C++ but not valid Metal.

    C++ for OpenCL has the same four address spaces as Metal, so clang checks them in that mode.
    """
    if forbidden := _FORBIDDEN.search(source):
        raise ShaderError(f"Metal has no `{forbidden[1]}`")
    if _THREADGROUP_VARIABLE.search(source.partition("[[kernel]]")[0]):
        raise ShaderError("only a kernel function may declare a threadgroup variable")
    # OpenCL allows threadgroup variables only in an OpenCL kernel function, which this is not, so
    # each one becomes a reference into that address space.
    source = _THREADGROUP_VARIABLE.sub(r"auto& \2 = *(threadgroup \1(*)\3)0;", source)
    source = _INSTANCE.sub(r"template decltype(\1) \1;", source)
    tree = _run_zig(
        *("clang", "-x", "clcpp", "-cl-no-stdinc", "-nostdinc", "-target", "spir64", "-w"),
        *("-fsyntax-only", "-Xclang", "-ast-dump", "-Xclang", "-ast-dump-filter=shader"),
        *(f"-I{INCLUDE}", "-"),
        source=_translate(source, _OPENCL_SPACES),
    )
    if unqualified := re.search(r"VarDecl .* (\w+) '[^'\n]*__generic", tree):
        raise ShaderError(f"the pointer or reference `{unqualified[1]}` has no address space")
    if variable := re.search(r"VarDecl .* (\w+) '(?:const )?__global [^*&'\n]*'", tree):
        raise ShaderError(f"`{variable[1]}` outlives a thread, so it must be `constant`")


def _host_source(source: str) -> str:
    """Return the kernel as plain C++, with the `run_kernel` function that scheduler.h calls.

    That function passes the kernel its buffers and the attributes of the current thread.
    """
    instance = _INSTANCE.search(source)
    signature = source.rpartition("[[kernel]] void ")[2]
    name, _, parameters = signature.partition(") {")[0].partition("(")
    arguments = []
    for type_name, attribute in re.findall(r"(\w+[*&]?) \w+ \[\[(.*?)\]\]", parameters):
        if not attribute.startswith("buffer"):
            arguments.append(f"self.{attribute}")
        else:
            pointer = f"({type_name[:-1]}*)buffers[{attribute.removeprefix('buffer')}]"
            arguments.append(f"*{pointer}" if type_name.endswith("&") else pointer)
    source = _THREADGROUP_VARIABLE.sub(
        r'static __attribute__((used, section("threadgroup_memory"))) \1 \2\3;',
        _INSTANCE.sub("", source),
    )
    return f"""{_translate(source, _HOST_SPACES)}
#include <scheduler.h>
void emulator::run_kernel(void** buffers, const Thread& self) {{
  shader::{instance[1] if instance else name}({", ".join(arguments)});
}}"""


def _translate(source: str, spaces: dict[str, str]) -> str:
    """Return `source` without Metal's attributes, and with its address spaces respelled."""
    source = re.sub(r"\[\[[a-z].*?\]\]", "", source)
    source = re.sub(rf"\b({'|'.join(spaces)})\b", lambda word: spaces[word[0]], source)
    return f'#include <metal_stdlib>\nnamespace shader {{\n#line 1 "shader"\n{source}\n}}'


@functools.cache
def _emulator_source() -> bytes:
    """Return this file and the headers, so that a change to them invalidates cached libraries."""
    return b"".join(path.read_bytes() for path in (Path(__file__), *sorted(INCLUDE.iterdir())))


def require_toolchain() -> Path:
    """Return the path of zig, which bundles clang and a linker. Raise if the emulator can't run."""
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        raise RuntimeError(
            "The shader emulator runs only on Linux x86-64. Set METAL_PLUGIN_BACKEND to "
            "`portable`, or to `metal` on a Mac."
        )
    package = importlib.util.find_spec("ziglang")
    if package is None or package.origin is None:
        raise RuntimeError("The shader emulator needs a compiler. Run: pip install ziglang")
    return Path(package.origin).with_name("zig")


def _run_zig(*arguments: str, source: str = "") -> str:
    """Run one of zig's tools with `source` as its standard input, and return its output."""
    command = [str(require_toolchain()), *arguments]
    process = subprocess.run(command, input=source, capture_output=True, text=True)
    if process.returncode:
        raise ShaderError(process.stderr)
    return process.stdout
