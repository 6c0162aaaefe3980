"""Seeded GRES configurations for one node: sound ones of many shapes, and the same with common mistakes."""

import random
import re
from dataclasses import dataclass, field

MODELS = {"a100": "NVIDIA A100-SXM4-40GB", "t4": "Tesla T4", "v100": "Tesla V100-SXM2-16GB"}
CORES_PER_SOCKET = 4
MOST_GPUS = 6


@dataclass
class Case:
    """`meant` is what the writer wants a job to be able to ask for, however `gres` then spells it."""

    sockets: int
    cards: list  # the type of each
    gres_types: list = field(default_factory=lambda: ["gpu"])
    gres: list = field(default_factory=list)
    meant: list = field(default_factory=list)
    lines: list = field(default_factory=list)  # of gres.conf: each a dict of its keys, or text
    node_words: dict = field(default_factory=dict)
    settings: dict = field(default_factory=dict)
    detects: bool = False  # whether a driver would find the cards
    mistakes: list = field(default_factory=list)

    def socket_of(self, card):
        return card * self.sockets // len(self.cards)

    def cores_of(self, card):
        first = self.socket_of(card) * CORES_PER_SOCKET
        return f"{first}-{first + CORES_PER_SOCKET - 1}"

    def named(self, *names):
        return [line for line in self.lines if isinstance(line, dict) and line.get("Name") in names]

    def declare(self, *entries):
        self.gres += entries
        self.meant += entries

    def gres_conf(self):
        words = (line if isinstance(line, str) else " ".join(map("=".join, line.items())) for line in self.lines)
        return "".join(f"{line}\n" for line in words)


def generate(seed):
    """About a third are left sound. The rest get one or two changes, some of which Slurm accepts."""
    rng = random.Random(seed)
    count = rng.randint(1, MOST_GPUS)
    types = rng.sample(sorted(MODELS), rng.choice((1, 1, 2)))
    cards = [rng.choice(types) for _ in range(count)]
    case = Case(rng.choice((1, 2, 2, 4)), sorted(cards) if rng.random() < 0.7 else cards)
    rng.choice((_listed, _listed, _listed, _ranged, _ranged, _detected, _mig))(case, rng)
    if rng.random() < 0.45:
        _shared(case, rng)
    if rng.random() < 0.2:
        _generic(case, rng)
    if rng.random() < 0.3:
        case.lines = [{"NodeName": "node[0-1]", **line} if "Name" in line else line for line in case.lines]
        case.lines.append({"NodeName": "node7", "Name": "gpu", "File": "/dev/elsewhere", "Count": "3"})
    for _ in range(rng.choice((0, 0, 1, 1, 1, 2))):
        while not (change := rng.choice(CHANGES))(case, rng):
            pass
        case.mistakes.append(change.__name__.lstrip("_"))
    return case


def _declare_gpus(case, rng, types, is_typed):
    order = list(dict.fromkeys(types))
    rng.shuffle(order)
    case.declare(*([f"gpu:{each}:{types.count(each)}" for each in order] if is_typed else [f"gpu:{len(types)}"]))


def _listed(case, rng):
    has_type, has_cores, has_links, has_flags = (rng.random() < odds for odds in (0.7, 0.6, 0.25, 0.3))
    order = list(range(len(case.cards)))
    if rng.random() < 0.2:
        rng.shuffle(order)
    for card in order:
        line = {"Name": "gpu", **({"Type": case.cards[card]} if has_type else {}), "File": f"{{dev}}/nvidia{card}"}
        line.update({rng.choice(("Cores", "Cores", "CPUs")): case.cores_of(card)} if has_cores else {})
        line.update({"Links": ",".join("-1" if other == card else "1" for other in order)} if has_links else {})
        line.update({"Flags": "nvidia_gpu_env"} if has_flags and (card == order[0] or rng.random() < 0.5) else {})
        case.lines.append(line)
    _declare_gpus(case, rng, case.cards, has_type and rng.random() < 0.8)


def _ranged(case, rng):
    case.cards = [case.cards[0]] * len(case.cards)
    line = {"Name": "gpu", "File": f"{{dev}}/nvidia[0-{len(case.cards) - 1}]"}
    line.update({"Type": case.cards[0]} if rng.random() < 0.6 else {})
    line.update({"Count": str(len(case.cards))} if rng.random() < 0.3 else {})
    line.update({"Cores": f"0-{case.sockets * CORES_PER_SOCKET - 1}"} if rng.random() < 0.3 else {})
    case.lines.append(line)
    _declare_gpus(case, rng, case.cards, "Type" in line and rng.random() < 0.8)


