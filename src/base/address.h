/*
 * Socket addresses: an IPv4 or IPv6 address with its port, or an abstract Unix name. This also
 * chooses which of the host's addresses to give to peers.
 */
#ifndef CC_BASE_ADDRESS_H
#define CC_BASE_ADDRESS_H

#include <netinet/in.h>
#include <sys/socket.h>

#include "base/wire.h"

enum {
    CC_HOST_BYTES = 256,
    CC_ADDRESS_WIRE_BYTES = 24,
    /* The kernel's default for a user that has no number in the caller's user namespace. */
    CC_OVERFLOW_UID = 65534,
};

typedef union cc_address {
    struct sockaddr_in6 v6; /* First and largest, so that {0} clears every byte. */
    struct sockaddr_in v4;
    struct sockaddr any;
    struct {
        sa_family_t family;
        char path[26]; /* The front of a sockaddr_un, which is four times as large. */
    } local;
} cc_address_t;

typedef struct cc_address_text {
    char text[64];
} cc_address_text_t;

/* An abstract Unix name: it has no file, and is seen only in this network namespace. */
cc_address_t cc_address_local(uint64_t name);

/* 127.0.0.1, with port 0. */
cc_address_t cc_address_loopback(void);

socklen_t cc_address_length(const cc_address_t *address);
uint16_t cc_address_port(const cc_address_t *address);
cc_address_t cc_address_with_port(const cc_address_t *address, uint16_t port);
bool cc_address_is_loopback(const cc_address_t *address);
bool cc_address_is_wildcard(const cc_address_t *address);

/* Whether two IP addresses are equal but for their ports. */
bool cc_address_same_host(const cc_address_t *one, const cc_address_t *other);

/* Whether a connection to the address stays within this host's network namespace. */
bool cc_address_is_own(const cc_address_t *address);

/* Whether other hosts could use it: an IP address that is not loopback, wildcard or link-local. */
bool cc_address_is_routable(const cc_address_t *address);

/* Gives up to `capacity` routable addresses of this host's running interfaces, IPv4 first. */
ccomm_status_t cc_address_list_own(cc_address_t *addresses, size_t capacity, size_t *count);

/*
 * The two ends of a socket, with the family AF_UNSPEC if there is none. An IPv4 connection to an
 * IPv6 listener gives IPv4 addresses.
 */
cc_address_t cc_address_of_socket(int fd);
cc_address_t cc_address_of_peer(int fd);

/* Whether the other end of a Unix socket belongs to `user`. False for a TCP socket. */
bool cc_peer_is_user(int fd, uid_t user);

/* Such as "10.0.0.1:80" or "[::1]:80". Port 0 is left out. */
cc_address_text_t cc_address_text(const cc_address_t *address);

/* Splits "host:port" or "[v6]:port". `name` is the setting or field, for the error text. */
ccomm_status_t cc_address_split(const char *name, const char *text, char host[CC_HOST_BYTES],
                                uint16_t *port);

/* Returns false unless `host` is a numeric address. */
bool cc_address_from_numbers(const char *host, cc_address_t *address);

/* Gives from 1 to `capacity` addresses. It may block on a name server. */
ccomm_status_t cc_address_resolve(const char *host, cc_address_t *addresses, size_t capacity,
                                  size_t *count);

/* These encode only IP addresses. The reader fails on anything else. */
void cc_write_address(cc_writer_t *writer, const cc_address_t *address);
cc_address_t cc_read_address(cc_reader_t *reader);

/*
 * Chooses the address of this host to give to peers, with port 0. `setting` is
 * CCOMM_SOCKET_INTERFACE, and decides unless it is empty. Otherwise the route to `toward` decides.
 * If that is null or has no route, it takes the interface that other hosts most likely reach.
 */
ccomm_status_t cc_interface_choose(const char *setting, const cc_address_t *toward,
                                   cc_address_t *address);

#endif
