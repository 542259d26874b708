/* Passing the result of a step to the peer, so that both ends of a set-up fail or succeed alike. */
#ifndef CC_CORE_OUTCOME_H
#define CC_CORE_OUTCOME_H

#include "base/status.h"
#include "base/wire.h"

/* A failure travels with `text`. */
static inline void cc_write_outcome(cc_writer_t *writer, ccomm_status_t status, const char *text)
{
    cc_write_u32(writer, status);
    if (status != CCOMM_OK)
        cc_write_text(writer, text);
}

static inline ccomm_status_t cc_fail_malformed(int peer)
{
    return cc_fail(CCOMM_ERR_MISMATCH,
                   "rank %d sent a malformed set-up message: run one version of ccomm on all ranks",
                   peer);
}

/* Returns the peer's status, and makes its text this thread's. */
static inline ccomm_status_t cc_read_outcome(cc_reader_t *reader, int peer)
{
    char text[CC_MESSAGE_BYTES] = "";
    uint32_t status = cc_read_u32(reader);
    if (status != CCOMM_OK)
        cc_read_text(reader, text, sizeof text);
    if (reader->failed || status == CCOMM_PENDING || status > CCOMM_ERR_LINK)
        return cc_fail_malformed(peer);
    return status == CCOMM_OK ? CCOMM_OK : cc_fail(status, "rank %d reports: %s", peer, text);
}

#endif
