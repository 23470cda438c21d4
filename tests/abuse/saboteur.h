/* Stands between the library and libc, by link-time wrapping, to make chosen calls fail. */
#ifndef RP_TESTS_SABOTEUR_H
#define RP_TESTS_SABOTEUR_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Fails the `nth` call that any thread makes from now on, counting from 1. With `lasting`, each
 * later allocation fails too. */
void saboteur_arm(uint32_t nth, bool lasting);
/* Returns the function that was made to fail first, or null if there were too few calls. */
const char *saboteur_disarm(void);
/* How many blocks were allocated while it was armed, and not freed since. */
size_t saboteur_live_blocks(void);

#endif
