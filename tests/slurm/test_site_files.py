"""`slurm gres-conf --output-dir` in a folder that has a site's files. It must lose nothing of them."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from slurm_support import contents, do_as_told, rverify_slurm, slurm_json
from support import FIXTURES, codes, write, xml

from rverify import Card, Machine, synthesize
from rverify.plugins.slurm.conf.slurm_conf import SlurmConf

HEAD = "SelectType=select/cons_tres\nTaskPlugin=task/cgroup\nGresTypes=gpu,nvme\n"
SHAPE = "Sockets=2 CoresPerSocket=8 ThreadsPerCore=2"
GPUS = "Name=gpu File=/dev/nvidia[0-3]"


class Site:
    """A folder that stands for /etc/slurm."""

    def __init__(self, tmp_path):
        self.etc = tmp_path / "etc"
        self.etc.mkdir()
        write(self.etc / "cgroup.conf", "ConstrainDevices=yes\n")

    def has(self, nodes, gres="", head=HEAD):
        """Write the site's slurm.conf and gres.conf."""
        write(self.etc / "slurm.conf", f"{head}{nodes}\n")
        write(self.etc / "gres.conf", gres)

    def gres_conf(self, *flags, hosts="g[1-2]", dump=None, release="24.11", status=0):
        places = (dump or xml("two-socket"), "--hosts", hosts, "--output-dir", self.etc)
        return rverify_slurm("gres-conf", *places, "--slurm-version", release, *flags, status=status)

    def convert(self, *flags, **options):
        """Follow the recipe. A second run changes nothing, before the admin's edits or after them."""
        done = self.gres_conf(*flags, **options)
        assert self.gres_conf(*flags, **options).stdout.startswith("nothing to change\n")
        do_as_told(self.etc, done.stdout)
        assert self.gres_conf(*flags, **options).stdout == "nothing to change\n"
        lint = slurm_json("lint", self.etc, "--slurm-version", options.get("release", "24.11"))
        assert codes(lint) == {}
        return done

    def refusal(self, *flags, **options):
        """Assert that `gres-conf` fails and changes no file, and return its message."""
        before = contents(self.etc)
        output = self.gres_conf(*flags, status=2, **options).stderr
        assert contents(self.etc) == before
        return output

    def text(self, name):
        return (self.etc / name).read_text()

    def conf(self):
        return SlurmConf(str(self.etc / "slurm.conf"))

    def node(self, host):
        return self.conf().nodes[host].line.values

    def gres_of(self, host, name):
        """Return the File=, or else the Count=, of each of a host's lines for a GRES."""
        lines = (each.line.values for each in self.conf().gres_lines_of(host))
        return [values.get("file") or values.get("count") for values in lines if values.get("name") == name]


@pytest.fixture
def site(tmp_path):
    return Site(tmp_path)


OUR_FILES = [f"/dev/nvidia{gpu}" for gpu in range(4)]


def test_every_byte_that_is_not_ours_stays(site):
    site.has(f"NodeName=g[1-2] {SHAPE} Gres=gpu:4,nvme:no_consume:800G\nNodeName=old1 Gres=gpu:2,nvme:1T")
    kept = (
        b"# r\xe9sum\xe9 of the disks\r\nNodeName=g[1-2] Name=nvme \\\n   Count=800G  # scratch\n\n"
        b"nodename=old1   Name=gpu File=/dev/nvidia[0-1]\n"
    )
    last = b"NodeName=old1 Name=nvme Count=1T \\"
    before = kept + b"NodeName=g[1-2] Name=gpu \\ # bought in May\n File=/dev/nvidia[0-3]\n" + last
    (site.etc / "gres.conf").write_bytes(before)
    own = {name: site.text(name) for name in ("slurm.conf", "cgroup.conf")}
    site.gres_conf()
    assert {name: site.text(name) for name in own} == own
    site.convert()
    assert (site.etc / "gres.conf").read_bytes().startswith(kept + b"# bought in May\n" + last + b"\n")
    assert (site.etc / "gres.conf.rverify-1.bak").read_bytes() == before
    assert site.gres_of("g1", "gpu") == OUR_FILES
    assert site.node("g2")["gres"] == "gpu:synthetic_gpu:4,nvme:no_consume:800G"
    assert site.conf().gres_types == ["gpu", "nvme"]


