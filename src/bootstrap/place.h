/* Where a group meets, and what its ranks share beforehand. */
#ifndef CC_BOOTSTRAP_PLACE_H
#define CC_BOOTSTRAP_PLACE_H

#include "base/address.h"
#include "bootstrap/token_file.h"

enum {
    /* The ports that a launcher's job may use, because other programs may hold some. */
    CC_PORT_RANGE = 8,
    /* Of a host name, and of a one-off place. */
    CC_MAX_HOST_ADDRESSES = 4,
    CC_MAX_PLACE_ADDRESSES = 16,
};

typedef struct cc_place {
    unsigned char key[CC_KEY_BYTES]; /* Tells jobs apart. Only a one-off place's is secret. */
    bool has_secret;
    unsigned char secret[CC_KEY_BYTES]; /* From the id or CCOMM_TOKEN; otherwise zero. */
    cc_token_file_t token_file;

    char host[CC_HOST_BYTES]; /* If it is empty, `addresses` are the place. */
    uint16_t first_port;
    int port_count;
    cc_address_t addresses[CC_MAX_PLACE_ADDRESSES]; /* Of one listener, the likeliest first. */
    size_t address_count;
    bool one_off; /* The root listens before any rank starts, and serves only one group. */
} cc_place_t;

typedef struct cc_place_text {
    char text[CC_HOST_BYTES + 32];
} cc_place_text_t;

/* Mixes a text into the key. Ranks meet only if they mixed in the same texts. */
void cc_place_mix(cc_place_t *place, const char *text);

/* `token` is CCOMM_TOKEN. If it is empty, the ranks must be one user's. */
void cc_place_guard(cc_place_t *place, const char *token);

/* Starts a one-off place, whose key is also its secret. */
void cc_place_init_one_off(cc_place_t *place, const unsigned char key[CC_KEY_BYTES]);

/* A number that is the same for ranks with the same key and secret. */
uint64_t cc_place_digest(const cc_place_t *place);

cc_place_text_t cc_place_text(const cc_place_t *place);

/* Who serves the meeting there, for error texts. */
const char *cc_place_root_name(const cc_place_t *place);

/* Gives the place's addresses, with its first port. It may block on a name server. */
ccomm_status_t cc_place_resolve(const cc_place_t *place,
                                cc_address_t addresses[CC_MAX_PLACE_ADDRESSES], size_t *count);

/* Listens at the first free port. `interface` is CCOMM_SOCKET_INTERFACE. */
ccomm_status_t cc_place_listen(const cc_place_t *place, const char *interface,
                               const cc_address_t *addresses, size_t count, int *listener);

/*
 * Makes a one-off place with a random key, and listens there. Nothing shows yet which of this
 * host's addresses the ranks can reach, so the place has all of them unless `interface` names one.
 */
ccomm_status_t cc_place_open(const char *interface, cc_place_t *place, int *listener);

/*
 * Chooses the address at which a rank that found the root at `root` awaits its peers. On the root's
 * host this is a guess, which the roster may correct.
 */
ccomm_status_t cc_place_choose_interface(const cc_place_t *place, const char *interface,
                                         const cc_address_t *root, cc_address_t *address);

#endif
