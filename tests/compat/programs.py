"""The outside programs that run on the layer, and what each must show."""

from __future__ import annotations

from dataclasses import dataclass, replace

HOST = "127.0.0.1"


@dataclass(frozen=True)
class Case:
    """Shell commands, of which the server is optional. Each must end with status 0."""

    name: str
    server: str
    client: str
    # Counters of the library that the processes' logs must show above zero.
    counters: tuple[str, ...] = ("send.requests", "recv.messages")
    prints: str = ""  # a pattern that the client's output must hold
    ready: str = ""  # the server's output when it is ready; by default it listens
    endless: bool = False  # the server serves until it is killed
    proxied: bool = False  # the device is proxy:shm
    only_shm: bool = False  # it needs a LID, multicast or shared memory
    mistakes: tuple[str, ...] = ()  # the kinds of error that the checking mode rightly reports


def pair(command: str, *counters: str, name: str = "", proxied: bool = False) -> Case:
    """A client whose command is the server's and the host."""
    wanted = counters or Case.counters
    return Case(name or command, command, f"{command} {HOST}", wanted, proxied=proxied)


def pingpongs(device: str) -> list[Case]:
    kinds = [f"ibv_{kind}_pingpong" for kind in ("rc", "uc", "ud", "srq")]
    variants = [f"{kind} -c{option}" for kind in kinds for option in ("", " -e")]
    variants += ["ibv_rc_pingpong -c -N", "ibv_rc_pingpong -c -g 0"]
    gid = "" if device == "shm" else " -g 0"  # as on any Ethernet port
    moving = "rdmaproxy run --move-pages ibv_rc_pingpong -c -e -s 65536 -n 20"
    moved = Case(
        "ibv_rc_pingpong on moved pages",
        f"echo $$ >pid && exec {moving}",
        f"grep -q rdmaproxy-moved /proc/$(cat pid)/maps && {moving} {HOST}",
        only_shm=True,
    )
    return [*(pair(f"{variant}{gid} -n 100", name=variant) for variant in variants), moved]


def rdmacm_utilities() -> list[Case]:
    def bound(command: str, *counters: str) -> Case:
        wanted = counters or Case.counters
        return Case(command, f"{command} -b {HOST}", f"{command} -s {HOST}", wanted)

    def rping(options: str, proxied: bool = False) -> Case:
        command = f"rping -a {HOST} -C 5 -V{options}"
        name = f"rping{options}" + (" through the proxy" if proxied else "")
        wanted = ("read.bytes", "write.bytes")
        return Case(name, f"{command} -s", f"{command} -c", wanted, proxied=proxied)

    mckey = f"mckey -m 239.1.1.1 -b {HOST}"
    cmtime = "cmtime -c 10"
    return [
        rping(""),
        rping(" -q"),
        rping("", proxied=True),
        bound("ucmatose"),
        bound("ucmatose -m"),
        bound("udaddy", "send_imm.requests", "recv.messages"),
        bound("rstream -S 4096 -C 10 -T v", "write_imm.bytes"),
        bound("rstream -S 4096 -C 10 -T b", "write_imm.bytes"),
        bound("riostream -S 4096 -C 10", "write.bytes"),
        Case(
            "mckey",
            f"stdbuf -oL {mckey}",
            f"{mckey} -s",
            ("recv.messages",),
            ready="receiving",
            only_shm=True,
        ),
        Case(
            "cmtime",
            f"{cmtime} -b {HOST}",
            f"{cmtime} -s {HOST}",
            ("cm_received.accept",),
            endless=True,
        ),
        Case("rdma_server", f"rdma_server -s {HOST}", f"rdma_client -s {HOST}"),
        Case(
            "rcopy",
            "rcopy",
            f"head -c 3000000 /dev/urandom >sent && rcopy sent {HOST}:copy && cmp sent copy",
            ("write_imm.bytes",),
            endless=True,
        ),
    ]