@pytest.mark.parametrize("hosts", ["NodeName=g[1-4] ", "NodeName = g1,g2,\\\ng[3-4] ", 'NodeName="g[1-4]" ', ""])
def test_a_line_that_other_hosts_share_stays_for_them(site, hosts):
    site.has(f"NodeName=g[1-4] {SHAPE} Gres=gpu:4,nvme:5\nNodeName=c1", f"{hosts}{GPUS}  # all\nName=nvme Count=5\n")
    site.convert()
    assert [site.gres_of(host, "gpu") for host in ("g1", "g4", "c1")] == [OUR_FILES, ["/dev/nvidia[0-3]"], []]
    assert site.gres_of("g1", "nvme") == ["5"]
    assert "# all\n" in site.text("gres.conf")


@pytest.mark.parametrize("unknown", ["no slurm.conf", "dynamic nodes"])
def test_a_line_for_every_host_is_not_taken_from_hosts_that_nobody_names(site, unknown):
    site.has("MaxNodeCount=99", GPUS)
    if unknown == "no slurm.conf":
        (site.etc / "slurm.conf").unlink()
    assert re.search(f"gres.conf:1: this line applies to every host, and .*{unknown}", site.refusal())


def test_included_files_are_changed_only_where_they_list_our_gpus(site):
    site.has("Include nodes.conf", "Include gpus.conf\nInclude disks.conf\n")
    write(site.etc / "nodes.conf", f"NodeName=g[1-3] {SHAPE} Gres=gpu:4,nvme:5\n")
    write(site.etc / "gpus.conf", f"NodeName=g[1-3] {GPUS}\n")
    write(site.etc / "disks.conf", "Name=nvme Count=5")
    site.convert()
    assert site.text("gres.conf").startswith("Include gpus.conf\nInclude disks.conf\n")
    assert (site.text("gpus.conf"), site.text("disks.conf")) == (f"NodeName=g3 {GPUS}\n", "Name=nvme Count=5")
    assert {path.name for path in site.etc.glob("*.bak")} == {"gres.conf.rverify-1.bak", "gpus.conf.rverify-1.bak"}


def test_a_file_outside_the_folder_is_never_changed(site, tmp_path):
    live = write(tmp_path / "live.conf", f"NodeName=g1 {GPUS}\n")
    site.has("", f"Include {live}\n")
    assert "its file is outside" in site.refusal()
    assert live.read_text() == f"NodeName=g1 {GPUS}\n"


def test_an_include_that_only_the_nodes_have_is_kept(site):
    site.has("", "Include local.conf\n")
    assert "gres.conf:1 is kept as it is" in site.gres_conf().stderr
    assert site.text("gres.conf").startswith("Include local.conf\n")


def test_a_symlink_keeps_its_target_mode_and_owner(site, tmp_path):
    target = write(tmp_path / "managed", "# mine\n")
    target.chmod(0o640)
    owner = (1234, 1234) if os.geteuid() == 0 else (os.getuid(), os.getgid())
    os.chown(target, *owner)
    (site.etc / "gres.conf").symlink_to(target)
    site.gres_conf()
    assert (site.etc / "gres.conf").readlink() == target
    assert "Name=gpu" in target.read_text()
    for status in (target.stat(), (site.etc / "gres.conf.rverify-1.bak").lstat()):
        assert (status.st_mode, status.st_uid, status.st_gid) == (0o100640, *owner)


