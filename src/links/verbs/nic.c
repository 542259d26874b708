/*
 * The choice of a NIC. It looks at every port that CCOMM_VERBS_DEVICE allows, and picks the best
 * GID of each. Ports are then ranked by whether they have a routable address, by their nearness to
 * the GPU, by their rate, and last by their type. Ports that are equal in all of these are shared
 * out among the GPUs that lie equally near to them.
 */
#include "links/verbs/nic.h"

#include <arpa/inet.h>
#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "bootstrap/rendezvous_address.h"

enum {
    MOST_EQUALS = 64,
    MOST_READS = 16,
    MOST_GIDS = 256, /* An address handle has 8 bits for the index. */
    LARGEST_MESSAGE = 1 << 30,
};

typedef enum gid_grade {
    GID_ABSENT,
    GID_ROCE_V1,
    GID_LINK_LOCAL,
    GID_IPV6,
    GID_BEST, /* InfiniBand, or RoCE v2 with a routable IPv4 address. */
} gid_grade_t;

/* Each preference that a GID meets counts for more than its grade. */
enum {
    GRADES = GID_BEST + 1,
    PREFERENCES = 3,
    TOP_SCORE = PREFERENCES * GRADES + GID_BEST,
};

typedef struct candidate {
    struct ibv_device *device;
    cc_nic_t nic;
} candidate_t;

/* The best ports found so far, and the reasons why others were passed over. */
typedef struct survey {
    const cc_link_params_t *params;
    struct ibv_device **devices;
    cc_nic_port_fn *visit;
    void *visit_data;
    uint64_t merit;
    size_t count;
    candidate_t equals[MOST_EQUALS];
    char reasons[CC_MESSAGE_BYTES / 2];
    int missed_nearness; /* That of the nearest unusable port, or INT_MAX if the user named one. */
    char why_missed[CC_MESSAGE_BYTES];
} survey_t;

static uint32_t at_most(uint32_t value, uint32_t limit)
{
    return value < limit ? value : limit;
}

/* Adds this thread's error text to the reasons. */
static void pass_over(survey_t *survey, const char *device, int port)
{
    if (survey->visit)
        survey->visit(
            survey->visit_data,
            &(cc_nic_port_t){.device = device, .port = port, .problem = ccomm_last_error()});
    size_t used = strlen(survey->reasons);
    snprintf(survey->reasons + used, sizeof survey->reasons - used, "; %s", ccomm_last_error());
}

/*
 * An entry that is a device's whole name means that device alone, and no prefix ends inside a
 * number. So mlx5_1 never chooses mlx5_10, even where there is no mlx5_1. Port 0 stands for any.
 */
static bool entry_chooses(const cc_name_list_t *list, int entry, struct ibv_device **devices,
                          const char *device, int port)
{
    cc_match_t match = cc_name_list_match_entry(list, entry, device, port);
    for (; match == CC_MATCH_PREFIX && *devices; devices++)
        if (cc_name_list_match_entry(list, entry, (*devices)->name, 0) == CC_MATCH_EXACT)
            return false;
    return match >= CC_MATCH_PREFIX;
}

static bool is_allowed(const cc_settings_t *settings, struct ibv_device **devices,
                       const char *device, int port)
{
    const cc_name_list_t *list = &settings->verbs_device.list;
    if (!cc_nics_are_named(settings))
        return cc_name_list_match(list, device, port) != CC_NO_MATCH;
    for (int entry = 0; entry < list->count; entry++)
        if (entry_chooses(list, entry, devices, device, port))
            return true;
    return false;
}

static ccomm_status_t list_devices(struct ibv_device ***listed)
{
    ccomm_status_t status = cc_verbs_load();
    if (status != CCOMM_OK)
        return status;
    struct ibv_device **devices = cc_verbs.get_device_list(NULL);
    if (devices && *devices) {
        *listed = devices;
        return CCOMM_OK;
    }
    if (devices)
        cc_verbs.free_device_list(devices);
    return cc_fail(CCOMM_ERR_UNSUPPORTED, "this machine shows no RDMA device (see "
                                          "`ibv_devices`; a container needs /dev/infiniband)");
}