def perftest() -> list[Case]:
    counters = {
        "send": "recv.messages",
        "write": "write.bytes",
        "read": "read.bytes",
        "atomic": "fetch_add.requests",
    }
    tests = [f"ib_{kind}_{measure}" for kind in counters for measure in ("lat", "bw")]
    variants = [test + option for test in tests for option in ("", " -R")]
    variants += [f"ib_send_bw {option}" for option in ("-c UD", "-c UC", "--use-srq", "-e")]
    variants.append("ib_write_bw -c UC")
    cases = [pair(f"{each} -F -n 20", counters[each.split("_")[1]], name=each) for each in variants]
    for each in "ib_write_bw", "ib_write_bw -R -b":
        name = f"{each} through the proxy"
        cases.append(pair(f"{each} -F -n 20", "write.bytes", name=name, proxied=True))
    return cases


def other_benchmarks() -> list[Case]:
    def qperf(options: str) -> Case:
        command = f"qperf {HOST} -t 1 {options}"
        wanted = ("recv.messages", "write_imm.bytes")
        return Case(f"qperf {options}", "qperf", command, wanted, prints="bw += ", endless=True)

    def fio(verb: str) -> Case:
        command = "fio --thread --name=job --ioengine=rdma --port=7000 --bs=4k --size=256k"
        client = f"{command} --rw=write --hostname={HOST} --verb={verb}"
        return Case(f"fio {verb}", f"{command} --rw=read", client, (f"{verb}.bytes",), "err= 0")

    return [
        replace(qperf("rc_lat rc_rdma_write_bw"), only_shm=True),
        qperf("-cm1 rc_lat rc_rdma_write_bw"),
        fio("write"),
        fio("send"),
    ]


def middleware() -> list[Case]:
    def libfabric(kind: str) -> Case:
        # rxm polls its CQ and then, every 10 ms, its connection events. If it is descheduled in
        # between, it sees the peer's disconnect first and cancels a last send that has succeeded.
        settings = "FI_UNIVERSE_SIZE=4 FI_OFI_RXM_CM_PROGRESS_INTERVAL=1000000"
        command = f"{settings} fi_pingpong -p verbs -e {kind} -I 10 -S 1024 -c"
        return pair(command, name=f"fi_pingpong {kind}")

    def ucx(transport: str) -> Case:
        command = f"ucx_perftest -x {transport} -d rp0:1"
        return Case(f"ucx_perftest {transport}", command, f"{command} {HOST} -t am_lat -n 20 -w 2")

    tagged = "UCX_TLS=rc_verbs,ud_verbs ucx_perftest"
    mpirun = (
        "UCX_TLS=rc_verbs,ud_verbs,self mpirun -np 4 --oversubscribe --mca mpi_yield_when_idle 1 "
        "--mca pml ucx --mca pml_ucx_tls any --mca pml_ucx_devices any --mca btl self"
    )
    return [
        Case("Open MPI", "", f"{mpirun} mpi_check", prints="4 ranks agree"),
        *map(libfabric, ("msg", "dgram", "rdm")),
        *map(ucx, ("rc_verbs", "ud_verbs")),
        Case("ucx_perftest tag_bw", tagged, f"{tagged} {HOST} -t tag_bw -s 65536 -n 20 -w 2"),
    ]


def cases(device: str) -> list[Case]:
    """The slowest come first, so that they overlap with the rest."""
    pyverbs = "/usr/bin/python3 -B $STAGE/pyverbs_suite.py"
    found = [
        # Its traffic() fills the buffer of a receive that it has already posted.
        Case("pyverbs", "", pyverbs, (), "as expected", only_shm=True, mistakes=("target_written",)),
        *middleware(),
        *other_benchmarks(),
        *rdmacm_utilities(),
        Case("ibv_devinfo", "", "ibv_devinfo -v", (), r"hca_id:\s+rp0[\s\S]*PORT_ACTIVE"),
        *pingpongs(device),
        *perftest(),
    ]
    return [case for case in found if device == "shm" or not (case.only_shm or case.proxied)]
