/** @file
 * Streams: socket-like byte streams. They are built on channels, and channel.h's rules on paths,
 * buffers, failure and waits hold for them too.
 */
#ifndef RDMAPROXY_STREAM_H
#define RDMAPROXY_STREAM_H

#include <rdmaproxy/channel.h>

RP_BEGIN_DECLS

typedef struct rp_stream rp_stream; /**< One end of a stream. */

/** @name Each is to a stream what the call of the same name is to a channel. */
/** @{ */
RP_API rp_status rp_stream_listen(rp_hub *hub, const char *paths, uint32_t backlog,
                                  rp_acceptor **acceptor);
RP_API rp_status rp_stream_accept(rp_acceptor *acceptor, rp_stream **stream, int timeout_ms);
RP_API rp_status rp_stream_connect(rp_hub *hub, const char *paths, rp_stream **stream,
                                   int timeout_ms);
RP_API int rp_stream_fd(rp_stream *stream);
RP_API rp_status rp_stream_watch(rp_stream *stream, uint32_t events, void *context);
RP_API rp_status rp_stream_query(rp_stream *stream, rp_channel_info *info);
RP_API rp_status rp_stream_close(rp_stream *stream, int timeout_ms);
/** @} */

/**
 * Writes bytes and returns how many: all of them, up to RP_MESSAGE_MAX, unless the time runs out or
 * the stream ends first. Thread-safe; blocks up to the timeout.
 * Errors, only if nothing was written: those of rp_channel_send(); RP_ERR_STATE after a shutdown.
 */
RP_API int rp_stream_write(rp_stream *stream, const void *data, size_t length, int timeout_ms);

/**
 * Reads the bytes that have arrived, up to `capacity`, and returns how many. 0 means that the peer
 * has shut down or closed, and all was read. Thread-safe; blocks for the first byte, up to the
 * timeout. Errors: those of a failed channel; RP_ERR_INVALID for capacity 0.
 */
RP_API int rp_stream_read(rp_stream *stream, void *buffer, size_t capacity, int timeout_ms);

/**
 * Ends writing; reading goes on. The peer reads what was written, and then the end. Repeating it is
 * harmless. Thread-safe, never waits for the peer. Errors: those of a failed channel.
 */
RP_API rp_status rp_stream_shutdown(rp_stream *stream);

/**
 * Packs a live stream, with its unread and undelivered bytes, into a descriptor, and frees it. Pass
 * the descriptor to another process of this host, by inheritance or over a Unix socket. It must be
 * imported within the peer's `failover_ms`. Whoever can read it can take the stream.
 *
 * The caller closes the descriptor, which is close-on-exec. After an error the stream is as it was.
 * Nothing else may use the stream meanwhile. Blocks up to the timeout if the stream was accepted,
 * since the peer must then open a port. Errors: those of a failed channel; RP_ERR_REFUSED;
 * RP_ERR_STATE until the bytes that a cancelled thread was reading have been read.
 */
RP_API int rp_stream_export(rp_stream *stream, int timeout_ms);

/**
 * Takes over an exported stream, which then resumes in the background. It works once per export.
 *
 * The caller keeps `fd`, and closes the stream. Control call. Errors: RP_ERR_PROTOCOL if `fd` holds
 * no stream; RP_ERR_LIMIT if the hub is full or its window is smaller.
 */
RP_API rp_status rp_stream_import(rp_hub *hub, int fd, rp_stream **stream);

RP_END_DECLS

#endif
