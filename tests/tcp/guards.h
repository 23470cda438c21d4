/* What the tcp device does with bad input, and the promises that it makes about strangers. All
 * traffic stays on loopback, between devices and sockets that a case opens. */
#ifndef RP_TESTS_TCP_GUARDS_H
#define RP_TESTS_TCP_GUARDS_H

#include "support/pair.h"
#include "support/suite.h"

#define CASE(area, name) suite_add(area "." #name, name, NULL)

void add_acknowledgement_cases(void);
void add_admission_cases(void);
void add_disclosure_cases(void);
void add_frame_cases(void);
void add_transfer_cases(void);

#endif
