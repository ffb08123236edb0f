"""Lets `import flash_attn` find the drop-ins, and the helpers that other libraries use."""

import sys
from collections.abc import Iterator
from importlib import import_module, metadata
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from os import PathLike
from types import ModuleType
from typing import Any

_DROP_IN, _DROP_IN_3 = (f"numba_fa.integrations.flash_attn{x}" for x in ("", "_3"))

# Each stand-in has the names that these modules of ours export. Packages come before their modules.
_MODULES = {
    "flash_attn": [_DROP_IN],
    "flash_attn.flash_attn_interface": [_DROP_IN, f"{__name__}.passes"],
    "flash_attn.bert_padding": [f"{__name__}.padding"],
    "flash_attn.layers": [],
    "flash_attn.layers.rotary": [f"{__name__}.rotary"],
    "flash_attn_3": [],
    "flash_attn_3.flash_attn_interface": [_DROP_IN_3],
    "flash_attn_interface": [_DROP_IN_3],
}
_DISTRIBUTIONS = {"flash_attn": "2.8.3", "flash_attn_3": "3.0.0"}


def install() -> None:
    """Make `import flash_attn` and `import flash_attn_interface` give numba_fa's, in this process.

    Call it before importing a library that looks for flash-attn. Nothing is written to disk.

    Raises:
        RuntimeError: If the real package has already been imported.
    """
    if _Finder in sys.meta_path:
        return
    for name in _MODULES:
        if sys.modules.get(name) is not None:
            raise RuntimeError(
                f"{name} has already been imported, so some code would keep using it; call "
                "install() before anything imports it"
            )
    modules = {name: _stand_in(name) for name in _MODULES}
    for name, module in modules.items():
        package, _, child = name.rpartition(".")
        if package:
            setattr(modules[package], child, module)
    sys.modules.update(modules)
    sys.meta_path.insert(0, _Finder)  # first, so that it hides an installed flash-attn's version


def _stand_in(name: str) -> ModuleType:
    is_package = any(other.startswith(f"{name}.") for other in _MODULES)
    module = module_from_spec(ModuleSpec(name, None, origin="numba_fa", is_package=is_package))
    for source in map(import_module, _MODULES[name]):
        vars(module).update({x: getattr(source, x) for x in source.__all__ if x != "install"})
    if name in _DISTRIBUTIONS:
        vars(module)["__version__"] = _DISTRIBUTIONS[name]
    return module


class _Distribution(metadata.Distribution):
    """transformers and diffusers ask `importlib.metadata` before they import flash-attn."""

    def __init__(self, name: str) -> None:
        modules = [name, "flash_attn_interface"] if name == "flash_attn_3" else [name]
        self._files = {
            "METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {_DISTRIBUTIONS[name]}\n",
            "top_level.txt": "\n".join(modules),
        }

    def read_text(self, filename: str) -> str | None:
        return self._files.get(filename)

    def locate_file(self, path: str | PathLike[str]) -> Any:
        raise FileNotFoundError(f"numba_fa stands in for {self.name}, which has no file {path}")


class _Finder:
    @staticmethod
    def find_spec(*_: Any) -> None:
        """The stand-ins are all in `sys.modules` already."""

    @staticmethod
    def find_distributions(context: Any = None) -> Iterator[_Distribution]:
        wanted = (getattr(context, "name", None) or "").lower().replace("-", "_")
        return (_Distribution(name) for name in _DISTRIBUTIONS if wanted in ("", name))
