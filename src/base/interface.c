#include "base/interface.h"

#include <ifaddrs.h>
#include <net/if.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "base/parse.h"
#include "base/status.h"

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

/* Higher is better, and 0 is ruled out. */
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
