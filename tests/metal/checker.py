"""Refusing what Apple's compiler would refuse, as far as stock clang can tell. Nothing is run.

The address spaces become clang's own, and the other rules are patterns over the text and over its
syntax tree. They follow the Metal specification from memory, and some are stricter than it.
"""

import functools
import os
import re
import shutil
import subprocess
from pathlib import Path

import mlx.core as mx

HERE = Path(__file__).parent
CLANG = os.environ.get("CLANGXX") or shutil.which("clang++-19") or "clang++"  # Debian 12 has 14
FLAGS = ["-std=c++20", f"-I{HERE}", "-flax-vector-conversions=none", "-Wno-pass-failed"]
FLAGS += ["-Wno-unknown-attributes", "-Wno-duplicate-decl-specifier"]
KERNELS = Path(mx.__file__).parent / "include/mlx/backend/metal/kernels"
THREADGROUP_ARRAY = re.compile(r"\bthreadgroup\s+([\w<>, ]+?)\s+(\w+)((?:\[[^;]*\])?);")

_SPACES = {"thread", "threadgroup", "device", "constant", "auto"}
_IN_TEXT = {
    r"[^\x00-\x7f]": "MLX passes the source as ASCII",
    r"\[\[buffer\((3[1-9]|[4-9]\d)\)": "more than 31 buffers",
}
_IN_CODE = {
    r"\bstatic\s+(?!constexpr|constant|const constant|inline|METAL_FUNC)": "static variable",
    r"_barrier\((?![^)]*mem_threadgroup)": "a barrier that does not order threadgroup memory",
}
_IN_TREE = {
    r"ImplicitCastExpr.*'__bf16' <FloatingCast>$": "implicit conversion to bfloat",
    r"CompoundAssignOperator.*(bfloat\w*|__bf16)[^']*' lvalue.*ComputeResultTy=\S*'float'": (
        "implicit conversion to bfloat"
    ),
    r"(Decl|CastExpr).*'(const )?(long )?double\b|'(unsigned )?long long'": "double or long long",
    r"LambdaExpr|DecompositionDecl": "lambda or structured binding",
    r"VarDecl.* (half|bfloat|kernel|vertex|fragment) '": "a reserved word as a name",
    r"GotoStmt|CXXNewExpr|CXXThrowExpr|CXXTryStmt| virtual\b": "goto, new, throw or virtual",
    r"<AddressSpaceConversion>": "cast between address spaces",
    r"(CStyle|Functional)CastExpr.*'[^*]*' .*<BitCast>": "a vector cast that Metal reads otherwise",
}


class KernelError(RuntimeError):
    """A `RuntimeError`, as MLX raises for a kernel that does not compile."""


def run(command, text=None):
    options = "detect_stack_use_after_return=0:detect_leaks=0:redzone=512:symbolize=0"
    environment = os.environ | {"ASAN_OPTIONS": options}
    done = subprocess.run(command, input=text, capture_output=True, text=True, env=environment)
    if done.returncode:
        raise KernelError(done.stderr[:3000])
    return done.stdout


def translation_unit(source):
    source = re.sub(r"#include <metal_\w+>", "", source)
    # Clang takes no attributes on an explicit instantiation.
    source = re.sub(r"template \[\[host_name\(.*?\)\]\] \[\[kernel\]\]", "template", source)
    return f'#include <metal_stdlib>\nnamespace msl {{\n#line 1 "kernel"\n{source}\n}}\n'


def generated_source(kernel, inputs, **options):
    """Return the text that MLX would hand to Apple's compiler, and the kernel's name in it."""
    nodes = []
    mx.export_function(nodes.append, lambda *xs: kernel(inputs=list(xs), **options), *inputs)
    source = next(node["arguments"][1] for node in nodes if node.get("name") == "CustomKernel")
    name = re.search(r"decltype\((.*?)\) custom", source) or re.search(r"void (custom_\w+)", source)
    return source, name[1]


@functools.cache
def check(source):
    """Raise `KernelError` for the first rule that the source breaks."""
    code = re.sub(r"//.*", "", source)
    _refuse(_IN_TEXT, source)
    _refuse(_IN_CODE, code)
    header = code.split("[[kernel]]")[0]
    if THREADGROUP_ARRAY.search(header):
        raise KernelError("threadgroup memory declared outside the kernel")
    utils = (KERNELS / "utils.h").read_text()  # MLX puts it before every custom kernel
    theirs = re.findall(r"^(?:struct|(?:inline|METAL_FUNC) [\w<>, ]+) (\w+)[( ]", utils, re.M)
    if taken := set(theirs) & set(re.findall(r"(?:struct|\w) (\w+)(?:\([^()]*\))? \{", header)):
        raise KernelError(f"names that MLX's utils.h defines: {taken}")
    strict = ["-Werror=vla", "-Werror=c++17-extensions", "-Werror=pre-c++20-compat"]
    dump = ["-fsyntax-only", "-Xclang", "-ast-dump", "-Xclang", "-ast-dump-filter=msl"]
    unit = translation_unit(THREADGROUP_ARRAY.sub(r"static threadgroup \1 \2\3;", code))
    tree = run([CLANG, *FLAGS, "-DEMU_CHECK", *strict, *dump, "-isystem", HERE, "-xc++", "-"], unit)
    _refuse(_IN_TREE, tree)
    for name in set(re.findall(r"(?:VarDecl|FieldDecl).* (\w+) '[^']*[*&](?:const)?'", tree)):
        types = re.findall(rf"[;,({{}}]([\w\s]+)[*&]\s*{name}\s*[=,;)]", code)
        if any(not _SPACES & set(words.split()) for words in types):
            raise KernelError(f"pointer or reference without an address space: {name}")
    for name, kind in re.findall(r"^[|`]-VarDecl.* (\w+) '([^']*)'", tree, re.M):
        if "address_space(2)" not in kind:
            raise KernelError(f"program-scope variable outside `constant`: {name}")


def _refuse(rules, text):
    for pattern, what in rules.items():
        if found := re.search(pattern, text, re.M):
            raise KernelError(f"{what}: {found[0][:200]}")
