"""A kopf operator that makes a Widget's workers, which are ConfigMaps with generated names."""

import json
import os
import subprocess

import kopf


@kopf.on.startup()
async def configure(settings, **_):
    settings.posting.enabled = False
    settings.scanning.disabled = True


@kopf.on.create("test.example.com", "v1", "widgets")
def hire(spec, **_):
    for _number in range(spec["size"]):
        worker = {"apiVersion": "v1", "kind": "ConfigMap", "data": {"by": "kopf"}}
        kopf.adopt(worker)
        command = [os.environ["KUBECTL"], "create", "--cache-dir=", "-f", "-"]
        subprocess.run(command, input=json.dumps(worker), text=True, check=True)
