/* A key-value store. A PUT is a send, which the server carries out. A GET is an RDMA read of the
 * server's table, which the server never hears of.
 *
 * A read can overlap a PUT and see part of each value, and its bytes come in no promised order. So
 * each record carries a checksum, and a reader that finds it wrong reads again.
 */
#ifndef KVSTORE_H
#define KVSTORE_H

#include <rdmaproxy/rdmaproxy.h>

enum { KEY_MAX = 56, VALUE_MAX = 960, TABLE_SLOTS = 4096 };

/* A slot of the table, and the body of a PUT. Texts are padded with zeros, and a free slot is all
 * zeros. A key lives in the first slot, from its home on, that was free when it was first put. */
struct record {
    char key[KEY_MAX];
    char value[VALUE_MAX];
    uint64_t checksum; /* little-endian, as are the numbers below */
};

/* The private data with which the server accepts. */
struct table_address {
    uint64_t addr;
    uint64_t rkey;
};

/* The immediate data that answers a PUT. */
enum put_answer { PUT_STORED, PUT_TABLE_FULL };

#define KVSTORE_GREETING "kvstore 1"

void record_seal(struct record *record);
bool record_is_whole(const struct record *record);
bool record_is_free(const struct record *record);
/* The slot to try for the record's key at the given attempt, counted from 0. */
size_t record_slot(const struct record *record, size_t attempt);

_Noreturn void die(const char *why);
/* Passes on a result of the library, unless it is a failure. */
int check(int result);

void run_server(const char *address);
void run_client(const char *address);

#endif
