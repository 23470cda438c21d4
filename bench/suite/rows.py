"""What is compared with what, and the targets."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Callable

from . import probes, rpc
from .model import Better, Figure, Grid, Probe, Row, Sweep, size_text

KIB = 1 << 10
MIB = 1 << 20
LOWER, HIGHER = Better.LOWER, Better.HIGHER

# UCX's tests of the same work as each of ours. Its active messages reach the user's buffer only
# with -y.
UCX_TESTS = {
    "send-lat": ["tag_lat", "ucp_am_lat -y"],
    "send-bw": ["tag_bw", "ucp_am_bw -y"],
    "write-lat": ["ucp_put_lat"],
    "write-bw": ["ucp_put_bw"],
    "read-bw": ["ucp_get"],
    "atomic-lat": ["ucp_fadd"],
    "stream-bw": ["stream_bw"],
}


@dataclass(frozen=True)
class Case:
    """A test at one size, and the figures that the programs give for it."""

    test: str
    size: int
    sweep: Sequence[int] = ()  # the sizes measured in the same run, if there are others

    @property
    def name(self) -> str:
        return f"{self.test} {size_text(self.size)}"

    @property
    def sizes(self) -> Sequence[int]:
        return self.sweep or [self.size]

    @property
    def better(self) -> Better:
        return LOWER if self.test.endswith("-lat") else HIGHER

    @property
    def unit(self) -> str:
        if self.better is LOWER:
            return "µs"
        return "M/s" if self.size < KIB and not self.sweep else "MiB/s"

    def figure(self, label: str, probe: Probe, key: str = "") -> Figure:
        from_rate: dict[str, Callable[[float], float]] = {
            "µs": lambda rate: 1e6 / rate,
            "M/s": lambda rate: rate / 1e6,
            "MiB/s": lambda rate: rate * self.size / MIB,
        }
        return Figure(label, probe, key or str(self.size), from_rate[self.unit])

    def ours(self, *options: str, label: str = "rdmaproxy", **where: bool) -> Figure:
        return self.figure(label, probes.perf(self.test, self.sizes, *options, **where))

    def again(self, label: str) -> Figure:
        """Our default, measured once more as another row's rival."""
        return self.figure(label, replace(probes.perf(self.test, self.sizes), role=label))

    def ucx(self, *options: str, multi: bool = False, prefix: str = "UCX") -> list[Figure]:
        tests = [" ".join([test, *options]) for test in UCX_TESTS[self.test]]
        if (self.test, self.size, self.sweep) == ("send-lat", 8, ()):
            tests = [test.replace(" -y", "") for test in tests]  # as usually quoted; it favours UCX
        locked = [] if self.sweep else [f"{test} -M multi" for test in tests]
        probe = probes.ucx(tests + locked, self.sizes)
        return [
            self.figure(f"{prefix} {test.split()[0]}", probe, probes.ucx_key(test, self.size))
            for test in (locked if multi else tests)
        ]

    def socket(self, one_core: bool = False) -> Figure:
        test = "socket-lat" if self.better is LOWER else "socket-bw"
        return self.figure("Unix socket", probes.baseline(test, self.sizes, one_core))

    def libfabric(self) -> Figure:
        return self.figure("libfabric", probes.libfabric(self.sizes))

    def memcpy(self) -> Figure:
        return self.figure("memcpy", replace(probes.baseline("memcpy", self.sizes), role=self.test))

    def cache_line(self) -> Figure:
        return Case(self.test, 8).figure("cache line", probes.baseline("cacheline", [8]))

    def row(self, detail: str, ours: Figure, target: float, rivals: list[Figure]) -> Row:
        return Row(self.name + detail, self.unit, self.better, ours, target, rivals)


def against_ucx(
    case: Case,
    target: float,
    options: Sequence[str] = (),
    ucx_options: Sequence[str] = (),
    beside: Sequence[Figure] = (),
) -> list[Row]:
    """A row for each thread mode. Beside our default, the second, stands UCX's default."""
    single = case.ours(*options, "--threads", "single")
    detail = "".join(f" {option}" for option in options)
    return [
        replace(
            case.row(f"{detail}, single-thread", single, target, case.ucx(*ucx_options)),
            beside=[[figure] for figure in beside],
        ),
        replace(
            case.row(
                f"{detail}, thread-safe",
                case.ours(*options),
                target,
                case.ucx(*ucx_options, multi=True),
            ),
            beside=[case.ucx(*ucx_options, prefix="single-thread UCX")],
        ),
    ]