/*
 * A device that cannot be queried is assumed to have the port. Choosing a NIC later says why it is
 * unusable.
 */
static bool may_have_port(struct ibv_device *device, int port)
{
    struct ibv_context *context = port > 1 ? cc_verbs.open_device(device) : NULL;
    if (!context)
        return true;
    struct ibv_device_attr limits;
    bool may_have = cc_verbs.query_device(context, &limits) != 0 || port <= limits.phys_port_cnt;
    cc_verbs.close_device(context);
    return may_have;
}

static bool entry_is_present(const cc_name_list_t *list, int entry, struct ibv_device **devices)
{
    for (struct ibv_device **device = devices; *device; device++)
        if (entry_chooses(list, entry, devices, (*device)->name, 0) &&
            may_have_port(*device, list->entries[entry].port))
            return true;
    return false;
}

static void describe_absence(const cc_listed_t *absent, struct ibv_device **devices)
{
    char present[CC_MESSAGE_BYTES / 2] = "";
    for (; *devices; devices++) {
        size_t used = strlen(present);
        snprintf(present + used, sizeof present - used, "%s%s", used ? ", " : "", (*devices)->name);
    }
    if (absent->port)
        cc_describe("this machine has no %s with a port %d (its NICs are %s)", absent->name,
                    absent->port, present);
    else
        cc_describe("this machine has no %s (its NICs are %s)", absent->name, present);
}

/* One list can serve hosts that differ, so it is refused only if none of its entries is here. */
ccomm_status_t cc_nic_check_settings(const cc_settings_t *settings, const cc_logger_t *logger)
{
    if (!cc_nics_are_named(settings))
        return CCOMM_OK;
    struct ibv_device **devices;
    if (list_devices(&devices) != CCOMM_OK)
        return cc_fail_named_nics(settings);
    const cc_name_list_t *list = &settings->verbs_device.list;
    int absent = 0;
    for (int entry = 0; entry < list->count; entry++)
        if (!entry_is_present(list, entry, devices) && absent++ == 0)
            describe_absence(&list->entries[entry], devices);
    cc_verbs.free_device_list(devices);
    if (absent == list->count)
        return cc_fail_named_nics(settings);
    if (absent > 0)
        cc_warn_once(logger, CC_FALLBACK_ABSENT_NIC,
                     "ranks share fewer NICs than CCOMM_VERBS_DEVICE lists, since %s: correct it",
                     ccomm_last_error());
    return CCOMM_OK;
}

bool cc_nic_is_present(const cc_settings_t *settings)
{
    struct ibv_device **devices;
    if (list_devices(&devices) != CCOMM_OK)
        return cc_kernel_shows_nic(settings);
    bool found = false;
    for (struct ibv_device **device = devices; *device; device++)
        found |= is_allowed(settings, devices, (*device)->name, 0);
    cc_verbs.free_device_list(devices);
    return found;
}

static gid_grade_t grade_gid(const struct ibv_gid_entry *entry)
{
    struct in6_addr ip;
    memcpy(&ip, entry->gid.raw, sizeof ip);
    if (IN6_IS_ADDR_UNSPECIFIED(&ip))
        return GID_ABSENT;
    if (entry->gid_type != IBV_GID_TYPE_ROCE_V2)
        return entry->gid_type == IBV_GID_TYPE_IB ? GID_BEST : GID_ROCE_V1;
    if (IN6_IS_ADDR_V4MAPPED(&ip))
        return ip.s6_addr[12] == 169 && ip.s6_addr[13] == 254 ? GID_LINK_LOCAL : GID_BEST;
    return IN6_IS_ADDR_LINKLOCAL(&ip) ? GID_LINK_LOCAL : GID_IPV6;
}

