"""What lint says of files that Slurm refuses, drops or misreads: the code, the line and the cure."""

import pytest
from slurm_support import hybrid_xml, with_driver_facts
from support import write

from rverify import Card, Machine, parse_topology, synthesize
from rverify.plugins.slurm.conf.slurm_conf import SlurmConf
from rverify.plugins.slurm.lint.checks import lint
from rverify.topology.driver_info import DriverInfo

TWO = "Name=gpu File=/dev/nvidia[0-1]"
MPS = "Name=mps Count=8 File=/dev/nvidia[0-1]"
MIG = "Name=gpu Type=1g.5gb MultipleFiles=/dev/nvidia1,/dev/nvidia-caps/nvidia-cap{0}1,/dev/nvidia-caps/nvidia-cap{0}2"
MIG_LINES = f"Name=gpu Type=a100 File=/dev/nvidia0;{MIG.format(14)};{MIG.format(15)}"
A100S = Machine(cards=[Card(n, model="NVIDIA A100-SXM4-40GB") for n in (0, 1)])
PLAIN = synthesize(A100S)
# The driver's minors are not in PCI order.
DUMPED = with_driver_facts(A100S, **{f"nvml{n}": DriverInfo(device_files=(f"/dev/nvidia{1 - n}",)) for n in (0, 1)})


def findings(folder, gres, lines, node=None, version=None, types="gpu", shape="Sockets=2 CoresPerSocket=8"):
    write(folder / "gres.conf", lines.replace(";", "\n") + "\n")
    write(folder / "cgroup.conf", "ConstrainDevices=yes\n")
    conf = write(folder / "slurm.conf", f"TaskPlugin=task/cgroup\nGresTypes={types}\nNodeName=n {shape} Gres={gres}\n")
    return lint(SlurmConf(str(conf)), node and parse_topology(node), None, version).findings


def codes(found):
    """Join the findings' codes. Warnings end in a question mark. Those on locality and order are tested elsewhere."""
    marked = {f"{finding.code}?" if finding.severity == "warning" else finding.code for finding in found}
    return " ".join(sorted(marked - {"cores-not-given?", "gpu-order-ignored?"}))


@pytest.mark.parametrize(
    ("gres", "lines", "code", "fragment"),
    [
        ("gpu:2", f"{TWO} Core=0-7", "bad-syntax", "gres.conf:1: Slurm knows no key 'core'"),
        ("gpu:2", f"{TWO};NodeName=other Name=gpu Fiel=/dev/x", "bad-syntax", "did you mean 'file'?"),
        ("gpu:2", f"{TWO};File=/dev/nvidia2 Name=gpu", "bad-syntax", "gres.conf:2: the line starts with file="),
        ("gpu:2", f"\ufeff{TWO}", "bad-syntax", "byte order mark"),
        ("gpu:2", f"{TWO};two words", "bad-syntax", "gres.conf:2: expected Key=Value"),
        ("gpu:2", f"{TWO} Type=", "bad-syntax", "type= has no value"),
        ("gpu:2", f"{TWO};Include conf.d/*.conf", "bad-syntax", "Slurm expands no *"),
        ("gpu:2", f"{TWO} Count=4", "gres-line-invalid", "Count=4 does not match its 2 devices"),
        ("gpu:1", "Name=gpu File=/dev/nvidia*", "gres-line-invalid", "a range as /dev/nvidia[0-3]"),
        ("gpu:1", "Name=gpu MultipleFiles=/dev/nvidia0", "gres-line-invalid", "Use File="),
        ("gpu:3", f"{TWO},/dev/nvidiactl", "gres-line-invalid", "belongs to all GPUs"),
        ("gpu:2", f"{TWO} Flags=no_gpu_env,opencl_env", "gres-line-invalid", "Keep one"),
        ("gpu:3", f"{TWO};Name=gpu File=/dev/nvidia2 Flags=opencl_env", "gres-lines-conflict", "which has none"),
        ("gpu:2", "AutoDetect=nvml;Name=gpu;Name=gpu", "gres-lines-conflict", "gres.conf:3: slurmd does not start"),
        ("gpu:2", f"AutoDetect=cuda;{TWO}", "autodetect-invalid", "Use one of"),
        ("gpu:2, mps:8", TWO, "bad-syntax", "slurm.conf:3: expected Key=Value, not 'mps:8'"),
        ("gpu:2x", TWO, "gres-entry-invalid", "slurm.conf:3: Slurm drops or misreads 'gpu:2x'"),
        ("gpu:a:1,gpu:1", TWO, "gres-entry-invalid", "Give each a type"),
        ("gpu:a100:2", f"{TWO} Type=A100", "gres-type-mismatch", "Spell them alike"),
        ("gpu:2", f"{TWO} Links=0,0", "links-invalid", "with -1 for this one"),
        ("gpu:2", f"{TWO} Cores=0-7 Links=-1,0,0", "links-invalid", "3 entries for 2 GPUs"),
        ("gpu:2", "Name=gpu File=/dev/nvidia0,/dev/nvidia-caps/nvidia-cap1", "gres-line-invalid", "MultipleFiles="),
        ("gpu:2,mps:8", f"{TWO};{MPS};{MPS}", "gres-lines-conflict", "gres.conf:3: /dev/nvidia0 has its mps count"),
        ("gpu:2,mps:a100:8", TWO, "gres-type-mismatch", "which the GPUs lack"),
        ("gpu:2,mps:400", f"{TWO};Name=mps Count=200", "gres-count-mismatch", "slurmd does not start"),
        ("gpu:2,mps:5", f"{TWO};Name=mps Count=5 File=/dev/nvidia[0-1]", "gres-count-mismatch", "does not divide"),
    ],
)
def test_an_error_names_its_line_and_its_cure(tmp_path, gres, lines, code, fragment):
    errors = [finding for finding in findings(tmp_path, gres, lines, types="gpu,mps") if finding.severity == "error"]
    assert [(finding.code, fragment in finding.message) for finding in errors] == [(code, True)], errors


