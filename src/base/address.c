#include "base/address.h"

#include <arpa/inet.h>
#include <errno.h>
#include <ifaddrs.h>
#include <inttypes.h>
#include <net/if.h>
#include <netdb.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "base/parse.h"
#include "base/status.h"

cc_address_t cc_address_local(uint64_t name)
{
    cc_address_t address = {0};
    address.local.family = AF_UNIX;
    snprintf(address.local.path + 1, sizeof address.local.path - 1, "ccomm-%016" PRIx64, name);
    return address;
}

cc_address_t cc_address_loopback(void)
{
    cc_address_t address = {0};
    address.v4.sin_family = AF_INET;
    address.v4.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    return address;
}

socklen_t cc_address_length(const cc_address_t *address)
{
    if (address->any.sa_family == AF_UNIX)
        return (socklen_t)(sizeof(sa_family_t) + 1 + strlen(address->local.path + 1));
    return address->any.sa_family == AF_INET ? sizeof address->v4 : sizeof address->v6;
}

uint16_t cc_address_port(const cc_address_t *address)
{
    if (address->any.sa_family == AF_UNIX)
        return 0;
    return ntohs(address->any.sa_family == AF_INET ? address->v4.sin_port : address->v6.sin6_port);
}

cc_address_t cc_address_with_port(const cc_address_t *address, uint16_t port)
{
    cc_address_t result = *address;
    if (address->any.sa_family == AF_INET)
        result.v4.sin_port = htons(port);
    else if (address->any.sa_family == AF_INET6)
        result.v6.sin6_port = htons(port);
    return result;
}

bool cc_address_is_loopback(const cc_address_t *address)
{
    if (address->any.sa_family == AF_INET)
        return ntohl(address->v4.sin_addr.s_addr) >> 24 == IN_LOOPBACKNET;
    return address->any.sa_family == AF_INET6 && IN6_IS_ADDR_LOOPBACK(&address->v6.sin6_addr);
}

bool cc_address_is_wildcard(const cc_address_t *address)
{
    if (address->any.sa_family == AF_INET)
        return address->v4.sin_addr.s_addr == htonl(INADDR_ANY);
    return address->any.sa_family == AF_INET6 && IN6_IS_ADDR_UNSPECIFIED(&address->v6.sin6_addr);
}

bool cc_address_same_host(const cc_address_t *one, const cc_address_t *other)
{
    if (one->any.sa_family != other->any.sa_family)
        return false;
    if (one->any.sa_family == AF_INET)
        return one->v4.sin_addr.s_addr == other->v4.sin_addr.s_addr;
    return one->any.sa_family == AF_INET6 &&
           IN6_ARE_ADDR_EQUAL(&one->v6.sin6_addr, &other->v6.sin6_addr);
}

static cc_address_t interface_address(const struct ifaddrs *entry)
{
    cc_address_t address = {0};
    if (entry->ifa_addr && entry->ifa_addr->sa_family == AF_INET)
        memcpy(&address, entry->ifa_addr, sizeof address.v4);
    else if (entry->ifa_addr && entry->ifa_addr->sa_family == AF_INET6)
        memcpy(&address, entry->ifa_addr, sizeof address.v6);
    return address;
}

bool cc_address_is_own(const cc_address_t *address)
{
    if (address->any.sa_family == AF_UNIX || cc_address_is_loopback(address) ||
        cc_address_is_wildcard(address))
        return true;
    struct ifaddrs *list;
    if (getifaddrs(&list) != 0)
        return false;
    bool found = false;
    for (const struct ifaddrs *entry = list; entry && !found; entry = entry->ifa_next) {
        cc_address_t own = interface_address(entry);
        found = cc_address_same_host(&own, address);
    }
    freeifaddrs(list);
    return found;
}

bool cc_address_is_routable(const cc_address_t *address)
{
    if (cc_address_is_loopback(address) || cc_address_is_wildcard(address))
        return false;
    return address->any.sa_family == AF_INET ||
           (address->any.sa_family == AF_INET6 && !IN6_IS_ADDR_LINKLOCAL(&address->v6.sin6_addr));
}