/* As in NCCL, the settings that describe a GID are preferences, and none excludes a GID. */
static int count_preferences(const cc_settings_t *settings, const struct ibv_gid_entry *entry)
{
    struct in6_addr ip;
    memcpy(&ip, entry->gid.raw, sizeof ip);
    int family = IN6_IS_ADDR_V4MAPPED(&ip) ? CC_IPV4 : CC_IPV6;
    return cc_subnet_has(&settings->verbs_gid_subnet, entry->gid.raw) +
           (settings->verbs_gid_family == CC_ANY_FAMILY || settings->verbs_gid_family == family) +
           (settings->verbs_roce_version == 2 || entry->gid_type == IBV_GID_TYPE_ROCE_V1);
}

static gid_grade_t choose_gid(cc_nic_t *nic, const struct ibv_port_attr *port, int64_t forced)
{
    uint32_t end = forced < 0 ? at_most((uint32_t)port->gid_tbl_len, MOST_GIDS) : forced + 1;
    gid_grade_t best = GID_ABSENT;
    int best_score = 0;
    for (uint32_t index = forced < 0 ? 0 : forced; index < end && best_score < TOP_SCORE; index++) {
        struct ibv_gid_entry entry;
        if (cc_verbs.query_gid(nic->context, nic->port, index, &entry, 0, sizeof entry) != 0 ||
            grade_gid(&entry) == GID_ABSENT)
            continue;
        int score = count_preferences(nic->settings, &entry) * GRADES + (int)grade_gid(&entry);
        if (score <= best_score)
            continue;
        best_score = score;
        best = grade_gid(&entry);
        nic->gid_index = (uint8_t)index;
        nic->address.gid = entry.gid;
        nic->address.gid_type = entry.gid_type;
    }
    return best;
}

static void name_port(const survey_t *survey, cc_nic_t *nic, uint64_t rate)
{
    static const char *const types[] = {[IBV_GID_TYPE_IB] = "InfiniBand",
                                        [IBV_GID_TYPE_ROCE_V1] = "RoCE v1",
                                        [IBV_GID_TYPE_ROCE_V2] = "RoCE v2"};
    char gid[INET6_ADDRSTRLEN] = "";
    inet_ntop(AF_INET6, nic->address.gid.raw, gid, sizeof gid);
    cc_nic_port_t port = {.device = nic->context->device->name,
                          .port = nic->port,
                          .type = types[at_most(nic->address.gid_type, IBV_GID_TYPE_ROCE_V2)],
                          .gid_index = nic->gid_index,
                          .gid = gid,
                          .gigabits = (double)rate / 2};
    snprintf(nic->address.name, sizeof nic->address.name, "%s port %d GID %d (%s, %s)", port.device,
             port.port, port.gid_index, port.type, gid);
    if (survey->visit)
        survey->visit(survey->visit_data, &port);
}

/* Gives the rate in units of 0.5 Gb/s. The port's width and speed are each one bit of a mask. */
static uint64_t port_rate(const struct ibv_port_attr *port)
{
    static const uint16_t lanes[8] = {1, 4, 8, 12, 2};
    static const uint16_t lane_rates[8] = {5, 10, 20, 20, 28, 50, 100, 200};
    if (!port->active_width || !port->active_speed)
        return 0;
    return (uint64_t)lanes[__builtin_ctz(port->active_width)] *
           lane_rates[__builtin_ctz(port->active_speed)];
}

static int nearness_to(const char *pci_address, const struct ibv_device *device)
{
    if (!*pci_address)
        return 0;
    char gpu[PATH_MAX];
    char nic[PATH_MAX];
    snprintf(gpu, sizeof gpu, "%s/bus/pci/devices/%s", cc_verbs.get_sysfs_path(), pci_address);
    snprintf(nic, sizeof nic, "%s/device", device->ibdev_path);
    return cc_pci_nearness(gpu, nic);
}

static int nearness(const cc_link_params_t *params, const struct ibv_device *device)
{
    return nearness_to(cc_device_info(params->device)->pci_address, device);
}

/* Whether CCOMM_VERBS_DEVICE gives this very port. A device's bare name gives its first. */
static bool is_named(const cc_settings_t *settings, const char *device, int port)
{
    const cc_name_list_t *list = &settings->verbs_device.list;
    for (int entry = 0; entry < list->count && !list->excludes; entry++)
        if (cc_name_list_match_entry(list, entry, device, port) == CC_MATCH_EXACT &&
            (port <= 1 || list->entries[entry].port == port))
            return true;
    return false;
}