def _detected(case, rng):
    case.detects = True
    case.lines.append(rng.choice(({"AutoDetect": "nvml"}, {"NodeName": "node0", "AutoDetect": "NVML"})))
    if rng.random() < 0.3:
        case.lines += [{"Name": "gpu", "Type": each, "File": f"{{dev}}/nvidia{n}"} for n, each in enumerate(case.cards)]
    _declare_gpus(case, rng, case.cards, rng.random() < 0.7)


def _mig(case, rng):
    types = [*case.cards[1:], *(rng.choice(("1g.5gb", "3g.20gb")) for _ in range(rng.randint(1, 3)))]
    whole = len(case.cards) - 1
    for at, type_ in enumerate(types):
        caps = ",".join(f"{{dev}}/nvidia-cap{(at - whole) * 2 + n}" for n in (0, 1))
        files = {"File": f"{{dev}}/nvidia{at + 1}"} if at < whole else {"MultipleFiles": f"{{dev}}/nvidia0,{caps}"}
        case.lines.append({"Name": "gpu", "Type": type_, **files})
    _declare_gpus(case, rng, types, is_typed=True)


def _shared(case, rng):
    name, gpus = rng.choice(("shard", "shard", "mps")), len(case.cards)
    case.gres_types.insert(rng.choice((0, 1, 1)), name)
    form, counts = rng.choice(("none", "sum", "each", "each", "range")), [rng.choice((4, 6, 10))] * gpus
    if form == "sum":
        case.lines.append({"Name": name, "Count": str(sum(counts))})
    elif form == "range":
        case.lines.append({"Name": name, "Count": str(sum(counts)), "File": f"{{dev}}/nvidia[0-{gpus - 1}]"})
    elif form == "each":
        counts = counts if rng.random() < 0.5 else [rng.randint(2, 9) for _ in range(rng.randint(1, gpus))]
        case.lines += [{"Name": name, "Count": str(n), "File": f"{{dev}}/nvidia{at}"} for at, n in enumerate(counts)]
    case.declare(f"{name}:{sum(counts)}")


def _generic(case, rng):
    case.gres_types.append("scratch")
    case.declare(rng.choice(("scratch:4K", "scratch:no_consume:4K", "scratch:fast:4K")))
    if rng.random() < 0.6:
        typed = {"Type": "fast"} if "fast" in case.gres[-1] else {}
        case.lines.append({"Name": "scratch", **typed, "Count": "4096", "Flags": "CountOnly"})


def _one(rng, lines, key=None):
    return rng.choice([line for line in lines if key is None or key in line] or [None])


def _set(names, key, values, needs=None):
    """A change that gives one line's key one of these values."""

    def change(case, rng):
        if line := _one(rng, case.named(*names), needs):
            line[key] = rng.choice(values)
        return line

    change.__name__ = f"{names[0]}_{key}".lower()
    return change


def _drop_key(case, rng):
    line = _one(rng, case.named("gpu", "shard", "mps"))
    keys = [key for key in line or () if key not in ("Name", "NodeName")]
    return keys and line.pop(rng.choice(keys))


def _drop_line(case, rng):
    line = _one(rng, case.named("gpu", "shard", "mps", "scratch"))
    return line and not case.lines.remove(line)


def _repeat_line(case, rng):
    line = _one(rng, case.named("gpu", "shard", "mps", "scratch"))
    return line and not case.lines.append(dict(line))


def _one_more_gpu(case, rng):
    line = _one(rng, case.named("gpu"), "File")
    return line and not case.lines.append({**line, "File": f"{{dev}}/nvidia{MOST_GPUS}"})


def _misspell_key(case, rng):
    line = _one(rng, case.named("gpu", "shard"))
    key = rng.choice(list(line or ["none"]))
    spelled = rng.choice((key.lower(), key.upper(), key[:-1], f"{key}s"))
    if line:
        case.lines[case.lines.index(line)] = {spelled if each == key else each: text for each, text in line.items()}
    return line


def _reorder_keys(case, rng):
    if line := _one(rng, case.named("gpu", "shard")):
        case.lines[case.lines.index(line)] = dict(rng.sample(list(line.items()), len(line)))
    return line


def _retype(case, rng):
    if line := _one(rng, case.named("gpu")):
        text = " ".join(map("=".join, line.items()))
        forms = (
            text.replace(" ", "\t"),
            text.replace(" ", " \\\n  ", 1),
            text.replace("=", " = "),
            re.sub(r"=(\S+)$", r'="\1"', text),
            f"  {text} # a comment\r",
            f"{text} Cores=0-1, 2-3",
            f"{text} Links=",
            f"{text} two words",
            f"\ufeff{text}",
        )
        case.lines[case.lines.index(line)] = rng.choice(forms)
    return line


def _swap_file_keys(case, rng):
    line = _one(rng, case.named("gpu"))
    if line and "MultipleFiles" in line:
        line["File"] = line["MultipleFiles"] if rng.random() < 0.3 else line.pop("MultipleFiles")
        return True
    return line and "File" in line and line.setdefault("MultipleFiles", line.pop("File"))