def test_no_backup_is_overwritten_and_a_dry_run_writes_nothing(site):
    site.has("", "# first\n")
    before = contents(site.etc)
    output = site.gres_conf("--dry-run").stdout
    assert contents(site.etc) == before
    assert "would update" in output
    assert "  Include rverify-nodes.conf" in output
    site.gres_conf()
    second = site.text("gres.conf")
    site.gres_conf("--max-sessions", 2)
    assert [site.text(f"gres.conf.rverify-{number}.bak") for number in (1, 2)] == ["# first\n", second]


def test_the_output_option_also_keeps_a_copy(site):
    site.has("", "# mine\n")
    rverify_slurm("gres-conf", xml("two-socket"), "-o", site.etc / "gres.conf")
    assert site.text("gres.conf.rverify-1.bak") == "# mine\n"


@pytest.mark.parametrize("encoding", ["utf-16", "utf-8-sig"])
def test_a_file_that_slurm_cannot_read_is_refused(site, encoding):
    (site.etc / "gres.conf").write_text("Name=nvme Count=5\n", encoding=encoding)
    assert "Save the file as plain UTF-8" in site.refusal()


@pytest.mark.parametrize("setting", ["AutoDetect=nvml", "NodeName=g[1-3] AutoDetect=nvml"])
def test_autodetect_is_turned_off_for_our_hosts_only_and_the_loss_is_named(site, setting):
    site.has(f"NodeName=g[1-3] {SHAPE} Gres=gpu:4", f"{setting}\n")
    output = site.convert().stderr
    assert re.search(r"g\[1-2\]: AutoDetect=nvml is turned off.* gres/gpuutil .* --gpu-freq", output)
    in_force = {
        host: [each.line.values.get("autodetect") for each in site.conf().gres_lines_of(host)] for host in ("g1", "g3")
    }
    assert ([value for value in in_force["g1"] if value][-1], in_force["g3"]) == ("off", ["nvml"])


def test_another_gres_on_a_line_with_autodetect_stays(site):
    site.has(f"NodeName=g[1-3] {SHAPE} Gres=gpu:4,nvme:5", "NodeName=g[1-3] AutoDetect=nvml Name=nvme Count=5\n")
    site.convert()
    assert site.gres_of("g1", "nvme") == site.gres_of("g3", "nvme") == ["5"]


def test_the_sites_words_move_with_each_host(site):
    words = (
        'Features=ib,big Weight=50 MemSpecLimit=4000 RealMemory=100000 State=DRAIN Reason="new cables" CoreSpecCount=2'
    )
    lists = "NodeAddr=10.0.0.[11-14] NodeHostname=a,b,c,d Port=7001-7004"
    site.has(f"NodeName=g[1-4] {SHAPE} {lists} \\\n {words}  # rack 7")
    before = {host: site.node(host) for host in ("g1", "g2", "g3", "g4")}
    policy = write(site.etc / "policy.yaml", {"nodes": [{"hosts": "other", "weight": 3}]})
    output = site.convert("--policy", policy, hosts="g[1,3]").stderr
    assert "Weight=50 is kept" in output
    for host, old in before.items():
        kept = {key: value for key, value in old.items() if key not in ("nodename", "nodeaddr", "nodehostname", "port")}
        assert kept.items() <= site.node(host).items()
    assert " NodeAddr=10.0.0.[11,13] NodeHostname=a,c Port=[7001,7003] " in site.text("rverify-nodes.conf")
    assert "NodeName=g[2,4] " in site.text("slurm.conf")
    assert " NodeAddr=10.0.0.[12,14] NodeHostname=b,d Port=[7002,7004] " in site.text("slurm.conf")
    assert "# rack 7\n" in site.text("rverify-nodes.conf")


def test_defaults_hold_as_they_did_where_the_sites_line_was(site):
    later = "NodeName=DEFAULT Features=cpu CPUs=4 Boards=2 SocketsPerBoard=2 CoresPerSocket=1 Weight=9 Gres=nvme:5"
    site.has(f"NodeName=DEFAULT TmpDisk=77\nNodeName=g[1-2] {SHAPE}\n{later} TmpDisk=1\nNodeName=c1")
    site.convert()
    node = site.conf().nodes["g1"]
    assert (node.sockets, node.cores_per_socket, node.cpus) == (2, 8, 32)
    expected = {"tmpdisk": "77", "features": "", "weight": "1", "gres": "gpu:synthetic_gpu:4"}
    assert expected.items() <= node.line.values.items()