ccomm_status_t cc_address_list_own(cc_address_t *addresses, size_t capacity, size_t *count)
{
    static const int families[] = {AF_INET, AF_INET6};
    struct ifaddrs *list;
    if (getifaddrs(&list) != 0)
        return cc_fail_errno("cannot list the network interfaces");
    *count = 0;
    for (size_t i = 0; i < sizeof families / sizeof *families; i++) {
        for (const struct ifaddrs *entry = list; entry; entry = entry->ifa_next) {
            cc_address_t address = interface_address(entry);
            if (*count < capacity && address.any.sa_family == families[i] &&
                (entry->ifa_flags & IFF_RUNNING) && cc_address_is_routable(&address))
                addresses[(*count)++] = address;
        }
    }
    freeifaddrs(list);
    return CCOMM_OK;
}

static cc_address_t unmapped(const cc_address_t *address)
{
    if (address->any.sa_family != AF_INET6 || !IN6_IS_ADDR_V4MAPPED(&address->v6.sin6_addr))
        return *address;
    cc_address_t v4 = {0};
    v4.v4.sin_family = AF_INET;
    v4.v4.sin_port = address->v6.sin6_port;
    memcpy(&v4.v4.sin_addr, &address->v6.sin6_addr.s6_addr[12], sizeof v4.v4.sin_addr);
    return v4;
}

cc_address_t cc_address_of_socket(int fd)
{
    cc_address_t address = {0};
    socklen_t length = sizeof address;
    return getsockname(fd, &address.any, &length) == 0 ? unmapped(&address) : (cc_address_t){0};
}

cc_address_t cc_address_of_peer(int fd)
{
    cc_address_t address = {0};
    socklen_t length = sizeof address;
    return getpeername(fd, &address.any, &length) == 0 ? unmapped(&address) : (cc_address_t){0};
}

static bool all_users_have_numbers(void)
{
    FILE *map = fopen("/proc/self/uid_map", "re");
    if (!map)
        return errno == ENOENT;
    char line[64];
    bool complete = fgets(line, sizeof line, map) && strstr(line, "4294967295");
    fclose(map);
    return complete;
}

bool cc_peer_is_user(int fd, uid_t user)
{
    struct ucred peer;
    socklen_t length = sizeof peer;
    return cc_address_of_socket(fd).any.sa_family == AF_UNIX &&
           getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &length) == 0 && peer.uid == user &&
           (peer.uid != CC_OVERFLOW_UID || all_users_have_numbers());
}

cc_address_text_t cc_address_text(const cc_address_t *address)
{
    cc_address_text_t result;
    char host[INET6_ADDRSTRLEN] = "?";
    bool v6 = address->any.sa_family == AF_INET6;
    if (v6)
        inet_ntop(AF_INET6, &address->v6.sin6_addr, host, sizeof host);
    else if (address->any.sa_family == AF_INET)
        inet_ntop(AF_INET, &address->v4.sin_addr, host, sizeof host);

    unsigned port = cc_address_port(address);
    if (address->any.sa_family == AF_UNIX)
        snprintf(result.text, sizeof result.text, "@%.25s", address->local.path + 1);
    else if (port == 0)
        snprintf(result.text, sizeof result.text, "%s", host);
    else
        snprintf(result.text, sizeof result.text, v6 ? "[%s]:%u" : "%s:%u", host, port);
    return result;
}

/* Cuts `text` in two, and returns the host, or null. */
static char *cut_host(char *text, char **port)
{
    char *colon = strrchr(text, ':');
    if (!colon || colon == text)
        return NULL;
    *colon = '\0';
    *port = colon + 1;
    if (text[0] != '[')
        return strpbrk(text, ":[]/ \t") ? NULL : text;
    if (colon[-1] != ']')
        return NULL;
    colon[-1] = '\0';
    return text[1] && !strpbrk(text + 1, "[]/ \t") ? text + 1 : NULL;
}

