/** @file
 * Status codes, and the error message that explains each failure.
 */
#ifndef RDMAPROXY_STATUS_H
#define RDMAPROXY_STATUS_H

#include <rdmaproxy/base.h>

RP_BEGIN_DECLS

#define RP_STATUS_LIST(X)                                                            \
    X(RP_OK, 0, "success")                                                           \
    X(RP_ERR_AGAIN, -1, "nothing is ready yet")                                      \
    X(RP_ERR_QUEUE_FULL, -2, "the queue is full")                                    \
    X(RP_ERR_TIMEOUT, -3, "the time ran out")                                        \
    X(RP_ERR_INVALID, -4, "an argument is not valid")                                \
    X(RP_ERR_LIMIT, -5, "a size or count is over the limit")                         \
    X(RP_ERR_ACCESS, -6, "the access rights do not go together")                     \
    X(RP_ERR_BAD_MEMORY, -7, "the memory is not mapped with the rights needed")      \
    X(RP_ERR_STATE, -8, "the object is in the wrong state")                          \
    X(RP_ERR_BUSY, -9, "the object is in use")                                       \
    X(RP_ERR_UNSUPPORTED, -10, "the device cannot do this")                          \
    X(RP_ERR_NOT_FOUND, -11, "there is no such item")                                \
    X(RP_ERR_NO_MEMORY, -12, "memory ran out")                                       \
    X(RP_ERR_NO_RESOURCES, -13, "descriptors, threads or a quota ran out")           \
    X(RP_ERR_PERMISSION, -14, "permission was denied")                               \
    X(RP_ERR_NO_DEVICE, -15, "there is no such device")                              \
    X(RP_ERR_DEVICE_LOST, -16, "the device has failed or been removed")              \
    X(RP_ERR_BAD_ADDRESS, -17, "the address is malformed")                           \
    X(RP_ERR_ADDRESS_IN_USE, -18, "the address is in use")                           \
    X(RP_ERR_UNREACHABLE, -19, "the device cannot reach the address")                \
    X(RP_ERR_REFUSED, -20, "nothing listens at the address")                         \
    X(RP_ERR_REJECTED, -21, "the peer rejected the connection")                      \
    X(RP_ERR_DISCONNECTED, -22, "the connection has ended")                          \
    X(RP_ERR_PROTOCOL, -23, "the peer broke the protocol or speaks another version") \
    X(RP_ERR_OVERRUN, -24, "the completion queue overflowed")                        \
    X(RP_ERR_CANCELED, -25, "the operation was cancelled")                           \
    X(RP_ERR_CONFIG, -26, "a setting is not valid")                                  \
    X(RP_ERR_SYSTEM, -27, "the operating system or the driver failed")

/** What a call returns. Calls that return a count use `int` for the same values. */
typedef enum rp_status { RP_STATUS_LIST(RP_ENUMERATOR) } rp_status;

/** The enumerator's name, or "unknown". Static text; thread-safe, never blocks or fails. */
RP_API const char *rp_status_name(int status);

/** What the status means in general. Static text; thread-safe, never blocks or fails. */
RP_API const char *rp_status_text(int status);

/** The nearest positive errno value; 0 for success. Thread-safe, never blocks or fails. */
RP_API int rp_status_to_errno(int status);

/** The status for an errno value of either sign. Thread-safe, never blocks or fails. */
RP_API rp_status rp_status_from_errno(int error);

/**
 * Explains this thread's latest failure: the step, the values, the cause and, if known, the cure.
 *
 * The text belongs to the thread, and is empty before its first failure. It lasts until the thread
 * next fails a call, posts, polls or moves a message; releasing things successfully leaves it
 * alone. Thread-safe, never blocks or fails.
 */
RP_API const char *rp_last_error(void);

/**
 * Sets this thread's explanation and returns `status`, so that a layer built on the library can
 * fail the way the library does. rp_last_error() may be an argument. Control characters are escaped
 * and the text is cut to RP_TEXT_MAX. Thread-safe, never blocks; errno is preserved.
 */
RP_API rp_status rp_fail(rp_status status, const char *format, ...)
    __attribute__((format(printf, 2, 3), cold));

RP_END_DECLS

#endif