@pytest.mark.parametrize(
    ("gres", "lines"),
    [
        ("gpu:2(S:0-1)", '  name = gpu \\\r;file="/dev/nvidia0,/dev/nvidia1" CPUs=[0-15]\r'),
        ("gpu:2,mps:200", TWO),
        ("gpu:2,scratch:no_consume:4G", f"{TWO};Name=scratch Count=4GiB Flags=CountOnly"),
        ("gpu:2080ti:2", "AutoDetect=nvml"),
        ("gpu:2,mps:200", "AutoDetect=nvml;Name=mps Count=100 File=/dev/nvidia0;Name=mps Count=100 File=/dev/nvidia1"),
        ("gpu:2", f"AutoDetect=rsmi;NodeName=n AutoDetect=off {TWO}"),
    ],
)
def test_what_slurm_accepts_has_no_finding(tmp_path, gres, lines):
    assert findings(tmp_path, gres, lines, types="gpu,mps,scratch") == ()


@pytest.mark.parametrize(
    ("gres", "lines", "options", "verdicts"),
    [
        ("gpu:a100:1,gpu:1g.5gb:2", MIG_LINES, {"types": "gpu,shard"}, ("shards-split-gpu", "shards-split-gpu?")),
        ("gpu:2", f"{TWO} Cores=0-7", {"shape": "CPUs=16"}, ("cores-split-socket?", "cores-split-socket")),
        ("gpu:2", f"AutoDetect=nvidia;{TWO}", {}, ("autodetect-invalid", "")),
        ("gpu:2", "AutoDetect=nvml", {"shape": "State=CLOUD"}, ("autodetect-invalid", "autodetect-invalid?")),
        ("gpu:2", TWO, {"shape": "RestrictedCoresPerGPU=1"}, ("bad-syntax", "")),
    ],
)
def test_releases_differ(tmp_path, gres, lines, options, verdicts):
    found = (findings(tmp_path, gres, lines, version=version, **options) for version in ((22, 5), (25, 11)))
    assert tuple(map(codes, found)) == verdicts


@pytest.mark.parametrize(
    ("gres", "lines", "from_hwloc", "from_the_driver"),
    [
        ("gpu:a100:2", "AutoDetect=nvml", "", ""),
        ("gpu:h100:2", "AutoDetect=nvml", "gres-type-mismatch", "gres-type-mismatch"),
        ("gpu:2", "AutoDetect=rsmi", "autodetect-wrong-vendor", "autodetect-wrong-vendor"),
        ("gpu:1", "AutoDetect=nvml", "gpu-extra?", "gpu-extra"),
        ("gpu:3", "AutoDetect=nvml", "gpu-missing", "gpu-missing"),
        ("gpu:2", f"AutoDetect=nvml;{TWO} Cores=0-15", "cores-not-local", "cores-not-local"),
        ("gpu:1g.5gb:14", "AutoDetect=nvml", "mig-unknown?", "gpu-missing gres-type-mismatch"),
        ("gpu:a100:1,gpu:1g.5gb:2", MIG_LINES, "", "gpu-extra? gpu-missing"),
        ("gpu:2", "Name=gpu File=/dev/nvidia[1-2]", "gpu-file-guessed?", "gpu-extra? gpu-missing"),
        ("gpu:2", "Name=gpu File=/dev/nvidia0 Cores=8-15;Name=gpu File=/dev/nvidia1 Cores=0-7", "cores-not-local?", ""),
    ],
)
def test_only_what_is_on_record_is_an_error(tmp_path, gres, lines, from_hwloc, from_the_driver):
    assert [codes(findings(tmp_path, gres, lines, node)) for node in (PLAIN, DUMPED)] == [from_hwloc, from_the_driver]