/*
 * Keeps this thread's error text for the unusable port that is missed the most: one that the user
 * named, or else the one nearest to the GPU.
 */
static void note_unusable(survey_t *survey, const struct ibv_device *device, int port)
{
    int near = is_named(survey->params->settings, device->name, port)
                   ? INT_MAX
                   : nearness(survey->params, device);
    if (near <= survey->missed_nearness)
        return;
    survey->missed_nearness = near;
    snprintf(survey->why_missed, sizeof survey->why_missed, "%s", ccomm_last_error());
}

/* Fills in the address of `nic`, which has its context and port. */
static ccomm_status_t examine_port(const survey_t *survey, cc_nic_t *nic, uint64_t *merit)
{
    const cc_link_params_t *params = survey->params;
    const char *device = nic->context->device->name;
    struct ibv_port_attr port = {0};
    errno = cc_verbs.query_port(nic->context, nic->port, (struct _compat_ibv_port_attr *)&port);
    if (errno)
        return cc_fail_errno("cannot query %s port %d", device, nic->port);
    if (port.state != IBV_PORT_ACTIVE)
        return cc_fail(CCOMM_ERR_UNSUPPORTED, "%s port %d is not active", device, nic->port);
    gid_grade_t grade = choose_gid(nic, &port, params->settings->verbs_gid_index);
    /*
     * A GID index that was meant for RoCE must not rule out an InfiniBand port. NCCL ignores it
     * there too.
     */
    if (grade == GID_ABSENT && port.link_layer == IBV_LINK_LAYER_INFINIBAND)
        grade = choose_gid(nic, &port, -1);
    if (grade == GID_ABSENT && params->settings->verbs_gid_index >= 0)
        return cc_fail(CCOMM_ERR_UNSUPPORTED, "%s port %d has no GID %d (CCOMM_VERBS_GID_INDEX)",
                       device, nic->port, (int)params->settings->verbs_gid_index);
    if (grade == GID_ABSENT)
        return cc_fail(CCOMM_ERR_UNSUPPORTED, "%s port %d has no GID", device, nic->port);

    bool infiniband = port.link_layer != IBV_LINK_LAYER_ETHERNET;
    name_port(survey, nic, port_rate(&port));
    nic->address.lid = port.lid;
    nic->address.needs_global_route = !infiniband || (port.flags & IBV_QPF_GRH_REQUIRED);
    nic->address.mtu = port.active_mtu;
    nic->address.largest_message = at_most(port.max_msg_sz, LARGEST_MESSAGE);
    /* A port without a routable address is seldom the one that was meant, however near it is. */
    *merit = (uint64_t)(grade >= GID_IPV6) << 48 |
             (uint64_t)nearness(params, nic->context->device) << 32 | port_rate(&port) << 8 |
             (uint64_t)infiniband << 4 | grade;
    return CCOMM_OK;
}

static void survey_ports(survey_t *survey, struct ibv_context *context,
                         const struct ibv_device_attr *limits)
{
    const cc_settings_t *settings = survey->params->settings;
    for (int port = 1; port <= limits->phys_port_cnt; port++) {
        if (!is_allowed(settings, survey->devices, context->device->name, port))
            continue;
        cc_nic_t nic = {
            .settings = settings,
            .logger = survey->params->logger,
            .context = context,
            .port = (uint8_t)port,
            .reads_issued = at_most((uint32_t)limits->max_qp_init_rd_atom, MOST_READS),
            .deepest_queue = at_most((uint32_t)limits->max_qp_wr, (uint32_t)limits->max_cqe),
            .address.reads_served = at_most((uint32_t)limits->max_qp_rd_atom, MOST_READS),
        };
        uint64_t merit;
        if (examine_port(survey, &nic, &merit) != CCOMM_OK) {
            note_unusable(survey, context->device, port);
            pass_over(survey, context->device->name, port);
            continue;
        }
        if (merit > survey->merit) {
            survey->merit = merit;
            survey->count = 0;
        }
        if (merit == survey->merit && survey->count < MOST_EQUALS)
            survey->equals[survey->count++] = (candidate_t){context->device, nic};
    }
}

