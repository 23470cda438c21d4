/* What a client can say on the daemon's socket. A record of kind 0 is raw bytes, and ends the input
 * because it may break the framing. Any other is the start of a call. */
#include "proxy_rig.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    static struct rig rig;
    struct record record;
    rig_enter(&rig);
    for (bool open = true; open && next_record(&data, &size, &record);) {
        struct rp__proxy_call call;
        memset(&call, 0, sizeof call);
        memcpy(&call, record.bytes, RP__MIN(record.length, sizeof call));
        if (record.kind == 0)
            rp__shm_link.send(rig.socket, record.bytes, record.length, -1);
        open = record.kind != 0 && rig_call(&rig, &call) != 0;
    }
    rig_leave(&rig);
    return 0;
}