@pytest.mark.parametrize(("card", "expected"), [({"partitions": 3}, ""), ({"bare": True}, "gpu-file-guessed?")])
def test_amd_partitions_have_render_nodes_that_hwloc_does_not_list(tmp_path, card, expected):
    node = synthesize(Machine(cards=[Card(n, "amd", model="Instinct MI300A", **card) for n in (0, 1)]))
    assert codes(findings(tmp_path, "gpu:6", "Name=gpu File=/dev/dri/renderD[128-130,136-138]", node)) == expected


@pytest.mark.parametrize(
    ("shape", "version", "expected"),
    [
        ("CoresPerSocket=4 ThreadsPerCore=2", None, ""),
        ("CoresPerSocket=8 ThreadsPerCore=2", None, "core-missing"),
        ("CoresPerSocket=8 ThreadsPerCore=2", (22, 5), ""),
        ("CoresPerSocket=16", (22, 5), ""),
    ],
)
def test_efficiency_cores_count_only_where_slurm_counts_them(tmp_path, shape, version, expected):
    assert (
        codes(findings(tmp_path, "gpu:1", "Name=gpu File=/dev/nvidia0", hybrid_xml(), version, shape=shape)) == expected
    )


@pytest.mark.parametrize(
    ("types", "expected"), [("gpu,mps,shard", "gres-lines-conflict"), ("mps,gpu,shard", "gres-lines-conflict?")]
)
def test_a_way_to_share_that_precedes_gpu_counts_as_the_last(tmp_path, types, expected):
    assert codes(findings(tmp_path, "gpu:2,mps:8,shard:8", f"{TWO};{MPS}", types=types)) == expected


@pytest.mark.parametrize(
    ("gres", "lines", "expected"),
    [
        ("disk:ssd:8", "Name=disk Type=ssd Count=3", "gres-count-mismatch"),
        ("disk:ssd:8", "Name=disk Type=ssd Count=3;Name=disk Type=ssd Count=5", "gres-count-mismatch"),
        ("disk:ssd:8,disk:hdd:2", "Name=disk Type=ssd Count=8;Name=disk Type=hdd Count=2", ""),
        ("disk:8", "Name=disk Count=3", ""),
    ],
)
def test_the_parts_of_a_typed_count_do_not_add_up(tmp_path, gres, lines, expected):
    assert codes(findings(tmp_path, f"gpu:2,{gres}", f"{TWO};{lines}", types="gpu,disk")) == expected


@pytest.mark.parametrize(("storage", "expected"), [("none", "needs-slurmdbd"), ("slurmdbd", "")])
def test_accounting_for_gpus_needs_slurmdbd(tmp_path, storage, expected):
    settings = f"gpu\nAccountingStorageTRES=cpu,gres/gpu\nAccountingStorageType=accounting_storage/{storage}"
    assert codes(findings(tmp_path, "gpu:2", TWO, types=settings)) == expected


@pytest.mark.parametrize(("cores", "expected"), [("0-7", "needs-cons-tres"), ("0-15", "")])
def test_whole_nodes_need_gpus_next_to_every_core(tmp_path, cores, expected):
    assert codes(findings(tmp_path, "gpu:2", f"{TWO} Cores={cores}", types="gpu\nSelectType=select/linear")) == expected


@pytest.mark.parametrize(
    ("gres", "types", "expected"),
    [
        ("gpu:1:a", "a", "gres-entry-invalid?"),
        ("gpu:2:a", "aa", "gres-entry-invalid"),
        ("gpu:1:a,gpu:b:1", "ab", "gres-entry-invalid"),
    ],
)
def test_a_count_before_the_type_works_only_for_a_single_gpu(tmp_path, gres, types, expected):
    lines = ";".join(f"Name=gpu Type={type_} File=/dev/nvidia{minor}" for minor, type_ in enumerate(types))
    assert codes(findings(tmp_path, gres, lines)).removeprefix("gpu-skipped? ") == expected