def _change_count(case, rng):
    at = rng.randrange(len(case.gres))
    if case.gres[at] == case.meant[at] and (found := re.fullmatch(r"(.*:)([0-9]+)", case.gres[at])):
        case.gres[at] = case.meant[at] = f"{found[1]}{max(int(found[2]) + rng.choice((-1, 1, 2)), 1)}"
    return True


def _change_type(case, rng):
    at = rng.randrange(len(case.gres))
    name, *middle, count = case.meant[at].split(":")
    type_ = rng.choice(("h100", case.cards[0], "".join(middle[:1]).upper(), ""))
    case.gres[at] = case.meant[at] = ":".join(filter(None, (name, type_, count)))
    return True


def _garble_entry(case, rng):
    at = rng.randrange(len(case.gres))
    name, *middle, count = case.meant[at].split(":")
    forms = ([name.upper(), *middle, count], [name, count, *middle], [name, *middle, f"{count}x"])
    case.gres[at] = ":".join(rng.choice((*forms, [name, *middle, f"{count}(S:0)"])))
    return True


def _gres_types(case, rng):
    more = rng.choice(([], [], ["shard"], ["mps"], ["gpu"], ["fpga"]))
    case.gres_types = [*case.gres_types, *more] if more else rng.sample(case.gres_types, len(case.gres_types) - 1)
    case.gres_types = case.gres_types or ["other"]
    return True


def _autodetect(case, rng):
    lines = ({"AutoDetect": "off"}, {"AutoDetect": "amdgpu"}, {"NodeName": "node0", "AutoDetect": "off"})
    return not case.detects and not case.lines.insert(0, rng.choice(lines))


def _no_plugin(case, rng):
    line = _one(rng, case.lines if case.detects else [], "AutoDetect")
    if isinstance(line, dict):
        line["AutoDetect"], case.detects = rng.choice(("off", "cuda")), False
    return line


def _fileless_gpu(case, rng):
    return not case.lines.append({"Name": "gpu", **rng.choice(({}, {"Type": case.cards[0]}, {"Count": "2"}))})


def _node_line(case, rng):
    case.node_words.update(rng.choice(({"Core": "4"}, {"Sockets": "1"}, {"Weight": "3"}, {"CoresPerSocket": "3"})))
    return not case.detects or case.node_words.clear()


def _second_share(case, rng):
    name = next((name for name in ("shard", "mps") if name not in case.gres_types), None)
    if name:
        case.gres_types.append(name)
        case.declare(f"{name}:{len(case.cards) * 4}")
    return name


def _only_a_count(case, rng):
    if case.named("gpu") and not case.detects:
        case.lines = [line for line in case.lines if line not in case.named("gpu")]
        case.lines.append({"Name": "gpu", "Count": str(len(case.cards)), "Flags": "CountOnly"})
        return True
    return False


def _select_type(case, rng):
    case.settings.update(SelectType="select/linear", SelectTypeParameters="CR_Memory")
    return True


def _accounting(case, rng):
    case.settings.update(AccountingStorageTRES="gres/gpu")
    return True


CHANGES = (
    *(_drop_key, _drop_line, _repeat_line, _one_more_gpu, _misspell_key, _reorder_keys, _retype, _swap_file_keys),
    *(_change_count, _change_count, _change_type, _change_type, _garble_entry, _gres_types),
    *(_autodetect, _no_plugin, _fileless_gpu, _node_line, _select_type, _second_share, _only_a_count, _accounting),
    _set(["gpu"], "Count", ("1", "2", "4", "two", "0")),
    _set(["gpu"], "Type", ("h100", "A100", "t4")),
    _set(["gpu"], "Name", ("GPU", "gpus", "nic")),
    _set(["gpu"], "Cores", ("0-1", "0-7", "[0-3]", "0,1,2,3", "4-7", "0-63", "3-0")),
    _set(["gpu"], "Links", ("-1", "0,0", "-1,0,0,0,0,0,0,0", "-1,x", "-1,-1")),
    _set(["gpu"], "Flags", ("amd_gpu_env", "nvidia_gpu_env", "no_gpu_env,opencl_env", "no_gpu_env", "CountOnly")),
    _set(["gpu"], "AutoDetect", ("off",), needs="File"),
    _set(["shard", "mps"], "Count", ("3", "7", "24", "1K")),
    _set(["shard", "mps"], "File", ("{dev}/nvidia0", f"{{dev}}/nvidia{MOST_GPUS}", "{dev}/nvidia[0-1]")),
    _set(["shard", "mps"], "Type", ("t4", "a100")),
    _set(["scratch"], "Count", ("1K", "8K")),
)
