#include "base/interface.h"

#include <ifaddrs.h>
#include <net/if.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

#include "base/status.h"

/* Bridges and tunnels for containers, which other hosts seldom reach. */
static const char host_only_interfaces[] = "docker,br-,virbr,veth,cni,flannel,cali,lxc,podman";

typedef enum match {
    NO_MATCH,
    PREFIX_MATCH,
    EXACT_MATCH,
} match_t;

static match_t match_list(const char *list, const char *name)
{
    match_t best = NO_MATCH;
    for (list += strspn(list, ", "); *list; list += strspn(list, ", ")) {
        size_t length = strcspn(list, ", ");
        if (strncasecmp(list, name, length) == 0) {
            if (name[length] == '\0')
                return EXACT_MATCH;
            best = PREFIX_MATCH;
        }
        list += length;
    }
    return best;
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

static match_t match_setting(const char *setting, const char *name, const cc_address_t *address)
{
    cc_address_t numeric;
    if (cc_address_from_numbers(setting, &numeric))
        return strcmp(cc_address_text(&numeric).text, cc_address_text(address).text) == 0
                   ? EXACT_MATCH
                   : NO_MATCH;
    if (setting[0] == '^')
        return match_list(setting + 1, name) == NO_MATCH ? PREFIX_MATCH : NO_MATCH;
    return setting[0] ? match_list(setting, name) : PREFIX_MATCH;
}

/* Higher is better, and 0 is ruled out. */
static int merit(const char *setting, const struct ifaddrs *entry, const cc_address_t *address)
{
    match_t match = match_setting(setting, entry->ifa_name, address);
    if (match == NO_MATCH)
        return 0;
    bool running = entry->ifa_flags & IFF_RUNNING;
    bool outward = !(entry->ifa_flags & IFF_LOOPBACK);
    bool physical = match_list(host_only_interfaces, entry->ifa_name) == NO_MATCH;
    return (int)match * 16 + running * 8 + outward * 4 + physical * 2 +
           (address->any.sa_family == AF_INET);
}

static ccomm_status_t choose_by_merit(const char *setting, cc_address_t *chosen)
{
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
        int score = merit(setting, entry, &address);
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
    return cc_fail(CCOMM_ERR_INVALID, "CCOMM_SOCKET_INTERFACE is \"%s\": give one of %s", setting,
                   seen);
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
        return choose_by_merit("", chosen);
    *chosen = cc_address_with_port(&source, 0);
    return CCOMM_OK;
}

ccomm_status_t cc_interface_choose(const char *setting, const cc_address_t *toward,
                                   cc_address_t *address)
{
    if (!setting[0] && toward)
        return choose_by_route(toward, address);
    return choose_by_merit(setting, address);
}
