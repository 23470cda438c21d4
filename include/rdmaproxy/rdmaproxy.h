/** @file
 * The whole rdmaproxy API. base.h states the conventions that every call shares.
 */
#ifndef RDMAPROXY_RDMAPROXY_H
#define RDMAPROXY_RDMAPROXY_H

#include <rdmaproxy/base.h>
#include <rdmaproxy/channel.h>
#include <rdmaproxy/connection.h>
#include <rdmaproxy/counters.h>
#include <rdmaproxy/cq.h>
#include <rdmaproxy/datagram.h>
#include <rdmaproxy/device.h>
#include <rdmaproxy/event.h>
#include <rdmaproxy/fault.h>
#include <rdmaproxy/hub.h>
#include <rdmaproxy/interrupt.h>
#include <rdmaproxy/log.h>
#include <rdmaproxy/memory.h>
#include <rdmaproxy/mr_cache.h>
#include <rdmaproxy/pool.h>
#include <rdmaproxy/proxy.h>
#include <rdmaproxy/qp.h>
#include <rdmaproxy/settings.h>
#include <rdmaproxy/srq.h>
#include <rdmaproxy/status.h>
#include <rdmaproxy/stream.h>
#include <rdmaproxy/window.h>
#include <rdmaproxy/work.h>

#endif
