/* Carries out the commands on standard input, and prints a line for each. */
#include <endian.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "kvstore.h"

enum { TIMEOUT_MS = 30000, REREADS_MAX = 10000 };

struct client {
    rp_cq *cq;
    rp_qp *qp;
    rp_mr *buffer; /* one record */
    struct table_address table;
};

static rp_wc next_completion(const struct client *client)
{
    rp_wc wc;

    if (check(rp_cq_wait(client->cq, &wc, 1, TIMEOUT_MS)) == 0)
        die("the server is silent");
    if (wc.status != RP_WC_SUCCESS)
        die(wc.status == RP_WC_FLUSH_ERR ? "the server has gone" : rp_wc_status_text(wc.status));
    return wc;
}

static void put(const struct client *client, struct record *record)
{
    const rp_sge sge = rp_mr_sge(client->buffer, 0, sizeof(*record));
    const rp_send_wr wr = {.sges = &sge, .sge_count = 1};

    record_seal(record);
    memcpy(rp_mr_data(client->buffer), record, sizeof(*record));
    check(rp_post_recv(client->qp, &(rp_recv_wr){0}, 1, NULL));
    check(rp_post_send(client->qp, &wr, 1, NULL));

    const rp_wc first = next_completion(client);
    const rp_wc second = next_completion(client);
    const uint32_t answer = first.opcode == RP_WC_RECV ? first.imm : second.imm;

    puts(answer == PUT_STORED ? "stored" : "error: the table is full");
}

/* Returns a whole record or a free slot, never one that a PUT was changing. */
static const struct record *read_slot(const struct client *client, size_t slot)
{
    const struct record *record = rp_mr_data(client->buffer);
    const rp_sge sge = rp_mr_sge(client->buffer, 0, sizeof(*record));
    const rp_send_wr wr = {.opcode = RP_OP_READ,
                           .sges = &sge,
                           .sge_count = 1,
                           .remote_addr = le64toh(client->table.addr) + slot * sizeof(*record),
                           .rkey = (uint32_t)le64toh(client->table.rkey)};

    for (int reread = 0; reread < REREADS_MAX; reread++) {
        check(rp_post_send(client->qp, &wr, 1, NULL));
        next_completion(client);
        if (record_is_whole(record) || record_is_free(record))
            return record;
        if (reread > 0)
            usleep(1000); /* the server has lost its core in the middle of a PUT */
    }
    die("a record stays torn");
}

static void get(const struct client *client, const struct record *wanted)
{
    for (size_t attempt = 0; attempt < TABLE_SLOTS; attempt++) {
        const struct record *record = read_slot(client, record_slot(wanted, attempt));

        if (record_is_free(record))
            break;
        if (memcmp(record->key, wanted->key, KEY_MAX) == 0) {
            printf("value %.*s\n", VALUE_MAX, record->value);
            return;
        }
    }
    puts("missing");
}

static void obey(const struct client *client, char *line)
{
    const char *verb = strsep(&line, " ");
    const char *key = strsep(&line, " ");
    const char *value = line;
    struct record record = {0};

    if (key == NULL || strcmp(verb, value != NULL ? "put" : "get") != 0) {
        puts("error: say 'put KEY VALUE' or 'get KEY'");
    } else if (strlen(key) > KEY_MAX || (value != NULL && strlen(value) > VALUE_MAX)) {
        printf("error: a key has up to %d bytes, and a value up to %d\n", KEY_MAX, VALUE_MAX);
    } else if (value == NULL) {
        memcpy(record.key, key, strnlen(key, KEY_MAX));
        get(client, &record);
    } else {
        memcpy(record.key, key, strnlen(key, KEY_MAX));
        memcpy(record.value, value, strnlen(value, VALUE_MAX));
        put(client, &record);
    }
}

void run_client(const char *address)
{
    const rp_conn_attr greeting = {.size = sizeof(greeting),
                                   .private_data = KVSTORE_GREETING,
                                   .private_data_length = sizeof(KVSTORE_GREETING)};
    rp_qp_attr attr = {.size = sizeof(attr), .flags = RP_QP_SIGNAL_ALL};
    rp_conn_info info = {.size = sizeof(info)};
    struct client client;
    rp_device *device;
    rp_pd *pd;
    char *line = NULL;

    check(rp_device_open(NULL, NULL, &device));
    check(rp_pd_create(device, &pd));
    check(rp_cq_create(device, NULL, &client.cq));
    check(rp_mr_alloc(pd, sizeof(struct record), RP_ACCESS_LOCAL_WRITE, &client.buffer));
    attr.send_cq = client.cq;
    check(rp_qp_create(pd, &attr, &client.qp));
    check(rp_connect(client.qp, address, &greeting));
    check(rp_conn_query(client.qp, &info));
    memcpy(&client.table, info.private_data, sizeof(client.table));

    for (size_t room = 0; getline(&line, &room, stdin) > 0;) {
        line[strcspn(line, "\n")] = '\0';
        obey(&client, line);
    }
    free(line);

    check(rp_qp_destroy(client.qp));
    check(rp_mr_destroy(client.buffer));
    check(rp_cq_destroy(client.cq));
    check(rp_pd_destroy(pd));
    check(rp_device_close(device));
}
