"""Lets `pickle` load the models that version 0.1.0 saved, when they lived in other modules."""

from __future__ import annotations

import sys

_OLD_MODULES = (
    "_agent_completions_create",
    "_balance_get",
    "_files_generate_upload_url",
    "_image_router_generate",
    "_jobs_cancel",
    "_jobs_events_list",
    "_jobs_get",
    "_jobs_list",
    "_jobs_result",
    "_jobs_status",
    "_me_get",
    "_open_balance",
    "_open_catalog",
    "_open_estimate",
)


def register_old_modules(package: str) -> None:
    """Make each old module another name for `package`, which has every model."""
    sys.modules.update({f"{package}.{name}": sys.modules[package] for name in _OLD_MODULES})
