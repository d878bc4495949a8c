"""A kopf operator for Widgets. It gets stuck in the way that a Widget's mode says."""

import logging

import kopf

WIDGETS = ("test.example.com", "v1", "widgets")


@kopf.on.startup()
async def configure(settings, **_):
    settings.posting.enabled = False
    settings.scanning.disabled = True


@kopf.on.create(*WIDGETS)
async def reserve(**_):
    pass


@kopf.on.create(*WIDGETS)
async def provision(spec, **_):
    async def disk(**_):
        return "disk-1"

    async def server(**_):
        if spec.get("mode") == "stuck-in-create":
            raise kopf.TemporaryError("no capacity", delay=600)

    await kopf.execute(fns={"disk": disk, "server": server})


@kopf.on.update(*WIDGETS, field="spec.size")
async def resize(new, **_):
    if new == 500:
        raise kopf.TemporaryError("no capacity", delay=600)


@kopf.on.update(*WIDGETS)
async def audit(name, spec, **_):
    logging.getLogger(__name__).warning("audited %s %s", name, spec.get("size"))


@kopf.on.delete(*WIDGETS)
async def deprovision(spec, **_):
    if spec.get("mode") == "stuck-in-delete":
        raise kopf.TemporaryError("still draining", delay=600)