ccomm_status_t cc_address_split(const char *name, const char *text, char host[CC_HOST_BYTES],
                                uint16_t *port)
{
    char copy[CC_HOST_BYTES + sizeof "[]:65535"];
    ccomm_status_t status = cc_parse_text(name, text, copy, sizeof copy);
    if (status != CCOMM_OK)
        return status;

    char *digits;
    int64_t number;
    const char *found = cut_host(copy, &digits);
    if (!found || strlen(found) >= CC_HOST_BYTES ||
        cc_parse_integer(name, digits, 1, UINT16_MAX, &number) != CCOMM_OK)
        return cc_fail(CCOMM_ERR_INVALID,
                       "%s is \"%s\": give host:port or [IPv6]:port, with a port from 1 to 65535",
                       name, text);
    memcpy(host, found, strlen(found) + 1);
    *port = (uint16_t)number;
    return CCOMM_OK;
}

bool cc_address_from_numbers(const char *host, cc_address_t *address)
{
    cc_address_t parsed = {0};
    if (inet_pton(AF_INET, host, &parsed.v4.sin_addr) == 1)
        parsed.v4.sin_family = AF_INET;
    else if (inet_pton(AF_INET6, host, &parsed.v6.sin6_addr) == 1)
        parsed.v6.sin6_family = AF_INET6;
    else
        return false;
    *address = parsed;
    return true;
}

ccomm_status_t cc_address_resolve(const char *host, cc_address_t *addresses, size_t capacity,
                                  size_t *count)
{
    if (cc_address_from_numbers(host, addresses)) {
        *count = 1;
        return CCOMM_OK;
    }
    struct addrinfo hints = {.ai_socktype = SOCK_STREAM};
    struct addrinfo *list;
    int error = getaddrinfo(host, NULL, &hints, &list);
    if (error)
        return cc_fail(CCOMM_ERR_SYSTEM, "cannot look up the host \"%s\": %s (give an IP address)",
                       host, gai_strerror(error));

    size_t found = 0;
    for (const struct addrinfo *entry = list; entry && found < capacity; entry = entry->ai_next) {
        if (entry->ai_family != AF_INET && entry->ai_family != AF_INET6)
            continue;
        addresses[found] = (cc_address_t){0};
        memcpy(&addresses[found++], entry->ai_addr, entry->ai_addrlen);
    }
    freeaddrinfo(list);
    if (found == 0)
        return cc_fail(CCOMM_ERR_SYSTEM, "the host \"%s\" has no IP address: give one", host);
    *count = found;
    return CCOMM_OK;
}

void cc_write_address(cc_writer_t *writer, const cc_address_t *address)
{
    unsigned char host[16] = {0};
    bool v6 = address->any.sa_family == AF_INET6;
    if (v6)
        memcpy(host, &address->v6.sin6_addr, 16);
    else
        memcpy(host, &address->v4.sin_addr, 4);
    cc_write_u32(writer, v6 ? 6 : 4);
    cc_write_u32(writer, cc_address_port(address));
    cc_write_bytes(writer, host, sizeof host);
}

cc_address_t cc_read_address(cc_reader_t *reader)
{
    cc_address_t address = {0};
    unsigned char host[16];
    uint32_t version = cc_read_u32(reader);
    uint32_t port = cc_read_u32(reader);
    cc_read_bytes(reader, host, sizeof host);
    if (version == 6) {
        address.v6.sin6_family = AF_INET6;
        memcpy(&address.v6.sin6_addr, host, 16);
    } else {
        address.v4.sin_family = AF_INET;
        memcpy(&address.v4.sin_addr, host, 4);
    }
    reader->failed |= (version != 4 && version != 6) || port > UINT16_MAX;
    return cc_address_with_port(&address, (uint16_t)port);
}

/* Bridges and tunnels for containers, which other hosts seldom reach. */
static bool is_host_only(const char *name)
{
    static const char *const prefixes[] = {"docker",  "br-",  "virbr", "veth",  "cni",
                                           "flannel", "cali", "lxc",   "podman"};
    for (size_t i = 0; i < sizeof prefixes / sizeof *prefixes; i++)
        if (strncmp(name, prefixes[i], strlen(prefixes[i])) == 0)
            return true;
    return false;
}

