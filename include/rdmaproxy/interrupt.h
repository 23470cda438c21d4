/** @file
 * Ending a wait from another thread or from a signal handler.
 */
#ifndef RDMAPROXY_INTERRUPT_H
#define RDMAPROXY_INTERRUPT_H

#include <rdmaproxy/status.h>

RP_BEGIN_DECLS

/**
 * Makes the calling thread's waits give RP_ERR_CANCELED, instead of sleeping, while `fd` is
 * readable; -1 undoes that. Use an eventfd or a pipe, which any thread or signal handler may
 * write(2) to, or a signalfd. Several threads may name one descriptor.
 *
 * It applies to every call that takes a timeout. The library never reads `fd`, so waits keep ending
 * until the caller empties it, and a write just before a wait is not lost. An interrupted
 * rp_connect() or rp_accept() ends its attempt, as rp_disconnect() would.
 *
 * The caller keeps `fd` open until it is replaced or the thread ends. Thread-safe, never blocks.
 * Errors: RP_ERR_INVALID if `fd` is not open.
 */
RP_API rp_status rp_interrupt_on(int fd);

RP_END_DECLS

#endif
