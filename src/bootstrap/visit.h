/* The receiving end of another rank's call to the desk. */
#ifndef CC_BOOTSTRAP_VISIT_H
#define CC_BOOTSTRAP_VISIT_H

#include "bootstrap/desk.h"

/* The longest frame between the desks of a group. */
size_t cc_desk_body_limit(const cc_group_t *group);

/* Takes over the line, whose WELCOME is queued. Without memory it hangs up. */
void cc_visit_open(cc_desk_t *desk, cc_line_t *line, int rank);
void cc_visit_close(cc_visit_t *visit);

/* Closes the visit if the caller has hung up. */
void cc_visit_listen(cc_desk_t *desk, cc_visit_t *visit, const cc_poller_t *poller);

void cc_visit_unseat(cc_visit_t *visit);

/* Sends `status`, this thread's error text, and this rank's losses. */
void cc_visit_veto(const cc_desk_t *desk, cc_visit_t *visit, ccomm_status_t status);

/* The roster must outlive its sending. */
void cc_visit_grant(cc_visit_t *visit, const cc_writer_t *roster);

#endif