/* A link-local IPv6 address needs a scope that means nothing on another host. */
static bool usable_address(const struct ifaddrs *entry, cc_address_t *address)
{
    if (!entry->ifa_addr || !(entry->ifa_flags & IFF_UP))
        return false;
    int family = entry->ifa_addr->sa_family;
    if (family != AF_INET && family != AF_INET6)
        return false;
    *address = (cc_address_t){0};
    memcpy(address, entry->ifa_addr, family == AF_INET ? sizeof address->v4 : sizeof address->v6);
    return family == AF_INET || !IN6_IS_ADDR_LINKLOCAL(&address->v6.sin6_addr);
}

/* An entry of the list is a name, a prefix, or an IP address. */
static cc_match_t match_interface(const cc_name_list_t *wanted, const char *name,
                                  const cc_address_t *address)
{
    for (int i = 0; i < wanted->count; i++) {
        cc_address_t numeric;
        if (cc_address_from_numbers(wanted->entries[i].name, &numeric) &&
            strcmp(cc_address_text(&numeric).text, cc_address_text(address).text) == 0)
            return wanted->excludes ? CC_NO_MATCH : CC_MATCH_EXACT;
    }
    return cc_name_list_match(wanted, name, 0);
}

/* Ranks an interface. A higher score is better, and 0 rules it out. */
static int interface_score(const cc_name_list_t *wanted, const struct ifaddrs *entry,
                           const cc_address_t *address)
{
    cc_match_t match = match_interface(wanted, entry->ifa_name, address);
    if (match == CC_NO_MATCH)
        return 0;
    bool running = entry->ifa_flags & IFF_RUNNING;
    bool outward = !(entry->ifa_flags & IFF_LOOPBACK);
    bool physical = !is_host_only(entry->ifa_name);
    return (int)match * 16 + running * 8 + outward * 4 + physical * 2 +
           (address->any.sa_family == AF_INET);
}

static ccomm_status_t choose_by_score(const char *setting, cc_address_t *chosen)
{
    cc_name_list_t wanted;
    ccomm_status_t status =
        cc_parse_name_list("CCOMM_SOCKET_INTERFACE", setting, CC_INTERFACE_LIST, &wanted);
    if (status != CCOMM_OK)
        return status;
    struct ifaddrs *list;
    if (getifaddrs(&list) != 0)
        return cc_fail_errno("cannot list the network interfaces");

    int best = 0;
    char seen[256] = "";
    for (const struct ifaddrs *entry = list; entry; entry = entry->ifa_next) {
        cc_address_t address;
        if (!usable_address(entry, &address))
            continue;
        size_t used = strlen(seen);
        snprintf(seen + used, sizeof seen - used, "%s%s (%s)", used ? ", " : "", entry->ifa_name,
                 cc_address_text(&address).text);
        int score = interface_score(&wanted, entry, &address);
        if (score > best) {
            best = score;
            *chosen = address;
        }
    }
    freeifaddrs(list);
    if (best > 0)
        return CCOMM_OK;
    if (!seen[0])
        return cc_fail(CCOMM_ERR_SYSTEM,
                       "no network interface is up with an IP address: try `ip link set lo up`");
    return cc_fail(CCOMM_ERR_INVALID,
                   "CCOMM_SOCKET_INTERFACE is \"%s\", which leaves no interface that is up with an "
                   "IP address: give one of %s",
                   setting, seen);
}

/* Connecting a datagram socket looks the route up, and sends nothing. */
static ccomm_status_t choose_by_route(const cc_address_t *toward, cc_address_t *chosen)
{
    int fd = socket(toward->any.sa_family, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    if (fd < 0)
        return cc_fail_errno("cannot create a socket");

    cc_address_t source = {0};
    socklen_t length = sizeof source;
    bool routed = connect(fd, &toward->any, cc_address_length(toward)) == 0 &&
                  getsockname(fd, &source.any, &length) == 0;
    close(fd);
    if (!routed || (source.any.sa_family == AF_INET6 && source.v6.sin6_scope_id != 0))
        return choose_by_score("", chosen);
    *chosen = cc_address_with_port(&source, 0);
    return CCOMM_OK;
}

ccomm_status_t cc_interface_choose(const char *setting, const cc_address_t *toward,
                                   cc_address_t *address)
{
    if (!setting[0] && toward)
        return choose_by_route(toward, address);
    return choose_by_score(setting, address);
}