def test_a_later_default_that_nothing_can_undo_is_refused(site):
    site.has(f"NodeName=g[1-2] {SHAPE}\nNodeName=DEFAULT CPUSpecList=0")
    assert "would get the CPUSpecList=0 of a later NodeName=DEFAULT" in site.refusal()


@pytest.mark.parametrize(
    ("shape", "threads", "cpus", "is_named"),
    [
        (f"CPUs=16 {SHAPE}", 2, 16, False),
        ("Sockets=2 CoresPerSocket=8", 1, 16, False),
        ("CPUs=32 Boards=1 SocketsPerBoard=2 CoresPerSocket=8 ThreadsPerCore=2", 2, 32, False),
        ("CPUs=32", 2, 32, True),
        ("Procs=16", 2, 16, True),
        ("Sockets=4 CoresPerSocket=9", 2, 32, True),
    ],
)
def test_a_node_keeps_its_count_of_cpus_where_the_hardware_allows(site, shape, threads, cpus, is_named):
    site.has(f"NodeName=g[1-2] {shape}")
    output = site.convert().stderr
    node = site.conf().nodes["g1"]
    assert (node.sockets, node.cores_per_socket, node.threads, node.cpus) == (2, 8, threads, cpus)
    assert ("its line had" in output) == is_named


def test_more_memory_than_the_node_has_is_corrected(site):
    site.has(f"NodeName=g1 {SHAPE} RealMemory=999999\nNodeName=g2 {SHAPE} RealMemory=130000")
    assert "RealMemory=999999 is more than the dump has" in site.convert().stderr
    assert [site.node(host)["realmemory"] for host in ("g1", "g2")] == ["128450", "130000"]


def test_a_later_run_changes_what_we_chose_and_keeps_what_the_site_edited(site, tmp_path):
    site.has("")
    site.convert(
        "--max-sessions", 2, "--policy", write(tmp_path / "p.yaml", {"nodes": [{"weight": -4}]}), hosts="g[1-3]"
    )
    edited = site.text("rverify-nodes.conf").replace("Weight=5 ", "Weight=5 Features=ib ")
    write(site.etc / "rverify-nodes.conf", f"# ask the admins first\n{edited}PartitionName=gpu Nodes=g[1-3]\n")
    upgraded = re.sub(r'(?<=local_memory=")\d+', lambda size: str(2 * int(size[0])), xml("two-socket").read_text())
    site.convert(dump=write(tmp_path / "upgraded.xml", upgraded))
    assert {"features": "ib", "realmemory": "256901", "gres": "gpu:synthetic_gpu:4"}.items() <= site.node("g1").items()
    assert ("weight" in site.node("g1"), site.gres_of("g1", "shard")) == (False, [])
    assert {"features": "ib", "realmemory": "128450", "weight": "5"}.items() <= site.node("g3").items()
    assert site.gres_of("g3", "shard") == OUR_FILES
    assert {"# ask the admins first", "PartitionName=gpu Nodes=g[1-3]"} <= set(
        site.text("rverify-nodes.conf").split("\n")
    )


def test_a_run_for_other_dumps_keeps_the_hosts_of_the_first(site):
    site.has("")
    site.convert("--max-sessions", 2)
    first = site.node("g1")
    site.convert(hosts="u1", dump=xml("unequal"))
    assert (site.node("g1"), site.gres_of("g2", "shard"), len(site.gres_of("u1", "gpu"))) == (first, OUR_FILES, 3)
    assert site.gres_conf("--max-sessions", 2).stdout == "nothing to change\n"


