/*
 * The root's listeners, and its half of each handshake (see handshake.h). A process that is in its
 * handshake may be anybody, so the root hears of it only once it has proved that it belongs.
 */
#ifndef CC_BOOTSTRAP_ADMISSION_H
#define CC_BOOTSTRAP_ADMISSION_H

#include "bootstrap/handshake.h"
#include "bootstrap/lobby.h"

typedef struct cc_admission_callbacks {
    void *data;
    /* Takes over the line, whose WELCOME is queued and has not left. */
    void (*on_proved)(void *data, cc_line_t *line, const cc_hello_t *hello,
                      const cc_session_t *session);
    /* A rank of this job speaks another protocol version, as this thread's error text says. */
    void (*on_other_version)(void *data, const cc_hello_t *hello);
} cc_admission_callbacks_t;

/* The second is the Unix socket of the handshake, if the first is TCP and there is no secret. */
enum {
    CC_MAIN_LOBBY,
    CC_LOCAL_LOBBY,
    CC_LOBBY_COUNT,
};

typedef struct cc_admission {
    cc_place_t place;
    uint32_t attempt;
    const cc_logger_t *logger;
    cc_admission_callbacks_t callbacks;
    unsigned char token[CC_TOKEN_BYTES]; /* Of the communicator that is forming. */
    cc_challenge_t challenge;            /* All but the nonce. */
    cc_lobby_t lobbies[CC_LOBBY_COUNT];
    cc_list_t candidates;                     /* Those that have been challenged. */
    cc_failure_t failure;                     /* The first shortage that must end the meeting. */
    char first_refused[CC_MESSAGE_BYTES / 2]; /* Who was kept out, and why. */
} cc_admission_t;

/* Takes over `listener`. Close the admission whatever the result, and do not move it. */
ccomm_status_t cc_admission_open(cc_admission_t *admission, int listener, const cc_place_t *place,
                                 uint32_t attempt, const cc_logger_t *logger,
                                 const cc_admission_callbacks_t *callbacks);

void cc_admission_watch(cc_admission_t *admission, cc_poller_t *poller);

/* Accepts and advances handshakes. An error is a shortage in this process. */
ccomm_status_t cc_admission_serve(cc_admission_t *admission, const cc_poller_t *poller);

/* Sends this thread's error text as a REFUSAL. Only a rank that has its WELCOME can check a seal.
 */
void cc_admission_refuse(const cc_admission_t *admission, cc_line_t *line, bool sealed);

/* Closes the listeners, and the connections that have not proved themselves. May be called again.
 */
void cc_admission_close(cc_admission_t *admission);

#endif
