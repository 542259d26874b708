/* A listener, and the strangers that have connected but not yet shown that they know the key. */
#ifndef CC_BOOTSTRAP_LOBBY_H
#define CC_BOOTSTRAP_LOBBY_H

#include "bootstrap/line.h"

/* Takes over the line. */
typedef void (*cc_admit_fn)(void *data, cc_line_t *line, const cc_hello_t *hello);

typedef struct cc_lobby {
    int listener; /* Or -1. */
    size_t slot;
    uint64_t paused_until;
    cc_list_t strangers; /* Oldest first. */
    size_t stranger_count;
    size_t unproven_count; /* Admitted lines that the owner has yet to trust. It keeps the count. */
    const unsigned char *key;
    cc_admit_fn admit;
    void *data;
} cc_lobby_t;

/* The caller then sets `listener`, which the lobby owns. */
void cc_lobby_init(cc_lobby_t *lobby, const unsigned char *key, cc_admit_fn admit, void *data);

/* When to drop a stranger or an unproven line. It is sooner while they are many. */
uint64_t cc_lobby_expiry(const cc_lobby_t *lobby, const cc_line_t *line);

void cc_lobby_watch(cc_lobby_t *lobby, cc_poller_t *poller);

/*
 * Accepts, reads hellos, and admits or drops. With a null poller it tries every socket. An error
 * means that a connection had to be left waiting or was lost; the lobby goes on working.
 */
ccomm_status_t cc_lobby_serve(cc_lobby_t *lobby, const cc_poller_t *poller);

/* May be called again. */
void cc_lobby_close(cc_lobby_t *lobby);

#endif
