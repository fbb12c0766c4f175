"""A script that prints the public API of the `sume_client` that it finds, as JSON."""

import importlib
import inspect
import json
import re
import typing

import sume_client

MODULES = ("sume_client", "sume_client.models", "sume_client.langgraph", "sume_client.testing")


def type_name(hint):
    """Name a type without its module, because modules may move."""
    return re.sub(r"(?:\w+\.)+(?=\w)", "", repr(hint)) if hint is not None else "None"


def signature(function, *, with_types):
    hints = typing.get_type_hints(function) if with_types else {}
    parameters = {
        each.name: {
            "kind": each.kind.name,
            "default": "required" if each.default is each.empty else default_name(each.default),
            "type": type_name(hints.get(each.name)),
        }
        for each in inspect.signature(function).parameters.values()
    }
    return {
        "parameters": parameters,
        "returns": type_name(hints.get("return")),
        "async": inspect.iscoroutinefunction(function),
    }


def default_name(value):
    return re.sub(r" at 0x\w+", "", repr(value))


def generated_methods(prefix, resource):
    for name in dir(resource):
        member = None if name.startswith("_") else getattr(resource, name)
        if type(member).__name__.endswith("Resource"):
            yield from generated_methods(f"{prefix}.{name}", member)
        elif "." in prefix and inspect.ismethod(member):
            yield f"{prefix}.{name}", signature(member, with_types=True)


def describe():
    api = {"names": [], "generated": {}, "hand_written": {}, "fields": {}}
    for client in (sume_client.Sume, sume_client.AsyncSume):
        api["generated"].update(generated_methods(client.__name__, client(api_key="sume_live_x")))
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            value, place = getattr(module, name), f"{module.__name__}.{name}"
            api["names"].append(place)
            if module is sume_client.models:
                hints = typing.get_type_hints(value).items()
                api["fields"] |= {f"{name}.{field}": type_name(hint) for field, hint in hints}
            elif inspect.isfunction(value):
                api["hand_written"][place] = signature(value, with_types=False)
            elif isinstance(value, type):
                api["names"] += [f"{place}.{each}" for each in dir(value) if each[0] != "_"]
                for member, function in inspect.getmembers(value, inspect.isroutine):
                    is_ours = (getattr(function, "__module__", "") or "").startswith("sume_client")
                    if is_ours and (member == "__init__" or member[0] != "_"):
                        described = signature(function, with_types=False)
                        api["hand_written"][f"{place}.{member}"] = described
    return api


print(json.dumps(describe()))