@pytest.mark.parametrize(
    ("gres", "lines", "types"),
    [
        ("gpu:volta:4", "Name=gpu Type=volta File=/dev/nvidia[0-3]", "gpu:volta:4"),
        (
            "gpu:a:2,gpu:b:2",
            "Name=gpu Type=a File=/dev/nvidia[0-1]\nName=gpu Type=b File=/dev/nvidia[2-3]",
            "gpu:a:2,gpu:b:2",
        ),
        ("gpu:synthetic:3", "AutoDetect=nvml", "gpu:synthetic:4"),
        ("gpu:k80:2", "Name=gpu Type=k80 File=/dev/nvidia[0-1]", "gpu:synthetic_gpu:4"),
    ],
)
def test_jobs_can_go_on_asking_for_the_sites_types(site, gres, lines, types):
    site.has(f"NodeName=g[1-2] {SHAPE} Gres={gres}", lines)
    output = site.convert().stderr
    assert site.node("g1")["gres"] == types
    assert ("Jobs can no longer ask for gpu:k80" in output) == ("k80" in gres)


def test_the_sites_device_files_go_before_a_guess(site):
    site.has(f"NodeName=g[1-2] {SHAPE} Gres=gpu:4", "Name=gpu File=/dev/nvidia[4-7]")
    site.convert()
    assert site.gres_of("g1", "gpu") == [f"/dev/nvidia{minor}" for minor in range(4, 8)]


@pytest.mark.parametrize("name", ["shard", "mps"])
def test_the_sites_shares_stay_until_a_policy_gives_limits(site, name):
    head = HEAD.replace("nvme", name)
    site.has(f"NodeName=g[1-2] {SHAPE} Gres=gpu:4,{name}:400", f"{GPUS}\nName={name} Count=400\n", head)
    site.convert()
    assert (site.node("g1")["gres"], site.gres_of("g1", name)) == (f"gpu:synthetic_gpu:4,{name}:400", ["400"])
    site.convert("--max-sessions", 1)
    assert site.gres_of("g1", name) == ([] if name == "shard" else ["400"])


def test_shares_of_a_gpu_that_is_no_longer_listed_are_refused(site):
    site.has(f"NodeName=g[1-2] {SHAPE} Gres=gpu:4,mps:100", f"{GPUS}\nName=mps File=/dev/nvidia3 Count=100\n")
    assert "gres.conf:2: this line shares /dev/nvidia3" in site.refusal("--gpus", "0,1,2")


def test_a_host_with_no_node_line_yet_declares_the_gres_that_gres_conf_gives_it(site):
    site.has("", "NodeName=g1 Name=nvme Count=800\n")
    site.convert()
    assert [site.node(host)["gres"] for host in ("g1", "g2")] == ["gpu:synthetic_gpu:4,nvme:800", "gpu:synthetic_gpu:4"]


def test_a_dump_that_cannot_show_mig_instances_does_not_remove_them(site, tmp_path):
    site.has("")
    site.convert(dump=xml("mig"))
    cards = write(tmp_path / "cards.xml", synthesize(Machine(2, 8, cards=[Card(0), Card(0), Card(1), Card(1)])))
    assert "hwloc does not show MIG instances" in site.refusal(dump=cards)


def test_sockets_follow_the_sites_slurmd_parameters(site, tmp_path):
    site.has("SlurmdParameters=numa_node_as_socket")
    site.convert(dump=write(tmp_path / "n.xml", xml("two-socket").read_text().replace('"Package"', '"Group"')))
    assert site.node("g1")["sockets"] == "2"


def test_an_old_slurm_gets_no_shards_beside_mig(site):
    site.has("")
    assert "no shards: Slurm 22.05" in site.convert("--max-sessions", 2, dump=xml("mig"), release="22.05").stderr
    assert "shard" not in site.conf().gres_types
    site.has("GresTypes=gpu,shard")
    assert "cannot have both MIG instances and shard" in site.refusal(dump=xml("mig"), release="22.05")


