"""Sites' mapper classes, and shorthand for an instance that is configured for device cgroups."""

import json

# This machine has no such cards, so each stands for its files by its address.
SITE_MAPPER = """
from flux.resource import ResourceSet
from flux.sdexec.map import HwlocMapper, ResourceMapper

def gpus_in(R):
    return ResourceSet(R.encode() if isinstance(R, ResourceSet) else R).to_dict()["execution"]["R_lite"][0]["children"]

class Mapper(HwlocMapper):
    def _discover_gpu_devices(self, address):
        return [f"/dev/dri/of-{address} rw", "/dev/control rw"]

class OwnGpus(Mapper):
    def map_gpus(self, gpus):
        return {"SiteGpus": gpus}

class OwnMap(Mapper):
    def map(self, R, extra_properties=None):
        return {"SiteGpus": gpus_in(R).get("gpu")}

class OwnFinalize(Mapper):
    def finalize_properties(self, properties, R, extra_properties=None):
        properties["SiteGpus"] = gpus_in(R).get("gpu")
        return super().finalize_properties(properties, R, extra_properties=extra_properties)

class Unrelated(ResourceMapper):
    def __init__(self, xml, rank):
        super().__init__(rank)
"""


def reconfigure(flux, table, **values):
    """Change keys in one table of a running instance's configuration."""
    config = json.loads(flux.flux("config", "get"))
    config[table].update({key.replace("_", "-"): value for key, value in values.items()})
    (flux.instance.folder / "new-config.json").write_text(json.dumps(config))
    flux.out("sh", "-c", "flux config load < new-config.json")
