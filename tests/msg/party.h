/* Each process of a test is one party, with one hub and one channel or stream. */
#ifndef RP_TESTS_MSG_PARTY_H
#define RP_TESTS_MSG_PARTY_H

#include "support/side.h"
#include "support/suite.h"

#define CASE(area, name) suite_add(area "." #name, name, NULL)

struct party {
    rp_hub *hub;
    rp_acceptor *acceptor;
    rp_channel *channel;
    rp_stream *stream;
};
extern struct party me;

struct setup {
    rp_hub_attr attr; /* times left at 0 are made generous */
    bool stream;
    bool two_devices; /* where the device has a sibling */
    bool accept_here; /* else the peer process accepts */
    uint32_t backlog;
    char address[256];
};

/* These take a `struct setup`, on either side. */
side_function party_open;
side_function party_listen; /* opens the hub too, and sets `address` */
side_function party_accept;
side_function party_connect;
/* These take nothing. Leaving closes whatever is open, and expects it to go well. */
side_function party_leave;
side_function party_close_channel;

/* Starts a peer process and connects the two parties. */
struct side *pair_up(struct setup *setup);
void part(struct side *peer);
/* Closes what is open here, when the other end is known to be gone. */
void leave_alone(void);

/* The channel, or the one under the stream. */
rp_channel *my_channel(void);
rp_channel_info my_info(void);
/* Takes events until one of this type comes. */
rp_hub_event await_event(rp_hub_event_type type);
bool dump_says(const char *words);
/* Waits until the hub's dump holds these words. */
void await_dump(const char *words);
/* Waits for poll(2) events on the descriptor, and returns whether they came. */
bool polls(int fd, short events, int timeout_ms);
/* Breaks the connection under the channel, if it has one; it works on any device. */
side_function cut_path;
/* Lower the hub's times. Set at its opening, they would also hurry the first connection. */
void shorten_failover(int failover_ms);
void shorten_keepalive(uint32_t keepalive_ms);
/* Fails a channel now, as failover_ms would. */
void give_up_on(rp_channel *channel);
/* suite_rounds(), with a fifth of them on a machine that is slow enough to scale its times. */
uint32_t rounds(uint32_t quick);
bool device_has(rp_cap cap);
/* A generous timeout with which a call still lends its buffer. Through the proxy that is none, and
 * the suite's watchdog has to end a hang. */
int lending_timeout_ms(void);
bool death_is_certain(void);
void need_faults(void);
/* Holds back the reads that this side posts, by a `uint64_t` of microseconds. */
side_function delay_reads;

/* Bytes that depend on `tag` and on their place; `offset` is the place of the first. */
void fill(uint8_t *data, size_t length, uint64_t tag, uint64_t offset);
bool matches(const uint8_t *data, size_t length, uint64_t tag, uint64_t offset);
/* Overwrites a buffer that has been given back, and checks that nothing has written to it since. */
void scribble(uint8_t *data, size_t length);
bool is_scribbled(const uint8_t *data, size_t length);

uint8_t *memory_get(size_t length, bool from_hub);
void memory_put(uint8_t *memory, bool from_hub);

/* Whole messages, or a stream's bytes from `offset` on, that are made and checked by tag. */
struct parcel {
    uint32_t length;
    uint32_t count; /* 0 means 1; each further message has the next tag */
    uint64_t tag;
    uint64_t offset;
    bool from_hub;
};
side_function send_parcel;
side_function expect_parcel;

void add_channel_cases(void);
void add_fast_path_cases(void);
void add_flow_cases(void);
void add_reclaim_cases(void);
void add_timeout_cases(void);
void add_failover_cases(void);
void add_protocol_cases(void);
void add_server_cases(void);
void add_stream_cases(void);
void add_thread_cases(void);
void add_isolation_cases(void);

#endif
