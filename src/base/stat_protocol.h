/* What `rdmaproxy stat --pid` and a process agree on. The two may be of different releases.
 *
 * The process listens on the abstract Unix socket RP__STAT_SOCKET_PREFIX, its pid as it knows it, a
 * slash and a random word, so that nobody can take the name first. The reader sends nothing. It
 * gets one packet, an int32_t that is 0 or an errno, and with 0 a memfd that holds the snapshot.
 *
 * A snapshot is lines of text, one for each record: its kind, then fields, with tabs between. A
 * field is a name, an rp__stat_type and a value. Values hold no control characters. A reader
 * ignores the kinds that it does not know. */
#ifndef RP_BASE_STAT_PROTOCOL_H
#define RP_BASE_STAT_PROTOCOL_H

#define RP__STAT_SOCKET_PREFIX "rdmaproxy/stat/"

enum rp__stat_type {
    RP__STAT_TEXT = '=',
    RP__STAT_NUMBER = '#',
    RP__STAT_COUNTER = '+', /* a number that only grows */
};

#endif