static ccomm_status_t survey_device(survey_t *survey, struct ibv_device *device)
{
    if (device->transport_type != IBV_TRANSPORT_IB)
        return cc_fail(CCOMM_ERR_UNSUPPORTED, "%s is neither InfiniBand nor RoCE", device->name);
    struct ibv_context *context = cc_verbs.open_device(device);
    if (!context)
        return cc_fail_errno("cannot open %s through /dev/infiniband", device->name);
    struct ibv_device_attr limits;
    errno = cc_verbs.query_device(context, &limits);
    ccomm_status_t status = errno ? cc_fail_errno("cannot query %s", device->name) : CCOMM_OK;
    if (status == CCOMM_OK)
        survey_ports(survey, context, &limits);
    cc_verbs.close_device(context);
    return status;
}

static ccomm_status_t open_candidate(const candidate_t *candidate, cc_nic_t *opened)
{
    cc_nic_t nic = candidate->nic;
    nic.context = cc_verbs.open_device(candidate->device);
    nic.pd = nic.context ? cc_verbs.alloc_pd(nic.context) : NULL;
    if (!nic.pd) {
        ccomm_status_t status = cc_fail_errno("cannot open %s", nic.address.name);
        cc_nic_close(&nic);
        return status;
    }
    *opened = nic;
    return CCOMM_OK;
}

static int by_name(const void *first, const void *second)
{
    return strverscmp(((const candidate_t *)first)->nic.address.name,
                      ((const candidate_t *)second)->nic.address.name);
}

static void survey_devices(survey_t *survey)
{
    for (struct ibv_device **each = survey->devices; *each; each++) {
        struct ibv_device *device = *each;
        if (!is_allowed(survey->params->settings, survey->devices, device->name, 0))
            cc_describe("%s is not listed", device->name);
        else if (survey_device(survey, device) != CCOMM_OK)
            note_unusable(survey, device, 0);
        else
            continue;
        pass_over(survey, device->name, 0);
    }
}

/* Counts the host's GPUs that have the same best ports as the context's, itself included. */
typedef struct sharers {
    const survey_t *survey;
    size_t count;
    size_t position; /* That of the context's GPU among them, by PCI address. */
} sharers_t;

static void count_sharer(void *data, const char *pci_address)
{
    sharers_t *sharers = data;
    const survey_t *survey = sharers->survey;
    int own_nearness = nearness(survey->params, survey->equals[0].device);
    for (size_t i = 0; i < survey->count; i++)
        if (nearness_to(pci_address, survey->equals[i].device) != own_nearness)
            return;
    sharers->count++;
    sharers->position +=
        strcmp(pci_address, cc_device_info(survey->params->device)->pci_address) < 0;
}

/* A rank that has no place in the PCI tree goes by its place among its host's processes. */
static size_t choose_for_process(const survey_t *survey, int rank)
{
    ccomm_launcher_info_t launcher = CCOMM_LAUNCHER_INFO_INIT;
    bool is_launched = cc_launcher_has_local_rank() && ccomm_launcher_info(&launcher) == CCOMM_OK &&
                       launcher.size > 1;
    return (size_t)(is_launched ? launcher.local_rank : rank) % survey->count;
}

/*
 * Gives an index into the equal ports. The host's GPUs are counted in sysfs, because the driver
 * shows only those that CUDA_VISIBLE_DEVICES or the container leaves.
 */
static size_t choose_for_gpu(const survey_t *survey, const cc_device_info_t *gpu, int rank)
{
    sharers_t sharers = {survey, 0, 0};
    cc_pci_visit_alike(cc_verbs.get_sysfs_path(), gpu->pci_address, count_sharer, &sharers);
    /* A rank that is shown only its own GPU always has ordinal 0. */
    int visible = 0;
    if (sharers.count == 0 && ccomm_device_count(gpu->kind, &visible) == CCOMM_OK && visible == 1)
        return choose_for_process(survey, rank);
    if (sharers.count == 0)
        return (size_t)gpu->index % survey->count;
    /* Neighbouring ports often share a card and its PCIe link, so spare ones go in between. */
    if (sharers.count < survey->count)
        return sharers.position * survey->count / sharers.count;
    return sharers.position % survey->count;
}