NEEDS_OF_OLD_RELEASES = """# slurm.conf needs:
#   SelectType=select/cons_tres
#   SelectTypeParameters=CR_Core,LL_SHARED_GRES
#   TaskPlugin=task/cgroup,task/affinity
#   {}
# cgroup.conf needs:
#   ConstrainDevices=yes
"""
OLD_NODE_LINE = f"NodeName=g[1-3] {SHAPE} Gres=gpu:synthetic_gpu:4,shard:8"
OLD_LINES = [
    *(f"Name=gpu Type=synthetic_gpu File={file} Cores=0-7  # rverify GPU {file[-1]}\n" for file in OUR_FILES),
    *(f"Name=shard File={file} Count=2\n" for file in OUR_FILES),
]


@pytest.mark.parametrize("release", ["c231068", "3a23fa2"])
def test_the_files_and_the_advice_of_an_earlier_release_are_repaired(site, release):
    own = "SelectType=select/cons_tres\nSelectTypeParameters=CR_CPU_Memory,CR_LLN\n"
    head = f"{own}SelectTypeParameters=CR_Core,LL_SHARED_GRES\nTaskPlugin=task/cgroup,task/affinity\n"
    nodes = f"GresTypes=gpu,shard\n{OLD_NODE_LINE}\n"
    if release == "c231068":
        site.has(nodes, NEEDS_OF_OLD_RELEASES.format(OLD_NODE_LINE) + "".join(OLD_LINES), head)
    else:
        written = "# Written by `rverify slurm gres-conf`.\n"
        lines = "".join(f"NodeName=g[1-3] {line}" for line in OLD_LINES)
        needs = NEEDS_OF_OLD_RELEASES.format("Include rverify-nodes.conf")
        site.has("Include rverify-nodes.conf", written + needs + lines, head)
        write(site.etc / "rverify-nodes.conf", written + nodes)
    site.convert("--max-sessions", 3, release="22.05")
    assert site.conf().settings["selecttypeparameters"] == "CR_CPU_Memory,CR_LLN"
    assert "LL_SHARED_GRES" not in site.text("gres.conf")
    assert [site.node(host)["gres"].partition(",")[2] for host in ("g1", "g3")] == ["shard:12", "shard:8"]
    assert site.gres_of("g1", "gpu") == site.gres_of("g3", "gpu") == site.gres_of("g3", "shard") == OUR_FILES


@pytest.mark.parametrize("release", ["c231068", "3a23fa2"])
def test_what_an_earlier_release_printed_opens(site, release):
    """The sample is that release's output of `rverify slurm gres-conf fixtures/two-socket.xml --hosts 'g[1-3]'`."""
    printed = (FIXTURES / "stored" / release / "slurm-gres-conf/printed.conf").read_text()
    site.has("\n".join(re.findall("^#   (.*)", printed, re.M)[:-1]), printed, head="")
    site.convert()
    assert site.gres_of("g1", "gpu") == site.gres_of("g3", "gpu") == OUR_FILES
    assert site.text("gres.conf").count("slurm.conf needs") == 1


@pytest.mark.parametrize(
    ("own", "release", "expected"),
    [
        (
            "SelectTypeParameters=CR_CPU_Memory,CR_LLN",
            "23.11",
            "SelectTypeParameters=CR_CPU_Memory,CR_LLN,LL_SHARED_GRES",
        ),
        ("SelectTypeParameters=CR_Core_Memory", "23.02", "SelectTypeParameters=CR_Core_Memory"),
        ("SelectTypeParameters=CR_Core", "25.11", "SelectTypeParameters=CR_Core,LL_SHARED_GRES"),
        ("", "25.11", "SelectTypeParameters=CR_Core_Memory,LL_SHARED_GRES"),
        ("SelectType=select/linear\nSelectTypeParameters=CR_Memory", "22.05", "SelectTypeParameters=CR_Core_Memory"),
        ("SelectType=select/linear", "22.05", "SelectType=select/cons_tres"),
        ("TaskPlugin=affinity,task/cray_aries", "22.05", "TaskPlugin=affinity,task/cray_aries,task/cgroup"),
        ("TaskPlugin=task/none", "22.05", "TaskPlugin=task/cgroup,task/affinity"),
        ("SlurmdParameters=config_overrides", "22.05", "SlurmdParameters=config_overrides,numa_node_as_socket"),
        ("GresTypes=license,gpu", "22.05", "GresTypes=license,gpu,shard"),
    ],
)
def test_each_setting_is_merged_with_the_sites(site, own, release, expected):
    site.has(own, head="")
    site.convert("--max-sessions", 2, "--numa-as-socket", release=release)
    key, _, value = expected.partition("=")
    assert [line.values[key.lower()] for line in site.conf().lines_of(key.lower())] == [value]


