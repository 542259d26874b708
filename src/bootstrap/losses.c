#include "bootstrap/losses.h"

#include <stdlib.h>

#include "base/status.h"

ccomm_status_t cc_losses_init(cc_losses_t *losses, int size)
{
    *losses = (cc_losses_t){.size = size, .version = 1};
    losses->by_rank = calloc((size_t)size, sizeof *losses->by_rank);
    return losses->by_rank ? CCOMM_OK : cc_fail_no_memory("the list of lost ranks");
}

void cc_losses_destroy(cc_losses_t *losses)
{
    free((void *)losses->by_rank);
}

unsigned cc_losses_of(const cc_losses_t *losses, int rank)
{
    return atomic_load(&losses->by_rank[rank]);
}

/* 0 for anything but one ccomm_loss_t. A rank that is gone without a word may have closed. */
static int severity(unsigned loss)
{
    static const unsigned by_severity[] = {CCOMM_LOST_ABORTED, CCOMM_LOST_SILENT,
                                           CCOMM_LOST_EXCLUDED, CCOMM_LOST_DIED, CCOMM_LOST_CLOSED};
    for (int i = 0; i < (int)(sizeof by_severity / sizeof *by_severity); i++)
        if (by_severity[i] == loss)
            return i + 1;
    return 0;
}

void cc_losses_note(cc_losses_t *losses, int rank, ccomm_loss_t loss)
{
    unsigned char known = atomic_load(&losses->by_rank[rank]);
    while (severity(loss) > severity(known))
        if (atomic_compare_exchange_weak(&losses->by_rank[rank], &known, (unsigned char)loss)) {
            atomic_fetch_add(&losses->version, 1);
            return;
        }
}

void cc_losses_note_answer(cc_losses_t *losses, int rank)
{
    unsigned char silent = CCOMM_LOST_SILENT;
    atomic_compare_exchange_strong(&losses->by_rank[rank], &silent, 0);
}

const char *cc_loss_text(unsigned loss)
{
    switch (loss) {
    case CCOMM_LOST_ABORTED:
        return "has aborted";
    case CCOMM_LOST_CLOSED:
        return "has destroyed its communicator";
    case CCOMM_LOST_EXCLUDED:
        return "was excluded by a shrink";
    default:
        return "has died, has destroyed its communicator or cannot be reached";
    }
}

void cc_losses_write(cc_writer_t *body, const cc_losses_t *losses)
{
    for (int rank = 0; rank < losses->size; rank++) {
        unsigned loss = cc_losses_of(losses, rank);
        /* One rank's giving up on another says nothing about the rest. */
        if (loss == 0 || loss == CCOMM_LOST_ABORTED)
            continue;
        cc_write_u32(body, loss);
        cc_write_u32(body, (uint32_t)rank);
    }
    cc_write_u32(body, 0);
}

void cc_losses_merge(cc_reader_t *body, int self, cc_losses_t *losses)
{
    for (uint32_t loss; (loss = cc_read_u32(body)) != 0;) {
        uint32_t rank = cc_read_u32(body);
        body->failed |= rank >= (uint32_t)losses->size || severity(loss) == 0;
        if (body->failed)
            return;
        if ((int)rank != self || loss == CCOMM_LOST_EXCLUDED)
            cc_losses_note(losses, (int)rank, (ccomm_loss_t)loss);
    }
}
