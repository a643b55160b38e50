"""Naming the `nn.Module` that allocates a block, where the program's own line says too little.

Paths are noted while a model is put together, so that no hook is needed around its calls.
"""

import functools
import re
import weakref
from typing import Any, NamedTuple

_INDEX = re.compile(r"(?<![^.])\d+(?![^.])")
LONGEST_PATH = 200


class _Entry(NamedTuple):
    path: str
    parent: "weakref.ref[Any]"
    reference: "weakref.ref[Any]"  # It forgets the module when that dies.


_entries: dict[int, _Entry] = {}  # By the module's address.


def _forget(set_path: Any, entries: dict[int, _Entry], address: int, _: object) -> None:
    """It may run while the interpreter ends, so it uses no global."""
    entries.pop(address, None)
    set_path(address, b"")


def _name_all(top: object, name: str, child: object) -> None:
    """A copied module has not told of its parts, so all that is below `child` is named anew. A
    module with several parents goes by the first, for as long as that one lives."""
    from . import _frames

    above = _entries.get(id(top))
    waiting = [(top, f"{above.path}.{name}" if above else name, child)]
    seen = {id(top)}
    for parent, path, module in waiting:
        address = id(module)
        known = _entries.get(address)
        is_anothers = known and id(known.parent()) not in (id(parent), id(None))
        if address in seen or is_anothers or not type(module).__weakrefoffset__:
            continue
        seen.add(address)
        forget = functools.partial(_forget, _frames.set_module_path, _entries, address)
        _entries[address] = _Entry(path, weakref.ref(parent), weakref.ref(module, forget))
        text = _INDEX.sub("*", path[-LONGEST_PATH:] if path.isprintable() else "")
        _frames.set_module_path(address, text.encode())
        if isinstance(parts := _frames.attributes(module).get("_modules"), dict):
            waiting += [(module, f"{path}.{key}", part) for key, part in parts.items()]


def note_module_paths() -> None:
    import torch
    from torch.nn.modules.module import register_module_module_registration_hook

    try:
        from . import _frames
    except ImportError:
        return  # record_lines has warned of that.

    def on_registration(parent: object, name: str, child: object) -> None:
        # `self.layers[:count]` registers every layer again, in each forward pass.
        if not torch.compiler.is_compiling() and id(child) not in _entries:
            _name_all(parent, name, child)

    _frames.set_module_call(torch.nn.Module._wrapped_call_impl.__code__)
    register_module_module_registration_hook(on_registration)
