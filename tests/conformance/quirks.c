/* Where a real device differs from the strict result. A failing case prints what it found in
 * quotes: that text is the row's `result`. The software devices have no rows. */
#include <fnmatch.h>

#include "conformance.h"

struct quirk {
    const char *device; /* a glob; a proxy device goes by the name of the device behind it */
    const char *cases;  /* a glob */
    const char *result;
    const char *reason;
};

static const struct quirk quirks[] = {
    {"rxe*", "access.*_event*", "event none", "rxe raises no event for a request that it refuses"},
};

const char *quirk_reason(const char *case_name, const char *result)
{
    const char *device = side_here()->info.name;
    const char *colon = strrchr(device, ':');
    for (const struct quirk *quirk = quirks; quirk < quirks + COUNT_OF(quirks); quirk++)
        if (fnmatch(quirk->device, colon != NULL ? colon + 1 : device, 0) == 0 &&
            fnmatch(quirk->cases, case_name, FNM_EXTMATCH) == 0 &&
            strcmp(quirk->result, result) == 0)
            return quirk->reason;
    return NULL;
}
