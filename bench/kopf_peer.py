"""The job, on kopf: an async handler, and no events."""

from typing import Any

import kopf


@kopf.on.startup()
async def configure(settings: kopf.OperatorSettings, **_: Any) -> None:
    settings.posting.enabled = False


@kopf.on.create("bench.example.com", "v1", "things")
async def copy(spec: kopf.Spec, patch: kopf.Patch, **_: Any) -> None:
    patch.status["size"] = spec["size"]
