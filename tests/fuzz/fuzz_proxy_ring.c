/* What a client can put in the memory that it shares with the daemon. A record of kind 0 scribbles
 * at the cache line that its first two bytes name. Any other is an entry of that type. */
#include "proxy_rig.h"

/* The region's key differs from run to run, so inputs write this in its place. */
#define KEY_PLACEHOLDER 0x101U

static void fill_in_keys(const struct rig *rig, struct rp__proxy_post *post)
{
    if (post->rkey == KEY_PLACEHOLDER)
        post->rkey = rig->reply.mr.rkey;
    for (size_t i = 0; i < RP_MAX_SGE; i++) {
        if (post->sges[i].lkey == KEY_PLACEHOLDER)
            post->sges[i].lkey = rig->reply.mr.lkey;
    }
}

static void scribble(struct rig *rig, const struct record *record)
{
    uint16_t line = 0;
    if (record->length < sizeof line)
        return;
    memcpy(&line, record->bytes, sizeof line);
    const size_t offset = (size_t)line * RP__CACHE_LINE % sizeof *rig->shared;
    memcpy(rig->mapping.base + offset, record->bytes + sizeof line,
           RP__MIN(record->length - sizeof line, sizeof *rig->shared - offset));
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    static struct rig rig;
    struct record record;
    rig_enter(&rig);
    struct rp__ring_writer posts = rp__ring_writer(&rig.shared->posts, NULL);
    while (next_record(&data, &size, &record) && rp__ring_has_room(&posts, RP__ENTRY_CELLS_MAX)) {
        union rp__entry entry = {.words = {0}};
        memcpy(entry.words, record.bytes, record.length);
        fill_in_keys(&rig, &entry.post);
        if (record.kind == 0)
            scribble(&rig, &record);
        else
            rp__ring_write(&posts, record.kind, &entry, record.length);
    }
    /* A call makes the server take everything that was posted before it. */
    rig_call(&rig, &(struct rp__proxy_call){.op = RP__PROXY_CQ_COLLECT});
    rig_leave(&rig);
    return 0;
}
