/* What torchrun, Open MPI and Slurm say in the environment. */
#ifndef CC_BOOTSTRAP_LAUNCHER_H
#define CC_BOOTSTRAP_LAUNCHER_H

#include <ccomm/comm.h>

#include "bootstrap/place.h"

/* Mixes the launcher's name for this job into the place's key. Does nothing without a launcher. */
void cc_launcher_mix_job(cc_rendezvous_address_t *root_address);

/* Fills in where the launcher's ranks meet. The key and the secret must be complete. */
ccomm_status_t cc_launcher_find_root(cc_rendezvous_address_t *root_address);

/* The first host of a Slurm node list such as "gpu[07-09,12],cpu3". */
bool cc_first_slurm_host(const char *list, char host[CC_HOST_BYTES]);

#endif
