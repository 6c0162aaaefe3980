"""Made-up hardware: a stand-in for NVML, and a tree that stands in for /sys, /proc and /dev."""

import os
import subprocess
from pathlib import Path
from typing import NamedTuple

from rverify import Card, Machine, synthesize

G = 1 << 30
GPU_IS_LOST, NO_PERMISSION, VERSION_MISMATCH = 15, 4, 18
RUNTIME_LIBRARIES = ("libcuda.so.1", "libamdhip64.so", "libze_loader.so.1")


def pci(card):
    """The address that `synthesize` gives a machine's card."""
    return f"{card + 1:04x}:01:00.0"


def uuid(card):
    return f"GPU-0000000{card}-1111-2222-3333-444444444444"


def as_version_2(topology):
    """Return the topology as release 0.1 stored it, without the keys that later versions added."""
    stored = {**topology.to_dict(), "version": 2}
    del stored["intel_graphics"]
    for gpu in stored["gpus"]:
        del gpu["display_only"], gpu["stamped_address_index"], gpu["shares_host_memory"], gpu["gpu_instance"]
    for nic in stored["nics"]:
        del nic["iwarp"]
    return stored


class Instance(NamedTuple):
    id: int
    profile: str
    used: int = 0

    def uuid(self, card):
        return f"MIG-0000000{card}-{self.id:04}-5222-9333-444444444444"


class NvidiaCard(NamedTuple):
    at: int
    name: str = "Stand-in A"
    total: int = 16 * G
    used: int = 0
    busy: int = 0
    error: int = 0
    ecc: int = 0
    xid: int = 0
    recovery: int = 0
    mig: tuple = None
    processes: tuple = ()  # of (pid, bytes)
    links: tuple = ()
    compute_mode: int = 0
    fabric: tuple = None  # of its state and status
    video: tuple = (0, 0)  # how busy its encoder and its decoder are

    @property
    def minor(self):
        return 7 - self.at  # a minor is not an index

    def lines(self):
        health = f"{self.error} {self.ecc} {self.xid} {self.recovery} {int(self.mig is not None)}"
        use = f"{self.total} {self.used} {self.busy}"
        yield f"gpu {pci(self.at)} {self.minor} {use} {health} {uuid(self.at)} {self.name}"
        yield f"mode {self.compute_mode}"
        yield "video {} {}".format(*self.video)
        if self.fabric:
            yield "fabric {} {}".format(*self.fabric)
        yield from (f"process {pid} {memory}" for pid, memory in self.processes)
        yield from (f"link {end}" for end in self.links)
        for each in self.mig or ():
            memory = int(each.profile.partition(".")[2].removesuffix("gb")) * G
            yield f"mig {each.id} 0 {memory} {each.used} {each.uuid(self.at)} {self.name} MIG {each.profile}"


def build_stand_in(source, library):
    """Compile a C file of the tests into `library`, link each runtime's name to that, and return its folder."""
    subprocess.run(["cc", "-shared", "-fPIC", "-w", "-o", library, Path(__file__).parent / source], check=True)
    for name in RUNTIME_LIBRARIES:
        (library.parent / name).symlink_to(library.name)
    return library.parent


def build_nvml(folder):
    # A real runtime would contradict the made-up cards. One that lacks every call is as good as absent.
    return build_stand_in("drivers/stand_in_nvml.c", folder / "libnvidia-ml.so.1")


class Hardware:
    """A machine of which hwloc knows only PCI addresses. `env` makes it the live one."""

    def __init__(self, folder, nvml=None):
        self.folder, self.root = folder, folder / "root"
        self.env = {
            "HWLOC_XMLFILE": str(folder / "hwloc.xml"),
            "RVERIFY_SYSROOT": str(self.root),
            "RVERIFY_STATE_DIR": str(folder / "state"),
            "STAND_IN_NVML": str(folder / "nvml"),
            **({"LD_LIBRARY_PATH": str(nvml)} if nvml else {}),
        }

    def make_live(self, monkeypatch):
        """Make this the live machine until the test ends, and return it."""
        for name, value in self.env.items():
            monkeypatch.setenv(name, value)
        return self

    def hwloc_sees(self, count, vendor="nvidia", **options):
        cards = [Card(2 * card // count, vendor, "Bare", **{"bare": True, **options}) for card in range(count)]
        (self.folder / "hwloc.xml").write_text(synthesize(Machine(2, 1, cards=cards, shared_memory=True)))

    def nvml_says(self, *cards):
        """Each is a card, or a line such as `hang`."""
        lines = (line for card in cards for line in ([card] if isinstance(card, str) else card.lines()))
        (self.folder / "nvml.new").write_text("".join(f"{line}\n" for line in lines))
        os.replace(self.folder / "nvml.new", self.folder / "nvml")

    def kernel_logs(self, *lines):
        """Replace the kernel's log. Each line is (its sequence number, the text after `NVRM: `)."""
        self.write("dev/kmsg", "\n".join(f"4,{number},{number * 1000},-;NVRM: {text}" for number, text in lines))

    def nvidia(self, count, **changed):
        """That many sound cards, but for those given as `gpu1={"ecc": 2}`."""
        self.hwloc_sees(count)
        self.nvml_says(*(NvidiaCard(card, **changed.get(f"gpu{card}", {})) for card in range(count)))

    def without_the_first_of(self, count):
        """As after a reboot that the card did not survive."""
        self.hwloc_sees(count)
        hwloc = self.folder / "hwloc.xml"
        hwloc.write_text(hwloc.read_text().replace("10de", "ffff", 1))
        self.nvml_says(*map(NvidiaCard, range(1, count)))

    def write(self, path, content=""):
        file = self.root / path.lstrip("/")
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content if isinstance(content, bytes) else f"{content}\n".encode())

    def on_bus(self, card, vendor, driver, class_="0x030200", **files):
        folder = f"sys/bus/pci/devices/{pci(card)}"
        for name, content in {"vendor": vendor, "class": class_, "device": "0x1234", **files}.items():
            self.write(f"{folder}/{name}", content)
        if driver:
            (self.root / folder / "driver").symlink_to(f"../../drivers/{driver}")

    def nvidia_kernel_has(self, card, opens=True):
        self.on_bus(card, "0x10de", "nvidia")
        minor = NvidiaCard(card).minor
        record = f"Model: \t\t Stand-in A\nGPU UUID: \t {uuid(card)}\nDevice Minor: \t {minor}\nGPU Excluded:\t No"
        self.write(f"proc/driver/nvidia/gpus/{pci(card)}/information", record)
        self.write(f"dev/nvidia{minor}" if opens else "dev/nvidiactl")

    def kfd_has(self, *nodes):
        """Each is (card, partition), or None for one that a device cgroup denies. Node 0 is the CPU."""
        folder = "sys/class/kfd/kfd/topology/nodes"
        self.write(f"{folder}/0/properties", "cpu_cores_count 2\nsimd_count 0")
        for number, node in enumerate(nodes, 1):
            if node is None:
                (self.root / folder / str(number) / "properties").mkdir(parents=True)  # so that reading it fails
                continue
            card, partition = node
            properties = {
                "simd_count": 8,
                "domain": card + 1,
                "location_id": 256 + partition,
                "drm_render_minor": 127 + number,
                "unique_id": 0xABC0 + card,
            }
            self.write(f"{folder}/{number}/properties", "\n".join(f"{k} {v}" for k, v in properties.items()))
            self.write(f"{folder}/{number}/gpu_id", 1000 + number)
            self.write(f"{folder}/{number}/mem_banks/0/properties", f"heap_type 1\nsize_in_bytes {8 * G}")
