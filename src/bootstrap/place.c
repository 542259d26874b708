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

void cc_rendezvous_address_mix_key(cc_rendezvous_address_t *root_address, const char *text)
{
    cc_key_mix(root_address->key, text, strlen(text));
}

void cc_rendezvous_address_set_secret(cc_rendezvous_address_t *root_address, const char *token)
{
    root_address->has_secret = token[0] != '\0';
    if (root_address->has_secret)
        cc_key_mix(root_address->secret, token, strlen(token));
    else
        cc_token_file_locate(&root_address->token_file);
}

void cc_rendezvous_address_init_single_use(cc_rendezvous_address_t *root_address,
                                           const unsigned char key[CC_KEY_BYTES])
{
    *root_address =
        (cc_rendezvous_address_t){.has_secret = true, .port_count = 1, .single_use = true};
    memcpy(root_address->key, key, sizeof root_address->key);
    memcpy(root_address->secret, key, sizeof root_address->secret);
}

uint64_t cc_rendezvous_address_digest(const cc_rendezvous_address_t *root_address)
{
    unsigned char key[CC_KEY_BYTES];
    memcpy(key, root_address->secret, sizeof key);
    cc_key_mix(key, "digest", strlen("digest"));
    return cc_siphash(key, root_address->key, sizeof root_address->key);
}

const char *cc_root_name(const cc_rendezvous_address_t *root_address)
{
    return root_address->single_use ? "the id's creator (rank 0, with all_gather)" : "rank 0";
}

cc_rendezvous_address_text_t cc_rendezvous_address_text(const cc_rendezvous_address_t *root_address)
{
    cc_rendezvous_address_text_t result;
    if (!root_address->host[0])
        snprintf(result.text, sizeof result.text, "%s%s",
                 cc_address_text(&root_address->addresses[0]).text,
                 root_address->address_count > 1 ? " or another address of that host" : "");
    else if (root_address->port_count > 1)
        snprintf(result.text, sizeof result.text, "%s, ports %u to %u", root_address->host,
                 root_address->first_port,
                 (uint16_t)(root_address->first_port + root_address->port_count - 1));
    else
        snprintf(result.text, sizeof result.text,
                 strchr(root_address->host, ':') ? "[%s]:%u" : "%s:%u", root_address->host,
                 root_address->first_port);
    return result;
}

ccomm_status_t cc_rendezvous_address_resolve(const cc_rendezvous_address_t *root_address,
                                             cc_address_t addresses[CC_MAX_ROOT_ADDRESSES],
                                             size_t *count)
{
    if (!root_address->host[0]) {
        memcpy(addresses, root_address->addresses, sizeof root_address->addresses);
        *count = root_address->address_count;
        return CCOMM_OK;
    }
    ccomm_status_t status =
        cc_address_resolve(root_address->host, addresses, CC_MAX_HOST_ADDRESSES, count);
    for (size_t i = 0; status == CCOMM_OK && i < *count; i++)
        addresses[i] = cc_address_with_port(&addresses[i], root_address->first_port);
    return status;
}

/* A host often resolves its own name to loopback, or to another address than its peers do. */
static bool varies_by_host(const cc_rendezvous_address_t *root_address)
{
    cc_address_t numeric;
    return root_address->host[0] && strcasecmp(root_address->host, "localhost") != 0 &&
           !cc_address_from_numbers(root_address->host, &numeric);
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

ccomm_status_t cc_rendezvous_address_listen(const cc_rendezvous_address_t *root_address,
                                            const char *interface, const cc_address_t *addresses,
                                            size_t count, int *listener)
{
    if (varies_by_host(root_address) && !confined_to_loopback(interface)) {
        addresses = wildcards;
        count = 2;
    }
    for (int i = 0; i < root_address->port_count; i++) {
        ccomm_status_t status =
            listen_at_port(addresses, count, (uint16_t)(root_address->first_port + i), listener);
        if (status != CCOMM_OK && errno == EADDRNOTAVAIL)
            return cc_fail(status, "rank 0 %s: give an address of rank 0's host",
                           ccomm_last_error());
        if (status == CCOMM_OK || errno != EADDRINUSE)
            return status;
    }
    return cc_fail(CCOMM_ERR_SYSTEM,
                   "rank 0 cannot listen at %s, because another program or a second rank 0 does: "
                   "end it, or give every rank another address or CCOMM_ADDRESS",
                   cc_rendezvous_address_text(root_address).text);
}

static ccomm_status_t add_other_addresses(cc_rendezvous_address_t *root_address)
{
    cc_address_t own[CC_MAX_ROOT_ADDRESSES];
    size_t count = 0;
    ccomm_status_t status = cc_address_list_own(own, CC_MAX_ROOT_ADDRESSES, &count);
    for (size_t i = 0; i < count && root_address->address_count < CC_MAX_ROOT_ADDRESSES; i++)
        if (!cc_address_same_host(&own[i], &root_address->addresses[0]))
            root_address->addresses[root_address->address_count++] = own[i];
    return status;
}

ccomm_status_t cc_rendezvous_address_open(const char *interface,
                                          cc_rendezvous_address_t *root_address, int *listener)
{
    unsigned char key[CC_KEY_BYTES];
    ccomm_status_t status = cc_random(key, sizeof key);
    if (status != CCOMM_OK)
        return status;
    cc_rendezvous_address_init_single_use(root_address, key);
    root_address->address_count = 1;
    status = cc_interface_choose(interface, NULL, &root_address->addresses[0]);
    if (status == CCOMM_OK && !interface[0])
        status = add_other_addresses(root_address);
    if (status == CCOMM_OK)
        status = root_address->address_count > 1
                     ? listen_at_port(wildcards, 2, 0, listener)
                     : listen_at_port(root_address->addresses, 1, 0, listener);
    if (status != CCOMM_OK)
        return status;
    cc_address_t bound = cc_address_of_socket(*listener);
    for (size_t i = 0; i < root_address->address_count; i++)
        root_address->addresses[i] =
            cc_address_with_port(&root_address->addresses[i], cc_address_port(&bound));
    return CCOMM_OK;
}

ccomm_status_t cc_choose_listen_interface(const cc_rendezvous_address_t *root_address,
                                          const char *interface, const cc_address_t *root,
                                          cc_address_t *address)
{
    if (root->any.sa_family == AF_UNIX && !interface[0]) {
        *address = cc_address_loopback();
        return CCOMM_OK;
    }
    bool route_misleads = cc_address_is_wildcard(root) ||
                          (cc_address_is_loopback(root) && varies_by_host(root_address));
    return cc_interface_choose(interface, route_misleads ? NULL : root, address);
}
