"""Under device cgroups, the card that opens is the card that was placed. These run Flux's own mapper."""

import json
import subprocess

import pytest
from device_cgroup_support import SITE_MAPPER
from flux_support import needs_flux
from support import EVERY_XML, r_dict, write, xml

from rverify import load_topology
from rverify.plugins.fluxcore.load_paths import LOAD_DIR
from rverify.rspec.scheduling import GpuShare, JobShare, NodeShare, with_share
from rverify.topology.reader import read_xml
from rverify.topology.restrict import loadable_xml

pytestmark = needs_flux

WITH_CORES = [pytest.param(path, id=path.stem) for path in EVERY_XML if load_topology(path).cores]
MAP_EACH = f"""
import json, runpy, sys
runpy.run_path({str(LOAD_DIR / "bootstrap.py")!r})
from rverify.plugins.fluxcore.broker.device_mapper import pci_mapper_class
{SITE_MAPPER}
def allowed(mapper, gpu):
    try:
        return mapper.map_gpus(gpu)["DeviceAllow"].replace(" rw", "").split(",")
    except OSError as error:
        return str(error)

text = sys.stdin.read()
mapper = pci_mapper_class(Mapper)(text) if sys.argv[1] == "ours" else Mapper(text)
print(json.dumps([allowed(mapper, gpu) for gpu in sys.argv[2:]]))
"""
# Map each R with one class, as rank 1: Flux's own, or the site's with rverify's correction under it.
MAP_JOBS = f"""
import json, runpy, sys
import flux.sdexec.map
from flux.resource import ResourceSet
request = json.load(sys.stdin)
if request["class"] != "Flux's":
    runpy.run_path({str(LOAD_DIR / "bootstrap.py")!r})
    from rverify.plugins.fluxcore.broker.device_mapper import pci_mapper_class
    flux.sdexec.map.HwlocMapper = pci_mapper_class(flux.sdexec.map.HwlocMapper)
{SITE_MAPPER}
mapper = globals().get(request["class"], Mapper)(request["xml"], 1)

def properties(r):
    try:
        return mapper.map(r, extra_properties={{"MemoryMax": "64G", "MemoryHigh": "90%"}})
    except OSError as error:
        return str(error)

forms = {{"text": json.dumps, "dict": dict, "object": ResourceSet}}
print(json.dumps([properties(forms[request["form"]](r)) for r in request["jobs"]]))
"""


def map_jobs(path, jobs, mapper_class="Mapper", form="text"):
    """The systemd properties of each job on rank 1, or the text of its error."""
    request = {"xml": loadable_xml(read_xml(path), str(path)), "jobs": jobs, "class": mapper_class, "form": form}
    return json.loads(subprocess.check_output(["flux", "python", "-c", MAP_JOBS], input=json.dumps(request), text=True))


def job_r(whole=(), in_properties=(), scheduling=None, hosts=("node1",)):
    """The R of a job with one core on each of these hosts. The last is rank 1, and the GPUs are those of that rank."""
    execution = {
        "R_lite": [{"rank": "1", "children": {"core": "0", **({"gpu": ",".join(map(str, whole))} if whole else {})}}],
        "nodelist": list(hosts),
        "properties": {f"+rverify-shared-gpu{gpu_id}": "1" for gpu_id in in_properties},
    }
    if len(hosts) == 2:
        execution["R_lite"].insert(0, {"rank": "0", "children": {"core": "0"}})
    return {"version": 1, "execution": execution, **({} if scheduling is None else {"scheduling": scheduling})}


def record(*nodes, sessions=1):
    """An `R.scheduling` from pairs of a host and its GPUs."""
    shares = [NodeShare(host, tuple(GpuShare(gpu_id, sessions) for gpu_id in gpu_ids)) for host, gpu_ids in nodes]
    return with_share(None, JobShare(tuple(shares)).to_dict())


def mapped(path, whose="ours"):
    """What is allowed for each GPU."""
    ids = map(str, load_topology(path).gpu_ids)
    text = loadable_xml(read_xml(path), str(path))
    return json.loads(subprocess.check_output(["flux", "python", "-c", MAP_EACH, whose, *ids], input=text, text=True))


@pytest.mark.parametrize("path", WITH_CORES)
def test_each_gpu_opens_its_own_files(path):
    for gpu, allowed in zip(load_topology(path).gpus, mapped(path)):
        if gpu.partition is not None and gpu.device_files:
            assert allowed == ["/dev/control", *gpu.device_files]
        elif gpu.partition is not None and gpu.vendor != "intel":
            assert "nothing records the device files" in allowed
        else:
            assert allowed == [f"/dev/dri/of-{gpu.pci}", "/dev/control", *gpu.device_files]


