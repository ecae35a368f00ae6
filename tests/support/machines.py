"""Writes the sysfs and procfs of a made-up machine from a few lines.

    cores     8 x 2 apart      8 cores of 2 CPUs, numbered 0,8 | 1,9 ...; `together` gives 0-1 | 2-3 ...
    sockets   2                a number splits the cores evenly; lists, as in 0-3|4-7, are taken as written
    nodes, l3, books           likewise, and so can `cores` be; an empty list is a node without CPUs
    node-ids  0 8              memory  64 0 (GiB a node)         distances  10 21 | 21 10
    offline, allowed, mems, isolated, atoms                      each a list
    capacity  718:0-4 1024:5-9                                   quota  1.5
    device    0000:3b:00.0 1 eth0     address, node, and an interface or `gpu`; one line each
    driver    nvidia, or amd and the GPUs in its order         granted  1,2 (those that may be opened)
    lxcfs     0-3              what the `online` file says, whatever is true;  lowpower  12-13
    style     hex power full   only hex masks; a POWER machine; every file that hwloc and lscpu want

It shares no code with ompplace, so that a parser's mistake cannot cancel itself out.
"""

from pathlib import Path

CPU = "sys/devices/system/cpu"
NODE = "sys/devices/system/node"
KFD = "sys/class/kfd/kfd/topology/nodes"


def uuid_of(gpu):
    return f"GPU-a{gpu}b2c3d4-1111-2222-3333-44445555666{gpu}"


def numbers(text):
    ranges = [item.partition("-") for item in text.replace(" ", "").split(",") if item]
    return [number for first, _, last in ranges for number in range(int(first), int(last or first) + 1)]


def as_list(cpus):
    runs = []
    for cpu in sorted(cpus):
        if runs and runs[-1][1] == cpu - 1:
            runs[-1][1] = cpu
        else:
            runs.append([cpu, cpu])
    return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in runs)


def as_hex(cpus, width):
    digits = f"{sum(1 << cpu for cpu in cpus):0{-(-width // 32) * 8}x}"
    return ",".join(digits[at : at + 8] for at in range(0, len(digits), 8))


def _cores(text):
    if " x " not in text:
        return [numbers(part) for part in text.split("|")]
    count, _, width, *order = text.split()
    count, width = int(count), int(width)
    if order == ["together"]:
        return [list(range(core * width, (core + 1) * width)) for core in range(count)]
    return [list(range(core, count * width, count)) for core in range(count)]