def speed_rows() -> list[Row]:
    small, page = Case("send-lat", 8), Case("send-lat", 4 * KIB)
    rate, medium, large = Case("send-bw", 8), Case("send-bw", 64 * KIB), Case("send-bw", MIB)
    write, write_rate = Case("write-lat", 8), Case("write-bw", 8)
    batches = ["--batch", "16"]
    rows = [
        *against_ucx(small, 0.95, beside=[small.cache_line(), small.libfabric(), small.socket()]),
        *against_ucx(rate, 2.5, beside=[rate.socket()]),
        *against_ucx(rate, 2.5, batches),
        *against_ucx(page, 0.8, beside=[page.libfabric(), page.socket()]),
        *against_ucx(medium, 1.2, beside=[medium.memcpy(), medium.socket()]),
        *against_ucx(large, 1.4, beside=[large.memcpy(), large.socket()]),
        *against_ucx(large, 1.0, ["--mem", "malloc"]),
        *against_ucx(write, 0.95, beside=[write.cache_line()]),
        *against_ucx(write_rate, 2),
        *against_ucx(write_rate, 2, batches),
    ]
    for case in Case("write-bw", MIB), Case("read-bw", MIB):
        rows += against_ucx(case, 1.0)
        rows.append(case.row(" against memcpy", case.ours(), 0.95, [case.memcpy()]))
    rows += against_ucx(Case("atomic-lat", 8), 0.8)
    # rp_cq_wait spins before it sleeps, so in a ping-pong it seldom sleeps at all.
    woken = small.ours("--wait", "sleep", label="ours with no spinning", spin=False)
    rows += against_ucx(
        small, 0.8, ["--wait", "sleep"], ["-I", "-E", "sleep"], [woken, small.socket()]
    )
    return rows


def reading(probe: Probe, key: str, scale: float = 1, label: str = "rdmaproxy") -> Figure:
    return Figure(label, probe, key, lambda value: value * scale)


def application_rows() -> list[Row]:
    def rate(name: str, label: str = "rdmaproxy") -> Figure:
        return reading(replace(probes.pattern(name), role=label), "msgs_per_s", 1e-6, label)

    def latency(name: str, label: str = "rdmaproxy") -> Figure:
        probe = replace(probes.pattern(name), role=label)
        return Figure(label, probe, "msgs_per_s", lambda each_second: 1e6 / each_second)

    write, send, heap = Case("write-lat", 8), Case("send-lat", 8), ("--mem", "malloc")
    gets = reading(probes.ucx_application("gets", 1), "msgs_per_s", 1e-3, "UCX")
    reads = reading(probes.pattern("scattered-reads"), "msgs_per_s", 1e-3)
    allocated = rate("writes", "allocated memory")
    polled = "8 B writes to heap memory, the target polling"
    return [
        Row(polled, "M/s", HIGHER, rate("heap-writes"), 10),
        Row(f"{polled}, against allocated", "M/s", HIGHER, rate("heap-writes"), 0.25, [allocated]),
        write.row(" --mem malloc", write.ours(*heap), 1.5, [send.ours(*heap, label="send-lat")]),
        # The first release made 0.4 million a second.
        Row(
            "8 B writes to heap memory, the target making no calls",
            "M/s",
            HIGHER,
            Case("write-bw", 8).ours(*heap),
            5 * 0.4,
        ),
        Row("scattered reads of heap memory", "k/s", HIGHER, reads, 1.2, [gets]),
        Row(
            "polling beside an armed, idle CQ",
            "µs",
            LOWER,
            latency("send-lat-beside-armed"),
            1.1,
            [latency("send-lat", "without it")],
        ),
        Row("datagram latency", "µs", LOWER, latency("datagram-lat"), 2, [latency("send-lat", "RC")]),
        Row("datagram rate", "M/s", HIGHER, rate("datagram-rate"), 0.5, [rate("send-rate", "RC")]),
    ]


def scale_rows() -> list[Row]:
    small = Case("send-lat", 8)
    many_qps = probes.program("bench/connections", "A", "B", 10000, 1000)
    few, many = (probes.program("bench/regions", "A", count) for count in (1000, 100000))
    asleep = small.ours("--wait", "sleep", one_core=True)
    no_slower = 1.1  # allows for noise
    return [
        small.row(", 1,000 QPs", small.ours("--qps", "1000"), 1.3, [small.again("one QP")]),
        small.row(" --wait sleep, one core", asleep, 2, [small.socket(one_core=True)]),
        Row(
            "10,000 QPs: memory for each",
            "KiB",
            LOWER,
            reading(many_qps, "bytes_per_qp", 1 / KIB),
            32,
        ),
        Row("10,000 QPs: connections", "/s", HIGHER, reading(many_qps, "connections_per_s"), 10000),
        Row("10,000 QPs: idle CPU", "%", LOWER, reading(many_qps, "idle_cpu_percent"), 0.1),
        *(
            Row(
                f"100,000 regions: {name}",
                "ns",
                LOWER,
                reading(many, key),
                no_slower,
                [reading(few, key, label="1,000 regions")],
            )
            for name, key in (("registration", "registration_ns"), ("8 B write", "write_ns"))
        ),
    ]


