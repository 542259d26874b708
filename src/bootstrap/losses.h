/* What one rank knows of the others' fates. Any thread may read or add to it. */
#ifndef CC_BOOTSTRAP_LOSSES_H
#define CC_BOOTSTRAP_LOSSES_H

#include <ccomm/group.h>

#include <stdatomic.h>

#include "base/wire.h"

enum {
    CC_LOSS_WIRE_BYTES = 8
};

typedef struct cc_losses {
    int size;
    atomic_uchar *by_rank; /* One ccomm_loss_t, or 0. */
    atomic_uint version;   /* Rises with each change. */
} cc_losses_t;

ccomm_status_t cc_losses_init(cc_losses_t *losses, int size);
void cc_losses_destroy(cc_losses_t *losses);

unsigned cc_losses_of(const cc_losses_t *losses, int rank);

/* Keeps the graver of this and what was known. */
void cc_losses_note(cc_losses_t *losses, int rank, ccomm_loss_t loss);

/* The rank has answered, so it is no longer silent. */
void cc_losses_note_answer(cc_losses_t *losses, int rank);

/* Such as "has died". */
const char *cc_loss_text(unsigned loss);

void cc_losses_write(cc_writer_t *body, const cc_losses_t *losses);

/* Adds what another rank knows. Of `self`, it believes only that it was excluded. */
void cc_losses_merge(cc_reader_t *body, int self, cc_losses_t *losses);

#endif
