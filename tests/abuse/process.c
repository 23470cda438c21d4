/* Measuring and changing the process on either side. */
#include <dirent.h>
#include <grp.h>
#include <malloc.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <unistd.h>

#include "abuse.h"

int count_entries(const char *folder)
{
    DIR *entries = opendir(folder);
    expect(entries != NULL);
    int count = -2;
    while (readdir(entries) != NULL)
        count++;
    closedir(entries);
    return count;
}

static int measure(void *args)
{
    struct footprint *footprint = args;
    const size_t page = (size_t)sysconf(_SC_PAGESIZE);
    char line[512];
    char *rest;
    footprint->descriptors = count_entries("/proc/self/fd") - 1;
    footprint->threads = count_entries("/proc/self/task");

    FILE *file = fopen("/proc/self/maps", "re");
    expect(file != NULL);
    while (fgets(line, sizeof line, file) != NULL)
        footprint->shared_mappings += strstr(line, "/memfd:") != NULL;
    fclose(file);

    file = fopen("/proc/self/statm", "re");
    expect(file != NULL && fgets(line, sizeof line, file) != NULL);
    fclose(file);
    footprint->address_space = strtoul(line, &rest, 10) * page;
    footprint->resident = strtoul(rest, NULL, 10) * page;
    const struct mallinfo2 heap = mallinfo2();
    footprint->heap = heap.uordblks + heap.hblkhd;
    return 0;
}

struct footprint footprint_of(struct side *side)
{
    struct footprint footprint = {0};
    SIDE_CALL(side, measure, &footprint);
    return footprint;
}

void expect_no_growth_at(struct where where, struct side *side, struct footprint before)
{
    for (const int64_t deadline = now_ms() + PATIENCE_MS;; sleep_us(1000)) {
        const struct footprint now = footprint_of(side);
        if (now.descriptors <= before.descriptors && now.threads <= before.threads &&
            now.shared_mappings <= before.shared_mappings)
            return;
        if (now_ms() > deadline)
            fail_at(where, "descriptors went from %d to %d, threads %d to %d, mappings %d to %d",
                    before.descriptors, now.descriptors, before.threads, now.threads,
                    before.shared_mappings, now.shared_mappings);
    }
}

struct setting_call {
    char name[64];
    char value[128];
};

static int run_set(void *args)
{
    const struct setting_call *call = args;
    return rp_setting_set(call->name, call->value);
}

void set_setting(struct side *side, const char *name, const char *value)
{
    struct setting_call call = {0};
    snprintf(call.name, sizeof call.name, "%s", name);
    snprintf(call.value, sizeof call.value, "%s", value);
    expect_ok(SIDE_CALL(side, run_set, &call));
}

static pthread_mutex_t log_mutex = PTHREAD_MUTEX_INITIALIZER;
static char latest_error[RP_TEXT_MAX];

static void note_error(const rp_log_record *record, void *context)
{
    (void)context;
    pthread_mutex_lock(&log_mutex);
    if (record->category == RP_LOG_ERROR)
        snprintf(latest_error, sizeof latest_error, "%s", record->message);
    pthread_mutex_unlock(&log_mutex);
}

static int run_capture(void *args)
{
    (void)args;
    rp_log_set_callback(note_error, NULL);
    return 0;
}

void capture_log(struct side *side)
{
    side_call(side, run_capture, NULL, 0);
}

static int search_log(void *args)
{
    pthread_mutex_lock(&log_mutex);
    const bool found = strstr(latest_error, args) != NULL;
    latest_error[0] = '\0';
    pthread_mutex_unlock(&log_mutex);
    return found;
}

bool has_logged(struct side *side, const char *words)
{
    char copy[64] = "";
    snprintf(copy, sizeof copy, "%s", words);
    return side_call(side, search_log, copy, sizeof copy) == 1;
}

static int become(void *args)
{
    const uid_t uid = *(const uid_t *)args;
    if (geteuid() != 0 || setgroups(0, NULL) != 0 || setgid(uid) != 0 || setuid(uid) != 0)
        return 0;
    /* As if that user had started it. */
    expect(prctl(PR_SET_DUMPABLE, 1) == 0);
    return 1;
}

bool drop_root(struct side *side, uid_t uid)
{
    return SIDE_CALL(side, become, &uid) == 1;
}