def growth_rows() -> list[Row]:
    """Each cost at ten times the usual number of unrelated objects, against the usual number."""
    costs = {
        ("channels", 1000): {
            "connect_us": "connecting one",
            "register_us": "rp_hub_register",
            "free_us": "rp_hub_free",
            "resume_us": "resuming each after a port fails",
        },
        ("completions", 10000): {
            "destroy_us": "rp_qp_destroy",
            "destroy_with_srq_us": "rp_qp_destroy with an SRQ",
        },
        ("connections", 1000): {"deregister_us": "rp_mr_destroy after 10 have written"},
        ("mappings", 1000): {
            "register_us": "rp_mr_register, moving pages",
            "deregister_us": "rp_mr_destroy, moving pages",
        },
        ("cqs", 1000): {"register_us": "rp_mr_register", "deregister_us": "rp_mr_destroy"},
        ("peers", 20): {
            "accept_us": "accepting one",
            "register_us": "rp_mr_register",
            "deregister_us": "rp_mr_destroy",
        },
        ("threads", 4): {"write_us": "an 8 B write by the last"},
    }
    rows = [
        Row(
            f"{10 * usual:,} {'CQs' if kind == 'cqs' else kind}: {name}",
            "µs",
            LOWER,
            reading(probes.program("bench/growth", kind, 10 * usual), key),
            2,
            [reading(probes.program("bench/growth", kind, usual), key, label=f"{usual:,}")],
        )
        for (kind, usual), names in costs.items()
        for key, name in names.items()
    ]
    resume = reading(probes.program("bench/growth", "channels", 10000), "resume_all_ms")
    return [*rows, Row("10,000 channels: all have resumed", "ms", LOWER, resume, 2000)]


def verbs_rows() -> list[Row]:
    cost = probes.verbs_cost()
    return [
        *(
            Row(
                f"added to a {kind}, {how}",
                "instructions",
                LOWER,
                reading(cost, f"{kind} {batch}"),
                target,
            )
            for kind, target in (
                ("request", 60),
                ("datagram", 60),
                ("completion", 30),
                ("completion with an immediate", 30),
            )
            for batch, how in ((1, "one at a time"), (16, "in batches of 16"))
        ),
        Row("provider calls for a batch", "", LOWER, reading(cost, "provider_calls"), 1),
        Row("allocations", "", LOWER, reading(cost, "allocations"), 0),
    ]


def proxy_rows() -> list[Row]:
    write, read = Case("write-bw", MIB), Case("read-lat", 8)
    idle = probes.idle_daemon(32)
    direct = [write.again("direct")]
    return [
        write.row("", write.ours(proxy=True), 0.9, direct),
        write.row(" --mem malloc", write.ours("--mem", "malloc", proxy=True), 0.5, direct),
        Row(
            read.name,
            "µs",
            LOWER,
            read.ours(proxy=True),
            0.7,
            [read.again("direct")],
            excess=True,
        ),
        Row("idle daemon: CPU", "%", LOWER, reading(idle, "cpu_percent"), 0.5),
        Row("idle client: memory", "KiB", LOWER, reading(idle, "bytes_per_client", 1 / KIB), 1024),
    ]


def messaging_rows() -> list[Row]:
    small, large, stream = Case("msg-lat", 8), Case("msg-bw", MIB), Case("stream-bw", 64 * KIB)
    cache = probes.program("bench/msg_costs", "cache")
    heap = replace(probes.program("bench/msg_costs", "heap"), steady=True)
    failover = probes.program("bench/msg_costs", "failover", 10)
    return [
        small.row("", small.ours(), 1.25, [Case("send-lat", 8).again("send-lat")]),
        large.row("", large.ours(), 0.9, [Case("send-bw", MIB).again("send-bw")]),
        stream.row(" against a socket", stream.ours(), 2, [stream.socket()]),
        stream.row(" against UCX", stream.ours(), 1, stream.ucx()),
        Row(
            "cache hit among 100,000 regions",
            "ns",
            LOWER,
            reading(cache, "cache_hit_ns"),
            100,
            beside=[[reading(cache, "cache_hit_new_address_ns", label="a new address")]],
        ),
        Row(
            "heap growth over 10 million messages",
            "B",
            LOWER,
            reading(heap, "heap_growth_bytes"),
            0,
        ),
        *(
            Row(f"failover at the {end} end, worst of 10", "ms", LOWER, reading(failover, key), 50)
            for end, key in (("dialling", "resume_worst_ms"), ("listening", "resume_far_worst_ms"))
        ),
    ]