def test_select_linear_stays_where_the_gpus_work_under_it(site):
    site.has("SelectType=select/linear\nSelectTypeParameters=CR_Memory", head="")
    assert "Select" not in site.convert().stdout


def test_cgroup_conf_loses_only_a_line_that_says_no(site):
    site.has("")
    write(site.etc / "cgroup.conf", "ConstrainDevices=no\nConstrainRAMSpace=yes\n")
    site.convert()
    assert site.text("cgroup.conf").split() == ["ConstrainRAMSpace=yes", "ConstrainDevices=yes"]


def printed_parameters(site, path):
    site.has("SelectTypeParameters=CR_Socket_Memory")
    env = {"PATH": str(path), "SLURM_CONF": str(site.etc / "slurm.conf")}
    result = slurm_json("gres-conf", xml("two-socket"), "--max-sessions", 2, env=env)
    return [line for line in result["slurm_conf"] if "Parameters" in line], " ".join(result["warnings"])


def test_with_no_slurm_installed_nothing_is_advised_that_a_release_dies_of(site, tmp_path):
    lines, warnings = printed_parameters(site, tmp_path)
    assert lines == ["SelectTypeParameters=CR_Socket_Memory"]
    assert "--slurm-version" in warnings


def test_the_release_is_that_of_the_installed_slurm(site):
    prefix = os.environ.get("RVERIFY_SLURM_PREFIX")
    sinfo = shutil.which("sinfo", path=f"{prefix}/bin" if prefix else None)
    if not sinfo:
        pytest.skip("Slurm is not installed")
    conf = write(site.etc / "small.conf", "ClusterName=c\nSlurmctldHost=localhost\n")
    version = subprocess.run([sinfo, "-V"], env={"SLURM_CONF": conf}, capture_output=True, text=True).stdout.split()[-1]
    added = ",LL_SHARED_GRES" if version >= "23.11" else ""
    assert printed_parameters(site, Path(sinfo).parent)[0] == [f"SelectTypeParameters=CR_Socket_Memory{added}"]
    site.has("SelectTypeParameters=CR_Core,LL_SHARED_GRES")
    lint = slurm_json("lint", site.etc, env={"PATH": str(Path(sinfo).parent)}, status=0 if added else 1)
    assert set(codes(lint)) == (set() if added else {"select-parameter-invalid"})


@pytest.mark.parametrize(
    ("stem", "is_kept"), [("/dev/dri/renderD13", True), ("/opt/gpus/amd", True), ("/dev/dri/card", False)]
)
def test_a_guess_replaces_only_a_file_that_is_not_for_computing(site, tmp_path, stem, is_kept):
    dump = write(tmp_path / "amd.xml", synthesize(Machine(2, 8, 2, cards=[Card(0, "amd"), Card(1, "amd")])))
    site.has(f"NodeName=g[1-2] {SHAPE} Gres=gpu:2", f"Name=gpu File={stem}[1-2]\n")
    site.convert(dump=dump)
    expected = [f"{stem}1", f"{stem}2"] if is_kept else ["/dev/dri/renderD128", "/dev/dri/renderD129"]
    assert re.findall(r"File=(\S+)", site.text("gres.conf")) == expected
