/* Divides the scratch among pipes, packets and slots, and tells kernels where each lies. */
#ifndef CC_COLLECTIVES_LAYOUT_H
#define CC_COLLECTIVES_LAYOUT_H

#include "object.h"

/* These two need only the config and the peer's kind of channel. */
int cc_coll_pipe_streams(const cc_coll_t *coll);
size_t cc_coll_pipe_capacity(const cc_coll_t *coll, int peer);

/* Sets `layout`, once the ranks have agreed on the lanes and on who is near. */
ccomm_status_t cc_coll_lay_out(cc_coll_t *coll);

/* Writes the tables and the blank plan, once the regions are shared. */
ccomm_status_t cc_coll_write_tables(cc_coll_t *coll);

#endif
