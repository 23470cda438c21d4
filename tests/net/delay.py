"""Usage: delay.py INTERFACE INTERFACE MILLISECONDS

Passes Ethernet frames between two interfaces, each after a delay. Not every kernel has netem.
"""

import collections
import select
import socket
import sys
import time

ETH_P_ALL = 3
SOL_PACKET = 263
# With this option a frame keeps its offloads: it may be long, and have no checksum yet.
PACKET_VNET_HDR = 15
FRAME_MAX = 1 << 17


def attach(interface: str) -> socket.socket:
    port = socket.socket(socket.AF_PACKET, socket.SOCK_RAW)
    port.setsockopt(SOL_PACKET, PACKET_VNET_HDR, 1)
    port.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 24)
    port.bind((interface, ETH_P_ALL))
    return port


def main() -> None:
    left, right = attach(sys.argv[1]), attach(sys.argv[2])
    delay = int(sys.argv[3]) / 1000
    in_flight: collections.deque[tuple[float, socket.socket, bytes]] = collections.deque()
    print("ready", flush=True)
    while True:
        timeout = max(in_flight[0][0] - time.monotonic(), 0) if in_flight else None
        for port in select.select([left, right], [], [], timeout)[0]:
            frame = port.recv(FRAME_MAX)
            in_flight.append((time.monotonic() + delay, right if port is left else left, frame))
        while in_flight and in_flight[0][0] <= time.monotonic():
            _, port, frame = in_flight.popleft()
            port.send(frame)


if __name__ == "__main__":
    main()
