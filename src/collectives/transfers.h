#ifndef CC_COLLECTIVES_TRANSFERS_H
#define CC_COLLECTIVES_TRANSFERS_H

#include "object.h"

/* ccomm_coll_skip() for what this library has just refused. It keeps the refusal's text. */
void cc_coll_skip_refused(cc_coll_t *coll, size_t calls, const ccomm_coll_transfer_t *transfers,
                          size_t count, void *stream);

#endif