def checking_rows() -> list[Row]:
    """The checking mode against the same test without it."""

    def row(case: Case, memory: str, most: float) -> Row:
        options = ("--mem", memory)
        plain = replace(probes.perf(case.test, case.sizes, *options), role="unchecked")
        target = most if case.better is LOWER else 1 / most
        checked = case.ours(*options, label="checked", check=True)
        return case.row(f" --mem {memory}", checked, target, [case.figure("unchecked", plain)])

    return [
        row(Case(test, size), memory, most)
        for size, most in ((64, 10), (MIB, 4))
        for test in ("send-lat", "send-bw", "write-lat", "write-bw", "read-bw")
        for memory in ("alloc", "malloc")
    ]


def sections() -> dict[str, list[Row]]:
    return {
        "application": application_rows(),
        "rpc": rpc.rows(),
        "speed": speed_rows(),
        "scale": scale_rows(),
        "growth": growth_rows(),
        "verbs": verbs_rows(),
        "proxy": proxy_rows(),
        "messaging": messaging_rows(),
        "checking": checking_rows(),
    }


def sweep(
    test: str, sizes: Sequence[int], title: str, curves: dict[str, Callable[[Case], list[Figure]]]
) -> Sweep:
    cases = [Case(test, size, sizes) for size in sizes]
    points = {label: {case.size: at(case) for case in cases} for label, at in curves.items()}
    return Sweep(test, title, cases[0].unit, cases[0].better, points)


GRID_SIZES = [8, 24, 64, 200, 512, 1500, 4 * KIB, 10000, 64 * KIB, 200000, MIB, 3 * MIB, 16 * MIB]


def grid(pinned: bool) -> Grid:
    """Our speed over UCX's, when both write what they send and read what they receive."""

    def cell(shape: str, test: str, memory: str, size: int) -> list[Figure]:
        ours = probes.perf(f"{test}-{shape}", [size], "--touch", "--mem", memory, pinned=pinned)
        rival = probes.ucx_application(shape, size, pinned)
        return [Figure("UCX", rival, "msgs_per_s"), Figure("rdmaproxy", ours, str(size))]

    kinds = {"allocated": ("send", "alloc"), "heap": ("send", "malloc"), "channel": ("msg", "malloc")}
    curves = {
        f"{name}, {kind}": {size: cell(shape, *how, size) for size in GRID_SIZES}
        for name, shape in (("ping-pong", "lat"), ("stream", "bw"))
        for kind, how in kinds.items()
    }
    where = "pinned" if pinned else "unpinned"
    return Grid(f"grid-{where}", f"An application's speed, {where}", "times UCX's", HIGHER, curves)


def sweeps(fine: bool) -> list[Sweep]:
    """Apart from the grids, these use the single-thread mode, which is UCX's default."""
    sizes = [1 << shift for shift in (*range(0, 26, 1 if fine else 3), 26)]
    single = ["--threads", "single"]
    compared: dict[str, Callable[[Case], list[Figure]]] = {
        "rdmaproxy": lambda case: [case.ours(*single)],
        "rdmaproxy, heap memory": lambda case: [case.ours(*single, "--mem", "malloc")],
        "UCX": lambda case: case.ucx(),
        "Unix socket": lambda case: [case.socket()],
    }
    few_sizes = sizes[::2]  # fi_pingpong starts slowly, and takes one size at a time
    latency = {
        **compared,
        "libfabric": lambda case: (
            [Case(case.test, case.size, few_sizes).libfabric()] if case.size in few_sizes else []
        ),
        "cache line": lambda case: [case.cache_line()],
    }
    bandwidth = {**compared, "memcpy": lambda case: [case.memcpy()]}
    return [
        grid(pinned=True),
        grid(pinned=False),
        sweep("send-lat", sizes, "Send latency: half the round trip", latency),
        sweep("send-bw", sizes, "Send bandwidth", bandwidth),
    ]
