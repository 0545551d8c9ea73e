"""Finding, without running them, the programs and Python modules that a user's model calls."""

import ast
import re
import shutil
import sys
from collections.abc import Iterable, Iterator, Sequence
from importlib.machinery import EXTENSION_SUFFIXES, PathFinder
from importlib.util import find_spec
from pathlib import Path

_SYSTEM_DIRECTORIES = tuple(map(Path, ("/bin", "/sbin", "/usr/bin", "/usr/sbin")))
"""Their programs belong to the operating system, and may differ between nodes."""
_LIBRARY_DIRECTORIES = {"site-packages", "dist-packages"}
_MAX_SCRIPT_BYTES = 1_000_000
_WORD = re.compile(r"[\w./+-]+")
_COMMENT = re.compile(r"(?:^|\s)#.*")


def split_words(script: str) -> list[str]:
    """Return the words of the shell `script` that may name a program or a file."""
    return _WORD.findall(_COMMENT.sub("", script))


def find_programs(words: Iterable[str], scripts: Iterable[Path], search_path: str) -> list[Path]:
    """Return the user's programs and modules that `words` or `scripts` call, at any depth.

    `words` are those of a command, and `search_path` is the value of PATH under which it runs.
    """
    programs: set[Path] = set()
    pending = [*scripts, *_resolve_words(words, search_path)]
    while pending:
        if (program := pending.pop()) in programs:
            continue
        programs.add(program)
        content = program.read_bytes() if program.stat().st_size <= _MAX_SCRIPT_BYTES else b""
        if program.suffix == ".py" or re.match(rb"#!.*python", content):
            programs.update(find_imported_files(program))
        elif b"\0" not in content:
            pending += _resolve_words(split_words(content.decode(errors="replace")), search_path)
    return sorted(programs)


def _resolve_words(words: Iterable[str], search_path: str) -> Iterator[Path]:
    """Yield the programs, outside the system's, that `words` name on PATH or by absolute path."""
    for word in set(words):
        if word.startswith("/") and word.endswith((".py", ".sh")) and Path(word).is_file():
            yield Path(word)
        elif word.startswith("/") or "/" not in word:
            program = shutil.which(word, path=search_path)
            if program and Path(program).resolve().parent not in _SYSTEM_DIRECTORIES:
                yield Path(program).absolute()


def find_imported_files(script: Path) -> list[Path]:
    """Return the Python file `script` and the user's modules that it imports, at any depth.

    A package counts whole. The standard library and packages from an index do not count.
    """
    files, seen_names = [script], {*sys.stdlib_module_names, "sigmatune"}
    directories = [str(script.resolve().parent)]
    for file in files:  # grows as modules are found
        nodes = _parse_nodes(file)
        directories += _find_added_directories(nodes, file)
        for name in sorted(set(_find_imported_names(nodes)) - seen_names):
            seen_names.add(name)
            files += _find_module_files(name, directories)
    return files


def _parse_nodes(file: Path) -> list[ast.AST]:
    """Return the syntax nodes of `file`, or none if it is not valid Python source."""
    try:
        return list(ast.walk(ast.parse(file.read_bytes())))
    except SyntaxError, ValueError, OSError:
        return []


def _find_imported_names(nodes: Sequence[ast.AST]) -> Iterator[str]:
    """Yield the top-level names that `nodes` import, by statement or by `import_module`."""
    for node in nodes:
        match node:
            case ast.Import(names=aliases):
                yield from (alias.name.partition(".")[0] for alias in aliases)
            case ast.ImportFrom(module=str(name), level=0):
                yield name.partition(".")[0]
            case ast.Call(func=function, args=[ast.Constant(value=str(name)), *_]):
                if ast.unparse(function).endswith(("import_module", "__import__")):
                    yield from filter(None, name.split(".")[:1])


def _find_added_directories(nodes: Sequence[ast.AST], file: Path) -> list[str]:
    """Return the directories that `nodes` of `file` may add to `sys.path`: any that they name."""
    if not any(isinstance(n, ast.Attribute) and ast.unparse(n) == "sys.path" for n in nodes):
        return []
    texts = [n.value for n in nodes if isinstance(n, ast.Constant) and isinstance(n.value, str)]
    directory = file.resolve().parent
    candidates = (base / text for base in (directory, directory.parent) for text in ["", *texts])
    return [str(candidate) for candidate in candidates if candidate.is_dir()]


def _find_module_files(name: str, directories: Sequence[str]) -> list[Path]:
    """Return the files of the top-level module `name`, which `directories` may override."""
    spec = PathFinder.find_spec(name, [*directories, *sys.path])
    if not spec and name not in sys.modules:
        spec = find_spec(name)  # an editable installation has its own finder
    if not spec:
        return []
    roots = map(Path, spec.submodule_search_locations or filter(None, [spec.origin]))
    return [
        file
        for root in roots
        if not _is_from_index(root, name)
        for file in (root, *sorted(root.rglob("*")))
        if file.name.endswith((".py", *EXTENSION_SUFFIXES))
    ]


def _is_from_index(root: Path, name: str) -> bool:
    """Return whether the module `name` at `root` was installed from a package index (PEP 610)."""
    is_installed = root.parent.name in _LIBRARY_DIRECTORIES
    return is_installed and not any(root.parent.glob(f"{name}-*.dist-info/direct_url.json"))
