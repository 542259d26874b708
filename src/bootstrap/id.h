/* A one-off place as the 128 bytes of a ccomm_id_t. */
#ifndef CC_BOOTSTRAP_ID_H
#define CC_BOOTSTRAP_ID_H

#include <ccomm/comm.h>

#include "bootstrap/place.h"

ccomm_status_t cc_id_encode(const cc_rendezvous_address_t *root_address, ccomm_id_t *id);
ccomm_status_t cc_id_parse(const ccomm_id_t *id, cc_rendezvous_address_t *root_address);

#endif
