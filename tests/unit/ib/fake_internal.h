/* What the parts of the stand-in share. */
#ifndef TESTS_UNIT_IB_FAKE_INTERNAL_H
#define TESTS_UNIT_IB_FAKE_INTERNAL_H

#include "fake.h"

/* Holds the lock until the function returns. */
#define FAKE_LOCKED __attribute__((cleanup(fake_leave), unused)) const int held = fake_enter()
/* Starts a call that can fail, and returns `failure` from it if the script says so. */
#define FAKE_CALL_AS(name, failure) \
    FAKE_LOCKED;                    \
    if (fake_trips(name))           \
    return failure
#define FAKE_CALL(failure) FAKE_CALL_AS(__func__, failure)

extern struct ibv_device fake_adapters[FAKE_ADAPTERS];
extern const struct ibv_context_ops fake_ops;

int fake_enter(void);
void fake_leave(const int *held);
/* Waits while the test holds this call. */
void fake_wait(const char *call);
/* Sets errno if the call is to fail. */
bool fake_trips(const char *call);
/* Reports an errno as the provider does. */
int fake_result(int error);
void fake_complain(const char *text);
void *fake_new(size_t size);
int fake_delete(void *object);
/* Descriptors that are readable while their count is above zero. */
int fake_semaphore(void);
void fake_post(int fd);
bool fake_take(int fd);
void fake_forget_events(const void *element);
void fake_reset_cm(void);

#endif
