/* Where a group meets, and the key that its ranks share beforehand. */
#ifndef CC_CORE_BOOTSTRAP_PLACE_H
#define CC_CORE_BOOTSTRAP_PLACE_H

#include "base/address.h"
#include "base/siphash.h"

enum {
    /* The ports that a launcher's job may use, because other programs may hold some. */
    CC_PORT_RANGE = 8,
    CC_MAX_HOST_ADDRESSES = 4,
};

typedef struct cc_place {
    unsigned char key[CC_KEY_BYTES];
    char host[CC_HOST_BYTES]; /* If it is empty, `address` is the place. */
    uint16_t first_port;
    int port_count;
    cc_address_t address;
    bool one_off; /* The root listens before any rank starts, and serves only one group. */
} cc_place_t;

typedef struct cc_place_text {
    char text[CC_HOST_BYTES + 32];
} cc_place_text_t;

/* Mixes a text into the key. Ranks meet only if they mixed in the same texts. */
void cc_place_mix(cc_place_t *place, const char *text);

cc_place_text_t cc_place_text(const cc_place_t *place);

/* Gives the place's addresses, with its first port. It may block on a name server. */
ccomm_status_t cc_place_resolve(const cc_place_t *place,
                                cc_address_t addresses[CC_MAX_HOST_ADDRESSES], size_t *count);

/* Listens at the first free port. `interface` is CCOMM_SOCKET_INTERFACE. */
ccomm_status_t cc_place_listen(const cc_place_t *place, const char *interface,
                               const cc_address_t *addresses, size_t count, int *listener);

/* Makes a one-off place with a random key, and listens there. */
ccomm_status_t cc_place_open(const char *interface, cc_place_t *place, int *listener);

/* Chooses the address at which a rank that found the root at `root` awaits its peers. */
ccomm_status_t cc_place_choose_interface(const cc_place_t *place, const char *interface,
                                         const cc_address_t *root, cc_address_t *address);

#endif