@pytest.mark.parametrize("path", WITH_CORES)
def test_a_shared_gpu_opens_what_a_whole_one_does_and_the_rest_is_as_under_flux(path):
    ids = list(load_topology(path).gpu_ids)
    choices = [[], *([gpu_id] for gpu_id in ids), ids[::2], ids]
    jobs = [job_r(whole=gpus) for gpus in choices]
    jobs += [job_r(in_properties=gpus) for gpus in choices]
    jobs += [job_r(scheduling=record(("node1", gpus))) for gpus in choices]
    jobs += [job_r(whole=gpus[:1], in_properties=gpus[1:]) for gpus in choices]
    results = map_jobs(path, jobs)
    whole = results[: len(choices)]
    assert results == whole * 4

    (under_flux,) = map_jobs(path, [job_r(in_properties=ids)], "Flux's")
    assert under_flux.keys() == {"AllowedCPUs", "AllowedMemoryNodes", "DevicePolicy", "MemoryMax", "MemoryHigh"}
    assert whole[0] == under_flux
    for gpus, properties in zip(choices, whole):
        if isinstance(properties, str):
            assert "nothing records the device files" in properties
        elif gpus:
            assert properties == {**under_flux, "DeviceAllow": properties["DeviceAllow"]}


@pytest.mark.parametrize("form", ["text", "dict", "object"])
@pytest.mark.parametrize("site_class", ["OwnGpus", "OwnMap", "OwnFinalize"])
def test_a_sites_overrides_get_the_shared_gpus_too(site_class, form):
    whole, shared = map_jobs(xml("two-socket"), [job_r(whole=[2]), job_r(in_properties=[2])], site_class, form)
    assert shared == whole
    assert shared["SiteGpus"] == "2"


def test_a_rank_opens_only_its_own_shared_gpus():
    other_ranks = job_r(in_properties=[2], hosts=("node0", "node1"))
    other_ranks["execution"]["properties"]["+rverify-shared-gpu0"] = "0"
    by_host = job_r(scheduling=record(("node0", [0]), ("node1", [2])), hosts=("node0", "node1"))
    on_one_host = record(("node1", [0]), ("node1", [2]))
    by_position = job_r(scheduling=on_one_host, hosts=("node1", "node1"))
    whole, *shared = map_jobs(xml("two-socket"), [job_r(whole=[2]), other_ranks, by_host, by_position])
    assert shared == [whole] * 3

    # Cut down to one rank, the record does not say which of the host's entries is that rank's.
    none, ambiguous = map_jobs(xml("two-socket"), [job_r(), job_r(scheduling=on_one_host)])
    assert ambiguous == none


def test_a_record_that_is_not_a_share_of_this_job_opens_nothing_and_stops_nothing():
    shared = record(("node1", [2]))["rverify"]
    records = [
        {**shared, "version": 2},
        "text",
        None,
        {"version": 1},
        {"version": 1, "hosts": {"node1": 7}},
        {"version": 1, "hosts": {"node1": [{"gpus": [{"id": -1, "sessions": 1}]}]}},
        {"version": 1, "hosts": {"node1": [{"gpus": [{"id": 10**30, "sessions": 1}]}]}},
        record(("node0", [2]))["rverify"],
        record(("node1", [2]), sessions=None)["rverify"],  # an enclosing job's whole GPU
    ]
    schedulings = [*({"rverify": value} for value in records), "rverify", {"graph": {"nodes": ["rverify"]}}]
    odd_property = job_r(in_properties=["", "x", "-1", 10**30])
    jobs = [odd_property, *(job_r(scheduling=value) for value in schedulings)]
    none, *results = map_jobs(xml("two-socket"), [job_r(), *jobs])
    assert results == [none] * len(jobs)
    whole, *results = map_jobs(xml("two-socket"), [job_r([1]), *(job_r([1], (), value) for value in schedulings)])
    assert results == [whole] * len(schedulings)


def test_flux_alone_opens_other_cards():
    theirs, ours = (mapped(xml("l3-scrambled"), whose) for whose in ("Flux's", "ours"))
    assert sum(one[0] != other[0] for one, other in zip(theirs, ours)) == 6


def test_the_mapper_module_answers_by_identity_with_a_sites_own_class(start, tmp_path):
    write(tmp_path / "site_mapper.py", SITE_MAPPER)
    site = ["--conf=sdexec.mapper=site_mapper.Mapper", f"--conf=sdexec.mapper-searchpath={tmp_path}"]
    flux = start("l3-scrambled", options=site)
    flux.flux("module", "load", "sdexec-mapper")
    lookup = (
        f"import flux; print(flux.Flux().rpc('sdexec-mapper.lookup', {{'R': {r_dict(('0', '0', '0'))}}}).get_str())"
    )
    properties = json.loads(flux.flux("python", "-c", lookup))
    flux.flux("module", "remove", "sdexec-mapper")
    assert properties["DeviceAllow"].startswith(f"/dev/dri/of-{load_topology(xml('l3-scrambled')).gpu(0).pci} rw")
    assert properties["DevicePolicy"] == "closed"
