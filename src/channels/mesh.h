/* What the objects that are built on a mesh need beyond its public functions. */
#ifndef CC_CHANNELS_MESH_H
#define CC_CHANNELS_MESH_H

#include <ccomm/mesh.h>

#include "core/comm.h"

/* Does cc_comm_use() on the mesh's communicator. End the use with that communicator's handle. */
ccomm_status_t cc_mesh_use_comm(const char *function, ccomm_mesh_t *handle, cc_comm_t **comm);

#endif