def _groups(text, cores):
    if not text.isdecimal():
        return [numbers(part) for part in text.split("|")] if text else []
    edges = [part * len(cores) // int(text) for part in range(int(text) + 1)]
    return [[cpu for core in cores[edges[at] : edges[at + 1]] for cpu in core] for at in range(int(text))]


class _Writer:
    def __init__(self, description):
        lines = [line.split(None, 1) for line in description.strip().splitlines() if line.strip()]
        self.facts = {key: value.strip() for key, value in lines}
        self.devices = [value.split() for key, value in lines if key == "device"]
        self.style = self.facts.get("style", "").split()
        self.cores = _cores(self.facts["cores"])
        self.present = {cpu for core in self.cores for cpu in core}
        self.online = self.present - set(numbers(self.facts.get("offline", "")))
        self.width = max(self.present) + 1
        self.files, self.links = {}, {}

    def groups(self, key, default=""):
        return _groups(self.facts.get(key, default), self.cores)

    def share(self, groups, names, extra=lambda number: {}):
        """Give each CPU its group's files; `names` are (list, hex) pairs."""
        for number, group in enumerate(groups):
            members = self.online.intersection(group)
            texts = dict(extra(number))
            for list_name, hex_name in names if "full" in self.style else names[:1]:
                if "hex" not in self.style:
                    texts[list_name] = as_list(members)
                if "hex" in self.style or "full" in self.style:
                    texts[hex_name] = as_hex(members, self.width)
            for cpu in members:
                self.files.update({f"{CPU}/cpu{cpu}/{name}": text for name, text in texts.items()})

    def cache(self, index, groups, level, kind, size):
        folder = f"cache/index{index}"
        facts = {f"{folder}/level": level}
        if "full" in self.style:
            facts |= {f"{folder}/type": kind, f"{folder}/size": size, f"{folder}/coherency_line_size": 64}
        self.share(groups, [(f"{folder}/shared_cpu_list", f"{folder}/shared_cpu_map")], lambda _: facts)

    def write_cpus(self):
        for name, cpus in (("online", self.online), ("present", self.present), ("possible", self.present)):
            self.files[f"{CPU}/{name}"] = as_list(cpus)
        self.files.update({f"{CPU}/cpu{cpu}/online": int(cpu in self.online) for cpu in self.present})
        sockets = self.groups("sockets", "1")

        def names(*stems):
            return [(f"topology/{stem}_list", f"topology/{stem}") for stem in stems]

        # As on real machines, core_id starts again in each socket.
        each = max(1, len(self.cores) // len(sockets))
        self.share(
            self.cores, names("core_cpus", "thread_siblings"), lambda n: {"topology/core_id": n % each}
        )
        self.share(
            sockets, names("package_cpus", "core_siblings"), lambda n: {"topology/physical_package_id": n}
        )
        self.share(self.groups("books"), names("book_siblings"))
        if "full" in self.style:
            for index, cache in enumerate(
                [(1, "Data", "32K"), (1, "Instruction", "32K"), (2, "Unified", "1024K")]
            ):
                self.cache(index, self.cores, *cache)
        self.cache(3, self.groups("l3"), 3, "Unified", "32768K")
        self.files[f"{CPU}/isolated"] = self.facts.get("isolated", "")
        if "atoms" in self.facts:
            self.files["sys/devices/cpu_atom/cpus"] = self.facts["atoms"]
            self.files["sys/devices/cpu_core/cpus"] = as_list(self.online - set(numbers(self.facts["atoms"])))
        if "lowpower" in self.facts:
            self.files["sys/devices/cpu_lowpower/cpus"] = self.facts["lowpower"]
            others = numbers(f"{self.facts['atoms']},{self.facts['lowpower']}")
            self.files["sys/devices/cpu_core/cpus"] = as_list(self.online - set(others))
        self.files[f"{CPU}/online"] = self.facts.get("lxcfs", as_list(self.online))
        for item in self.facts.get("capacity", "").split():
            capacity, _, cpus = item.partition(":")
            self.files.update({f"{CPU}/cpu{cpu}/cpu_capacity": capacity for cpu in numbers(cpus)})

    def write_nodes(self):
        nodes = self.groups("nodes")
        ids = self.facts.get("node-ids", "").split() or [str(at) for at in range(len(nodes))]
        memory = self.facts.get("memory", "").split() or [64] * len(nodes)
        rows = [" ".join("10" if a == b else "20" for b in ids) for a in ids]
        rows = self.facts["distances"].split("|") if "distances" in self.facts else rows
        for number, cpus, size, row in zip(ids, nodes, memory, rows, strict=True):
            self.files[f"{NODE}/node{number}/cpulist"] = as_list(cpus)
            self.files[f"{NODE}/node{number}/cpumap"] = as_hex(cpus, self.width)
            self.files[f"{NODE}/node{number}/meminfo"] = f"Node {number} MemTotal:  {int(size) << 20} kB"
            self.files[f"{NODE}/node{number}/distance"] = row.strip()
        if nodes:
            self.files[f"{NODE}/online"] = as_list(map(int, ids))
        for address, node, name in self.devices:
            folder = f"sys/bus/pci/devices/{address}"
            self.files[f"{folder}/numa_node"] = node
            self.files[f"{folder}/local_cpulist"] = as_list(
                nodes[ids.index(node)] if node in ids else self.online
            )
            self.files[f"{folder}/class"] = "0x030200" if name == "gpu" else "0x020000"
            self.files[f"{folder}/vendor"] = "0x1002" if "amd" in self.facts.get("driver", "") else "0x10de"
            if name != "gpu":
                self.links[f"sys/class/net/{name}"] = f"../../devices/pci0000:00/{address}/net/{name}"

    def write_driver(self):
        vendor, *order = self.facts.get("driver", "none").split()
        gpus = [address for address, _, name in self.devices if name == "gpu"]
        granted = numbers(self.facts["granted"]) if "granted" in self.facts else range(len(gpus))
        for number, address in enumerate(gpus):
            minor = len(gpus) - 1 - number  # Minor numbers need not follow the bus.
            if vendor == "nvidia":
                self.files[f"proc/driver/nvidia/gpus/{address}/information"] = (
                    f"Model: \t\t NVIDIA H100\nIRQ:   \t\t 16\nGPU UUID: \t {uuid_of(number)}\n"
                    f"Bus Location: \t {address}\nDevice Minor: \t {minor}\nGPU Excluded:\t No"
                )
                self.files[f"dev/nvidia{minor if number in granted else 'ctl'}"] = ""
            elif vendor == "amd":
                self.files[f"{KFD}/0/properties"] = "cpu_cores_count 8\nsimd_count 0\nlocation_id 0"
                self.files[f"{KFD}/{9 + order.index(str(number))}/properties"] = (
                    f"simd_count 440\nlocation_id {int(address[5:7], 16) << 8}\ndomain 0\n"
                    f"drm_render_minor {128 + minor}\nunique_id {0xABCD0 + number}"
                )
                self.files[f"dev/dri/{f'renderD{128 + minor}' if number in granted else 'card0'}"] = ""

    def write_limits(self):
        status = {"Cpus_allowed_list": self.facts.get("allowed"), "Mems_allowed_list": self.facts.get("mems")}
        self.files["proc/self/status"] = "\n".join(
            f"{name}:\t{text}" for name, text in status.items() if text
        )
        if "power" in self.style:
            self.files["proc/cpuinfo"] = "processor\t: 0\ncpu\t\t: POWER10 (architected)"
        elif "full" in self.style:
            entry = "processor\t: {}\nvendor_id\t: AuthenticAMD\nmodel name\t: made up\n"
            self.files["proc/cpuinfo"] = "\n".join(map(entry.format, sorted(self.online)))
        if "quota" in self.facts:
            self.files["proc/self/cgroup"] = "0::/pod"
            self.files["proc/self/mountinfo"] = "30 20 0:26 / /sys/fs/cgroup rw - cgroup2 cgroup2 rw"
            self.files["sys/fs/cgroup/pod/cpu.max"] = f"{round(float(self.facts['quota']) * 100000)} 100000"


def write_files(root, files):
    folders = set()
    for name, text in files.items():
        path = Path(root, name)
        if path.parent not in folders:
            path.parent.mkdir(parents=True, exist_ok=True)
            folders.add(path.parent)
        path.write_text(f"{text}\n")


def write_machine(root, description):
    writer = _Writer(description)
    writer.write_cpus()
    writer.write_nodes()
    writer.write_driver()
    writer.write_limits()
    write_files(root, writer.files)
    for name, target in writer.links.items():
        Path(root, name).parent.mkdir(parents=True, exist_ok=True)
        Path(root, name).symlink_to(target)
    return Path(root)


TWO_SOCKETS = """
    cores    8 x 2 apart
    sockets  2
    nodes    2
    l3       2
"""
FOUR_GPUS = f"""{TWO_SOCKETS}
    device   0000:18:00.0 0 gpu
    device   0000:3b:00.0 0 gpu
    device   0000:5e:00.0 0 eth0
    device   0000:86:00.0 1 gpu
    device   0000:af:00.0 1 gpu
"""
SERVER_768 = """
    cores    384 x 2 apart
    sockets  2
    nodes    8
    l3       48
"""
