/* One end of checked two-way traffic over two devices. Each line of input makes it wait until the
 * traffic flows over the device that the line names. At the end of input it stops and reports.
 *
 * Usage: two_rails listen|connect DEVICES PATHS
 */
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "traffic.h"

/* After an interface has gone down, Soft-RoCE can take 50 s to release an object. */
#define FAILOVER_MS (PATIENCE_MS + 2 * 50000)

static void print_events(void)
{
    for (rp_hub_event event; rp_hub_wait_event(me.hub, &event, 0) == RP_OK;)
        fprintf(stderr, "%s: %s\n", event.device_name, event.text);
}

static void await_device(const char *name)
{
    const int64_t deadline = now_ms() + FAILOVER_MS;
    for (rp_channel_info info = my_info();
         info.state != RP_CHANNEL_UP || strcmp(info.device_name, name) != 0; info = my_info()) {
        print_events();
        if (now_ms() > deadline || info.state == RP_CHANNEL_FAILED)
            fail_at(HERE, "the channel is %s on %s, not up on %s",
                    rp_channel_state_name(info.state), info.device_name, name);
        sleep_us(5000);
    }
}

int main(int argc, char **argv)
{
    expect(argc == 4);
    const bool listening = strcmp(argv[1], "listen") == 0;
    const rp_hub_attr attr = {.size = sizeof attr,
                              .max_channels = 2,
                              .window = 8,
                              .keepalive_ms = (uint32_t)PATIENCE_MS,
                              .failover_ms = (uint32_t)FAILOVER_MS};
    expect_ok(rp_hub_open(argv[2], &attr, &me.hub));
    if (listening) {
        expect_ok(rp_channel_listen(me.hub, argv[3], 0, &me.acceptor));
        expect_ok(rp_channel_accept(me.acceptor, &me.channel, PATIENCE_MS));
    } else {
        expect_ok(rp_channel_connect(me.hub, argv[3], &me.channel, PATIENCE_MS));
    }
    struct traffic traffic = {.seed_out = listening, .seed_in = !listening, .largest = 300 * KIB};
    traffic_start(&traffic);

    for (char line[RP_NAME_MAX]; fgets(line, sizeof line, stdin) != NULL;) {
        line[strcspn(line, "\n")] = '\0';
        await_device(line);
        traffic_await(20);
        print_events();
        printf("flowing on %s\n", line);
        fflush(stdout);
    }
    traffic_stop(&traffic);
    printf("%" PRIu64 " %" PRIu64 " %" PRIu64 "\n", traffic.sent, traffic.received,
           my_info().resumes);
    return party_leave(NULL);
}
