#!/usr/bin/env bash
# Real port, GID and device-removal events, on a Soft-RoCE device made for the purpose.
exec "$RP_BUILD/tests/bin/guest_events"