static ccomm_status_t open_best(survey_t *survey, int rank, cc_nic_t *nic)
{
    survey_devices(survey);
    const char *list = survey->params->settings->verbs_device.text;
    if (survey->count == 0 && *list)
        return cc_fail(CCOMM_ERR_UNSUPPORTED,
                       "CCOMM_VERBS_DEVICE is \"%.200s\", which names no usable port (see "
                       "`ibv_devinfo -v`)%s",
                       list, survey->reasons);
    if (survey->count == 0)
        return cc_fail(CCOMM_ERR_UNSUPPORTED, "no RDMA port is usable (see `ibv_devinfo -v`)%s",
                       survey->reasons);
    /*
     * libibverbs can list devices in another order on each host. They are sorted so that
     * corresponding GPUs of different hosts share a rail.
     */
    qsort(survey->equals, survey->count, sizeof *survey->equals, by_name);
    const cc_device_info_t *device = cc_device_info(survey->params->device);
    size_t choice = device->kind == CCOMM_DEVICE_CPU ? choose_for_process(survey, rank)
                                                     : choose_for_gpu(survey, device, rank);
    const candidate_t *chosen = &survey->equals[choice];
    /* Many hosts have ports without a cable, which matter only if they would have been better. */
    if (survey->missed_nearness > nearness(survey->params, chosen->device))
        cc_warn_once(survey->params->logger, CC_FALLBACK_UNUSABLE_NIC,
                     "rank %d makes do with %s, since %s: mend that (see `ibv_devinfo -v`), or "
                     "leave it out of CCOMM_VERBS_DEVICE",
                     rank, chosen->nic.address.name, survey->why_missed);
    return open_candidate(chosen, nic);
}

ccomm_status_t cc_nic_open(const cc_link_params_t *params, int rank, cc_nic_port_fn *visit,
                           void *data, cc_nic_t *nic)
{
    survey_t *survey = calloc(1, sizeof *survey);
    if (!survey)
        return cc_fail_no_memory("choosing a NIC");
    survey->params = params;
    survey->visit = visit;
    survey->visit_data = data;
    ccomm_status_t status = list_devices(&survey->devices);
    if (status == CCOMM_OK) {
        status = open_best(survey, rank, nic);
        cc_verbs.free_device_list(survey->devices);
    }
    free(survey);
    return status;
}

void cc_nic_close(cc_nic_t *nic)
{
    if (nic->pd)
        cc_verbs.dealloc_pd(nic->pd);
    if (nic->context)
        cc_verbs.close_device(nic->context);
    *nic = (cc_nic_t){0};
}

void cc_write_nic_address(cc_writer_t *writer, const cc_nic_address_t *address)
{
    cc_write_text(writer, address->name);
    cc_write_bytes(writer, address->gid.raw, sizeof address->gid.raw);
    cc_write_u32(writer, address->gid_type);
    cc_write_u32(writer, address->lid);
    cc_write_u32(writer, address->needs_global_route);
    cc_write_u32(writer, address->mtu);
    cc_write_u32(writer, address->largest_message);
    cc_write_u32(writer, address->reads_served);
}

cc_nic_address_t cc_read_nic_address(cc_reader_t *reader)
{
    cc_nic_address_t address;
    cc_read_text(reader, address.name, sizeof address.name);
    cc_read_bytes(reader, address.gid.raw, sizeof address.gid.raw);
    address.gid_type = cc_read_u32(reader);
    address.lid = cc_read_u32(reader);
    address.needs_global_route = cc_read_u32(reader);
    address.mtu = cc_read_u32(reader);
    address.largest_message = cc_read_u32(reader);
    address.reads_served = cc_read_u32(reader);
    reader->failed |= address.mtu < IBV_MTU_256 || address.largest_message < sizeof(uint64_t);
    return address;
}
