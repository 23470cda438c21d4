/* Reading a connection: it cuts the byte stream into frames and hands each to its QP. Short frames
 * pass through the connection's buffer, and a long payload goes from the socket to its registered
 * buffers. It owns a connection's `input`. Functions need the group's lock. */
#ifndef RP_SOFT_STREAM_INPUT_H
#define RP_SOFT_STREAM_INPUT_H

#include "soft/stream/connection.h"

/* Takes what has arrived, up to a bound, and returns the bytes read. It parks the connection at a
 * control frame or a failure, and marks it busy if it leaves frames for the next poll. */
size_t rp__stream_read(struct stream_peer *peer);
/* Takes the control frame that a connection was parked at, and returns its type. */
enum soft_message_type rp__stream_take_control(struct stream_peer *peer,
                                               struct soft_cm_message *message);

#endif
