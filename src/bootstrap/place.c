#include "bootstrap/place.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>

#include "base/address.h"
#include "base/random.h"
#include "base/socket.h"
#include "base/status.h"
#include "bootstrap/protocol.h"

static const cc_address_t wildcards[2] = {{.v6.sin6_family = AF_INET6},
                                          {.v6.sin6_family = AF_INET}};

void cc_place_mix(cc_place_t *place, const char *text)
{
    cc_key_mix(place->key, text, strlen(text));
}

void cc_place_guard(cc_place_t *place, const char *token)
{
    place->has_secret = token[0] != '\0';
    if (place->has_secret)
        cc_key_mix(place->secret, token, strlen(token));
    else
        cc_token_file_locate(&place->token_file);
}

void cc_place_init_one_off(cc_place_t *place, const unsigned char key[CC_KEY_BYTES])
{
    *place = (cc_place_t){.has_secret = true, .port_count = 1, .one_off = true};
    memcpy(place->key, key, sizeof place->key);
    memcpy(place->secret, key, sizeof place->secret);
}

uint64_t cc_place_digest(const cc_place_t *place)
{
    unsigned char key[CC_KEY_BYTES];
    memcpy(key, place->secret, sizeof key);
    cc_key_mix(key, "digest", strlen("digest"));
    return cc_siphash(key, place->key, sizeof place->key);
}

const char *cc_place_root_name(const cc_place_t *place)
{
    return place->one_off ? "the id's creator (rank 0, with all_gather)" : "rank 0";
}

cc_place_text_t cc_place_text(const cc_place_t *place)
{
    cc_place_text_t result;
    if (!place->host[0])
        snprintf(result.text, sizeof result.text, "%s%s",
                 cc_address_text(&place->addresses[0]).text,
                 place->address_count > 1 ? " or another address of that host" : "");
    else if (place->port_count > 1)
        snprintf(result.text, sizeof result.text, "%s, ports %u to %u", place->host,
                 place->first_port, (uint16_t)(place->first_port + place->port_count - 1));
    else
        snprintf(result.text, sizeof result.text, strchr(place->host, ':') ? "[%s]:%u" : "%s:%u",
                 place->host, place->first_port);
    return result;
}

ccomm_status_t cc_place_resolve(const cc_place_t *place,
                                cc_address_t addresses[CC_MAX_PLACE_ADDRESSES], size_t *count)
{
    if (!place->host[0]) {
        memcpy(addresses, place->addresses, sizeof place->addresses);
        *count = place->address_count;
        return CCOMM_OK;
    }
    ccomm_status_t status =
        cc_address_resolve(place->host, addresses, CC_MAX_HOST_ADDRESSES, count);
    for (size_t i = 0; status == CCOMM_OK && i < *count; i++)
        addresses[i] = cc_address_with_port(&addresses[i], place->first_port);
    return status;
}

/* A host often resolves its own name to loopback, or to another address than its peers do. */
static bool varies_by_host(const cc_place_t *place)
{
    cc_address_t numeric;
    return place->host[0] && strcasecmp(place->host, "localhost") != 0 &&
           !cc_address_from_numbers(place->host, &numeric);
}

static bool confined_to_loopback(const char *interface)
{
    cc_address_t chosen;
    return interface[0] && cc_interface_choose(interface, NULL, &chosen) == CCOMM_OK &&
           cc_address_is_loopback(&chosen);
}

/* Tries the next address only where this host lacks one, such as IPv6. */
static ccomm_status_t listen_at_port(const cc_address_t *addresses, size_t count, uint16_t port,
                                     int *listener)
{
    for (size_t i = 0;; i++) {
        cc_address_t address = cc_address_with_port(&addresses[i], port);
        ccomm_status_t status = cc_socket_listen(&address, listener);
        if (status == CCOMM_OK || i + 1 == count ||
            (errno != EAFNOSUPPORT && errno != EADDRNOTAVAIL))
            return status;
    }
}

ccomm_status_t cc_place_listen(const cc_place_t *place, const char *interface,
                               const cc_address_t *addresses, size_t count, int *listener)
{
    if (varies_by_host(place) && !confined_to_loopback(interface)) {
        addresses = wildcards;
        count = 2;
    }
    for (int i = 0; i < place->port_count; i++) {
        ccomm_status_t status =
            listen_at_port(addresses, count, (uint16_t)(place->first_port + i), listener);
        if (status != CCOMM_OK && errno == EADDRNOTAVAIL)
            return cc_fail(status, "rank 0 %s: give an address of rank 0's host",
                           ccomm_last_error());
        if (status == CCOMM_OK || errno != EADDRINUSE)
            return status;
    }
    return cc_fail(CCOMM_ERR_SYSTEM,
                   "rank 0 cannot listen at %s, because another program or a second rank 0 does: "
                   "end it, or give every rank another address or CCOMM_ADDRESS",
                   cc_place_text(place).text);
}

static ccomm_status_t add_other_addresses(cc_place_t *place)
{
    cc_address_t own[CC_MAX_PLACE_ADDRESSES];
    size_t count = 0;
    ccomm_status_t status = cc_address_list_own(own, CC_MAX_PLACE_ADDRESSES, &count);
    for (size_t i = 0; i < count && place->address_count < CC_MAX_PLACE_ADDRESSES; i++)
        if (!cc_address_same_host(&own[i], &place->addresses[0]))
            place->addresses[place->address_count++] = own[i];
    return status;
}

ccomm_status_t cc_place_open(const char *interface, cc_place_t *place, int *listener)
{
    unsigned char key[CC_KEY_BYTES];
    ccomm_status_t status = cc_random(key, sizeof key);
    if (status != CCOMM_OK)
        return status;
    cc_place_init_one_off(place, key);
    place->address_count = 1;
    status = cc_interface_choose(interface, NULL, &place->addresses[0]);
    if (status == CCOMM_OK && !interface[0])
        status = add_other_addresses(place);
    if (status == CCOMM_OK)
        status = place->address_count > 1 ? listen_at_port(wildcards, 2, 0, listener)
                                          : listen_at_port(place->addresses, 1, 0, listener);
    if (status != CCOMM_OK)
        return status;
    cc_address_t bound = cc_address_of_socket(*listener);
    for (size_t i = 0; i < place->address_count; i++)
        place->addresses[i] = cc_address_with_port(&place->addresses[i], cc_address_port(&bound));
    return CCOMM_OK;
}

ccomm_status_t cc_place_choose_interface(const cc_place_t *place, const char *interface,
                                         const cc_address_t *root, cc_address_t *address)
{
    if (root->any.sa_family == AF_UNIX && !interface[0]) {
        *address = cc_address_loopback();
        return CCOMM_OK;
    }
    bool route_misleads =
        cc_address_is_wildcard(root) || (cc_address_is_loopback(root) && varies_by_host(place));
    return cc_interface_choose(interface, route_misleads ? NULL : root, address);
}
