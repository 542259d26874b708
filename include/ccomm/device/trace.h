/*
 * Marks put a kernel's own events in the trace. Include <ccomm/device.h>.
 *
 * The team's first member records each mark, and the trace shows each such thread on a track of its
 * own. A mark never waits, and neither synchronises the team nor orders memory. On a handle of
 * zeros it touches no memory.
 */
#ifndef CCOMM_DEVICE_TRACE_H
#define CCOMM_DEVICE_TRACE_H

#include <ccomm/device/team.h>

/** How many bytes of a mark's name are kept. */
#define CCOMM_MARK_NAME_BYTES 28

/** Records an instant. `name` is best a literal, and `value` is shown beside it. */
CCOMM_INLINE void ccomm_mark(ccomm_team_t team, ccomm_trace_t trace, const char *name,
                             uint64_t value);

/** Like ccomm_mark(), but starts a span. Spans nest, and one that is never ended shows as such. */
CCOMM_INLINE void ccomm_mark_begin(ccomm_team_t team, ccomm_trace_t trace, const char *name,
                                   uint64_t value);

/** Ends the latest span that this team began. */
CCOMM_INLINE void ccomm_mark_end(ccomm_team_t team, ccomm_trace_t trace);

#endif
