"""An API in which every method, argument, model and field has its public name."""

from __future__ import annotations

from dataclasses import dataclass

from codegen.api.routes import Api
from codegen.api.shapes import Record
from codegen.api.sharing import Sharing, share
from codegen.names.finder import merge_split_models
from codegen.names.lock import Lock
from codegen.names.methods import Method, name_methods
from codegen.names.models import Model, name_models


@dataclass(frozen=True)
class NamedApi:
    api: Api
    methods: list[Method]
    models: dict[Record, Model]
    sharing: Sharing
    #: The old lock with the new names added. Nothing is ever taken out of it.
    lock: Lock

    def model(self, record: Record) -> Model:
        return self.models[self.sharing[record]]


def name_api(api: Api, lock: Lock) -> NamedApi:
    sharing = share(api.routes)
    methods, method_entries = name_methods(api.routes, lock.methods)
    merge_split_models(methods, sharing, lock.models)
    models, model_entries = name_models(methods, sharing, lock.models)
    lock = Lock(source=lock.source, methods=method_entries, models=model_entries)
    return NamedApi(api, methods, models, sharing, lock)
