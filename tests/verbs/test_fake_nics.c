/* What Soft-RoCE cannot show, against a fake libibverbs and the fake CUDA driver. */
#include <arpa/inet.h>
#include <errno.h>
#include <ftw.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "device/cuda/driver.h"
#include "device/fake_cuda/fake_cuda.h"
#include "verbs/fake_verbs/fake_verbs.h"
#include "verbs/fixture.h"

#define USUAL ((ccomm_channel_config_t){0})

static ports_t start_with_a_port(rank_t *rank, ccomm_device_kind_t kind, int index)
{
    start_rank(rank, kind, index);
    return open_ports(rank, new_region(rank, 4096, CCOMM_MEMORY_DEVICE), USUAL);
}

/* Makes the device's folder with its parents, and gives its path. */
static const char *add_pci_device(const char *place, int numa_node)
{
    static char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/devices/%s/numa_node", fake_verbs()->sysfs, place);
    for (char *slash = path + strlen(fake_verbs()->sysfs); (slash = strchr(slash + 1, '/'));) {
        *slash = '\0';
        mkdir(path, 0700);
        *slash = '/';
    }
    FILE *file = fopen(path, "we");
    check(file);
    fprintf(file, "%d\n", numa_node);
    fclose(file);
    *strrchr(path, '/') = '\0';
    return path;
}

static void add_link(const char *target, const char *folder, const char *name)
{
    char path[PATH_MAX];
    mkdir(folder, 0700);
    snprintf(path, sizeof path, "%s/%s", folder, name);
    check_equal(symlink(target, path), 0);
}

static void write_attribute(const char *device, const char *name, const char *value)
{
    char path[PATH_MAX + NAME_MAX];
    snprintf(path, sizeof path, "%s/%s", device, name);
    FILE *file = fopen(path, "we");
    check(file && fputs(value, file) >= 0 && fclose(file) == 0);
}

#define NVIDIA "0x10de\n"
#define GPU_CLASS "0x030200\n"

/* The fake driver's GPU n is on bus 0xa0 + n. */
static void add_to_bus(int bus, const char *place, int numa_node, const char *vendor,
                       const char *class_code)
{
    char folder[PATH_MAX];
    char address[16];
    const char *device = add_pci_device(place, numa_node);
    write_attribute(device, "vendor", vendor);
    write_attribute(device, "class", class_code);
    snprintf(folder, sizeof folder, "%s/bus/pci/devices", fake_verbs()->sysfs);
    snprintf(address, sizeof address, "0000:%02x:00.0", bus);
    add_link(device, folder, address);
}

static void build_topology(void)
{
    static const struct {
        const char *place;
        int numa_node;
    } nics[] = {{"pci0000:00/bridge/switch/port3/nic", 0},
                {"pci0000:00/bridge2/nic", 0},
                {"pci0000:00/bridge/switch/port2/nic", 0},
                {"pci0000:c0/bridge/nic", 1}};
    fake_verbs_t *fake = fake_verbs();
    char folder[PATH_MAX];
    strcpy(fake->sysfs, "/tmp/ccomm-sysfs-XXXXXX");
    check(mkdtemp(fake->sysfs));
    for (int i = 0; i < 4; i++) {
        struct ibv_device *device = &fake->nics[i].device;
        fake->nics[i] = fake->nics[0];
        snprintf(device->name, sizeof device->name, "fake%d", i);
        snprintf(device->ibdev_path, sizeof device->ibdev_path, "%s/fake%d", fake->sysfs, i);
        add_link(add_pci_device(nics[i].place, nics[i].numa_node), device->ibdev_path, "device");
    }
    for (const char *const *part = (const char *[]){"bus", "bus/pci", "bus/pci/devices", NULL};
         *part; part++) {
        snprintf(folder, sizeof folder, "%s/%s", fake->sysfs, *part);
        mkdir(folder, 0700);
    }
    add_to_bus(0x90, "pci0000:00/bridge/switch/port5/nvswitch", 0, NVIDIA, "0x068000\n");
    add_to_bus(0xa0, "pci0000:00/bridge/switch/port1/gpu", 0, NVIDIA, GPU_CLASS);
    add_to_bus(0xa1, "pci0000:80/bridge/gpu", 1, NVIDIA, GPU_CLASS);
    add_to_bus(0xa2, "pci0000:00/bridge/switch/port4/gpu", 0, NVIDIA, GPU_CLASS);
}

static int remove_entry(const char *path, const struct stat *status, int type, struct FTW *walk)
{
    (void)status, (void)type, (void)walk;
    return remove(path);
}

static void check_nic(rank_t *rank, ccomm_device_kind_t kind, int index, int nic)
{
    char line[32];
    snprintf(line, sizeof line, "uses fake%d", nic);
    start_with_a_port(rank, kind, index);
    check_logged(rank, line);
    stop_rank(rank);
}

static void remove_topology(rank_t *rank)
{
    if (rank->index == 0)
        check_equal(nftw(fake_verbs()->sysfs, remove_entry, 8, FTW_DEPTH | FTW_PHYS), 0);
}

/*
 * GPUs 0 and 2 share a switch with two NICs. GPU 1 shares only a NUMA node, with one. The two ranks
 * stand for the same GPU of two hosts.
 */
static void gpus_share_out_the_nearest_nics_whatever_their_ranks(rank_t *rank)
{
    if (rank->index == 0)
        build_topology();
    check_nic(rank, CCOMM_DEVICE_CUDA, 0, 0);
    check_nic(rank, CCOMM_DEVICE_CUDA, 1, 3);
    check_nic(rank, CCOMM_DEVICE_CUDA, 2, 2);
    remove_topology(rank);
}

/* The driver lacks the first GPU on the switch, and gives ordinal 0 to the third. */
static void hidden_gpus_keep_their_share_of_the_nics(rank_t *rank)
{
    if (rank->index == 0) {
        build_topology();
        add_to_bus(0x91, "pci0000:00/bridge/switch/port6/gpu", 0, NVIDIA, GPU_CLASS);
        add_to_bus(0x92, "pci0000:00/bridge/switch/port7/vga", 0, "0x1a03\n", "0x030000\n");
        add_to_bus(0x93, "pci0000:00/bridge/switch/port8/audio", 0, NVIDIA, "0x040300\n");
    }
    check_nic(rank, CCOMM_DEVICE_CUDA, 0, 0);
    check_nic(rank, CCOMM_DEVICE_CUDA, 1, 2);
    remove_topology(rank);
}

static void spare_ports_go_between_those_that_gpus_take(rank_t *rank)
{
    fake_nic_t *nics = fake_verbs()->nics;
    if (rank->index == 0) {
        build_topology();
        for (int i = 1; i < 4; i++)
            memcpy(nics[i].device.ibdev_path, nics[0].device.ibdev_path, IBV_SYSFS_PATH_MAX);
    }
    check_nic(rank, CCOMM_DEVICE_CUDA, 2 * rank->index, 2 * rank->index);
    remove_topology(rank);
}

static void gpu_that_sysfs_lacks_goes_by_its_ordinal(rank_t *rank)
{
    check_nic(rank, CCOMM_DEVICE_CUDA, rank->peer, rank->peer);
}

static void cpu_ranks_go_by_the_launchers_local_rank(rank_t *rank)
{
    check_nic(rank, CCOMM_DEVICE_CPU, 0, 1);
}

static void cpu_ranks_without_a_local_rank_go_by_their_ranks(rank_t *rank)
{
    check_nic(rank, CCOMM_DEVICE_CPU, 0, rank->index);
}

static void lone_gpu_that_sysfs_lacks_goes_by_the_rank(rank_t *rank)
{
    check_nic(rank, CCOMM_DEVICE_CUDA, 0, rank->index);
}

/* The two NICs on the GPU's switch are down. */
static void farther_nic_in_place_of_a_dead_one_is_logged(rank_t *rank)
{
    fake_verbs_t *fake = fake_verbs();
    if (rank->index == 0) {
        build_topology();
        fake->nics[0].port.state = fake->nics[2].port.state = IBV_PORT_DOWN;
    }
    start_with_a_port(rank, CCOMM_DEVICE_CUDA, 0);
    ranks_meet(rank);
    if (rank->index == 0)
        check_equal(nftw(fake->sysfs, remove_entry, 8, FTW_DEPTH | FTW_PHYS), 0);
    check_logged(rank, "makes do with fake1");
    check_logged(rank, "since fake0 port 1 is not active");
}

static void name_nics(rank_t *rank)
{
    static const char *const names[] = {"mlx5_1", "mlx5_10", "mlx5_1b", "mlx5_20", "roceP2"};
    fake_nic_t *nics = fake_verbs()->nics;
    for (size_t i = 0; rank->index == 0 && i < sizeof names / sizeof *names; i++) {
        nics[i] = nics[0];
        snprintf(nics[i].device.name, sizeof nics[i].device.name, "%s", names[i]);
    }
}

static void set_nic_list(rank_t *rank, const char *list)
{
    check_note("CCOMM_VERBS_DEVICE=%s", list);
    ranks_meet(rank);
    if (rank->index == 0)
        setenv("CCOMM_VERBS_DEVICE", list, 1);
    ranks_meet(rank);
}

/* The ranks take the first two of the allowed NICs, in the order of their names. */
static void nic_list_has_the_syntax_of_nccl_and_exact_names_stay_exact(rank_t *rank)
{
    static const char *const cases[][3] = {
        {"mlx5_1", "mlx5_1", "mlx5_1"},
        {"mlx5_1:1, roceP2", "mlx5_1", "roceP2"},
        {"roce,mlx5_20::0:1\r", "mlx5_20", "roceP2"},
        {"\"=mlx5_10:1,mlx5_20:1\"", "mlx5_10", "mlx5_20"},
        {"^mlx5_1", "mlx5_20", "roceP2"},
        {"^=mlx5_1,mlx5_1b", "mlx5_10", "mlx5_20"},
        {"^mlx5:1,roceP2:2,rocep", "roceP2", "roceP2"},
    };
    name_nics(rank);
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        char line[64];
        set_nic_list(rank, cases[i][0]);
        start_with_a_port(rank, CCOMM_DEVICE_CPU, 0);
        snprintf(line, sizeof line, "uses %s port", cases[i][1 + rank->index]);
        check_logged(rank, line);
        stop_rank(rank);
    }
}

static void named_nic_that_is_absent_is_an_error(rank_t *rank)
{
    static const char *const lists[] = {"mxl5_1", "mlx5_2", "=mlx5", "mlx5_1:2", "ib0,ib1"};
    name_nics(rank);
    for (size_t i = 0; i < sizeof lists / sizeof *lists; i++) {
        ccomm_context_config_t config = {sizeof config, .device_kind = CCOMM_DEVICE_CPU};
        set_nic_list(rank, lists[i]);
        check_fails(ccomm_context_create(&config, &rank->context), CCOMM_ERR_INVALID,
                    "CCOMM_VERBS_DEVICE is*has no*its NICs are mlx5_1, mlx5_10");
    }
    check_equal(fake_verbs()->live_objects, 0);
}

static void faster_port_wins_among_equally_near(rank_t *rank)
{
    if (rank->index == 0)
        fake_verbs()->nics[1].port.active_speed = 64;
    start_with_a_port(rank, CCOMM_DEVICE_CPU, 0);
    check_logged(rank, "uses fake1");
}

static void make_roce(fake_nic_t *nic)
{
    static const char *const addresses[] = {"fe80::1",     "::ffff:169.254.0.1",
                                            "::",          "::ffff:192.0.2.1",
                                            "2001:db8::1", "::ffff:192.0.2.1"};
    nic->port.link_layer = IBV_LINK_LAYER_ETHERNET;
    for (int i = 0; i < FAKE_MAX_GIDS; i++) {
        check_equal(inet_pton(AF_INET6, addresses[i], nic->gids[i].gid.raw), 1);
        nic->gids[i].gid_type = i == 3 ? IBV_GID_TYPE_ROCE_V1 : IBV_GID_TYPE_ROCE_V2;
    }
}

static void roce_takes_the_best_gid_the_lesser_mtu_and_the_settings(rank_t *rank)
{
    fake_verbs_t *fake = fake_verbs();
    make_roce(&fake->nics[rank->index]);
    fake->nics[rank->index].port.active_mtu = rank->index ? IBV_MTU_1024 : IBV_MTU_4096;
    start_with_a_port(rank, CCOMM_DEVICE_CPU, 0);
    check_equal(fake->last_route.path_mtu, IBV_MTU_1024);
    check(fake->last_route.ah_attr.is_global);
    check_equal(fake->last_route.ah_attr.grh.sgid_index, 5);
    check_equal(fake->last_route.ah_attr.grh.traffic_class, 106);
    check_equal(fake->last_route.ah_attr.sl, 3);
}

static void infiniband_routes_by_lid_within_a_subnet(rank_t *rank)
{
    const struct ibv_ah_attr *route = &fake_verbs()->last_route.ah_attr;
    start_with_a_port(rank, CCOMM_DEVICE_CPU, 0);
    check(!route->is_global && route->dlid != 0);
    stop_rank(rank);
    fake_verbs()->nics[rank->index].gids[0].gid.raw[7] = (uint8_t)rank->index;
    start_with_a_port(rank, CCOMM_DEVICE_CPU, 0);
    check(route->is_global);
}

static void disjoint_fabrics_get_tcp(rank_t *rank)
{
    fake_verbs()->nics[rank->index].fabric = rank->index;
    start_rank(rank, CCOMM_DEVICE_CPU, 0);
    ports_t ports;
    check_ok(try_a_port(rank, &ports));
    check_equal(link_of(&ports), CCOMM_LINK_TCP);
    check_logged(rank, "cannot reach fake");
    exchange(rank, &ports, 1000);
}

/* Gives the link of a new communicator's port, when this many routes fail from now on. */
static ccomm_link_t link_despite(rank_t *rank, int failures, int error)
{
    ranks_meet(rank);
    if (rank->index == 0) {
        fake_verbs()->route_failures = failures;
        fake_verbs()->route_error = error;
    }
    ranks_meet(rank);
    ranks_connect(rank);
    ports_t ports;
    check_ok(try_a_port(rank, &ports));
    exchange(rank, &ports, 1000);
    return link_of(&ports);
}

static void only_a_route_that_timed_out_is_tried_again(rank_t *rank)
{
    start_rank(rank, CCOMM_DEVICE_CPU, 0);
    check_equal(link_despite(rank, 3, ETIMEDOUT), CCOMM_LINK_VERBS);
    check_equal(link_despite(rank, 1, -ETIMEDOUT), CCOMM_LINK_VERBS);
    check_equal(link_despite(rank, 1, ENETUNREACH), CCOMM_LINK_TCP);
}

static void retries_end_and_are_not_repeated_for_the_next_peer(rank_t *rank)
{
    start_rank(rank, CCOMM_DEVICE_CPU, 0);
    check_equal(link_despite(rank, 100, ETIMEDOUT), CCOMM_LINK_TCP);
    int calls = 100 - fake_verbs()->route_failures;
    check(calls > 2 && calls <= 2 * 6);
    check_equal(link_despite(rank, 100, ETIMEDOUT), CCOMM_LINK_TCP);
    check_equal(fake_verbs()->route_failures, 100 - 2);
}

static void ranks_of_one_node_leave_the_nic_alone(rank_t *rank)
{
    start_rank(rank, CCOMM_DEVICE_CPU, 0);
    ports_t ports;
    check_ok(try_a_port(rank, &ports));
    exchange(rank, &ports, 1000);
    check_equal(fake_verbs()->live_objects, 0);
}

static void queue_pairs_are_own_if_both_ends_ask(rank_t *rank)
{
    ports_t ports = start_with_a_port(rank, CCOMM_DEVICE_CPU, 0);
    for (int askers = 0; askers <= 2; askers++) {
        int before = fake_verbs()->live_pairs;
        ranks_meet(rank);
        ports = open_ports(rank, ports.mine,
                           (ccomm_channel_config_t){.count = 5, .own_queue = rank->index < askers});
        check_equal(fake_verbs()->live_pairs - before, askers == 2 ? 10 : 2);
        ports.channel = ccomm_channel_at(ports.channel, 4);
        exchange(rank, &ports, 1000);
    }
}

static void every_failed_call_in_set_up_leaves_nothing_behind(rank_t *rank)
{
    fake_verbs_t *fake = fake_verbs();
    for (int calls = 1;; calls++) {
        check_note("call %d fails", calls);
        start_rank(rank, CCOMM_DEVICE_CPU, 0);
        if (rank->index == 0)
            fake->fail_after = calls;
        ranks_meet(rank);
        ports_t ports;
        ccomm_status_t status = try_a_port(rank, &ports);
        stop_rank(rank);
        check_equal(fake->live_objects, 0);
        if (fake->fail_after > 0) {
            check_ok(status);
            return;
        }
    }
}

/* A region that starts and ends inside pages of a cudaMalloc() allocation. */
static ccomm_memory_t *interior_region(rank_t *rank)
{
    CUdeviceptr base;
    CUcontext context;
    check_equal(cc_cuda.cuDevicePrimaryCtxRetain(&context, 0), CUDA_SUCCESS);
    check_equal(cc_cuda.cuCtxSetCurrent(context), CUDA_SUCCESS);
    check_equal(cc_cuda.cuMemAlloc_v2(&base, 1 << 20), CUDA_SUCCESS);
    ccomm_memory_t *region;
    check_ok(ccomm_memory_register(rank->context, (char *)base + 5003, 9000, &region));
    return region;
}

static void exchange_gpu_memory(rank_t *rank)
{
    start_rank(rank, CCOMM_DEVICE_CUDA, 0);
    ports_t ports = open_ports(rank, interior_region(rank), USUAL);
    exchange(rank, &ports, 1000);
    check_equal(fake_cuda()->sync_memops >= 2, true);
    stop_rank(rank);
    check_equal(fake_verbs()->live_objects, 0);
}

static void gpu_memory_goes_by_dmabuf_first(rank_t *rank)
{
    exchange_gpu_memory(rank);
    check(fake_verbs()->dmabuf_registrations > 0);
    check_equal(fake_verbs()->peermem_registrations, 0);
}

static void peermem_serves_a_gpu_without_dmabuf(rank_t *rank)
{
    exchange_gpu_memory(rank);
    check(fake_verbs()->peermem_registrations > 0);
}

static void peermem_serves_a_nic_without_dmabuf(rank_t *rank)
{
    if (rank->index == 0)
        fake_verbs()->no_dmabuf = true;
    peermem_serves_a_gpu_without_dmabuf(rank);
}

static void start_without_gpudirect(rank_t *rank)
{
    if (rank->index == 0)
        fake_verbs()->no_dmabuf = fake_verbs()->no_peermem = true;
    start_rank(rank, CCOMM_DEVICE_CUDA, 0);
}

static void without_gpudirect_the_refusal_explains_and_host_memory_works(rank_t *rank)
{
    start_without_gpudirect(rank);
    ports_t ports;
    check_fails(try_a_port(rank, &ports), CCOMM_ERR_UNSUPPORTED, "dma-buf (*nvidia-peermem");
    ports = open_ports(rank, new_region(rank, 4096, CCOMM_MEMORY_HOST),
                       (ccomm_channel_config_t){.signal_memory = CCOMM_MEMORY_HOST});
    exchange(rank, &ports, 1000);
}

static void without_gpudirect_gpu_memory_gets_tcp(rank_t *rank)
{
    start_without_gpudirect(rank);
    ports_t ports;
    check_ok(try_a_port(rank, &ports));
    check_logged(rank, "by tcp, not verbs");
    exchange(rank, &ports, 1000);
}

static void check_gpu_memory_gets_tcp(rank_t *rank, const char *reason)
{
    start_rank(rank, CCOMM_DEVICE_CUDA, 0);
    ports_t ports;
    check_ok(try_a_port(rank, &ports));
    check_logged(rank, "by tcp, not verbs");
    check_logged(rank, reason);
    exchange(rank, &ports, 1000);
    ports = open_ports(rank, new_region(rank, 4096, CCOMM_MEMORY_HOST),
                       (ccomm_channel_config_t){.signal_memory = CCOMM_MEMORY_HOST});
    exchange(rank, &ports, 1000);
    stop_rank(rank);
    check_equal(fake_verbs()->live_objects, 0);
}

static void setting_keeps_the_nic_from_gpu_memory(rank_t *rank)
{
    check_gpu_memory_gets_tcp(rank, "CCOMM_VERBS_GPUDIRECT keeps");
    check_equal(fake_verbs()->dmabuf_registrations + fake_verbs()->peermem_registrations, 0);
}

static void gpu_memory_that_fails_the_test_write_gets_tcp(rank_t *rank)
{
    static const char *const reasons[] = {
        [FAKE_WRITES_VANISH] = "cannot reach it (a test write did not arrive)",
        [FAKE_WRITES_FAIL] = "cannot reach it (a test write ended with \"failed\")",
        [FAKE_WRITES_NEVER_COMPLETE] = "cannot reach it (a test write ended with \"no answer\")"};
    for (int fate = FAKE_WRITES_VANISH; fate <= FAKE_WRITES_NEVER_COMPLETE; fate++) {
        if (rank->index == 0)
            fake_verbs()->gpu_writes = fate;
        check_gpu_memory_gets_tcp(rank, reasons[fate]);
    }
}

static void nic_without_loopback_keeps_gpudirect(rank_t *rank)
{
    if (rank->index == 0)
        fake_verbs()->no_loopback = true;
    exchange_gpu_memory(rank);
    check_logged(rank, "GPUDirect goes untested");
    check_equal(strstr(fake_verbs()->trace, "Wg") != NULL, true);
}

/* The first GPU region comes late, when the GPU's streams are stuck as behind a kernel. */
static void test_of_gpudirect_needs_no_stream(rank_t *rank)
{
    start_rank(rank, CCOMM_DEVICE_CUDA, 0);
    open_ports(rank, new_region(rank, 4096, CCOMM_MEMORY_HOST),
               (ccomm_channel_config_t){.signal_memory = CCOMM_MEMORY_HOST});
    ranks_meet(rank);
    fake_cuda()->stall = true;
    int before = fake_cuda()->copies + fake_cuda()->blocking_calls;
    ranks_meet(rank);
    interior_region(rank);
    check_logged(rank, "GPUDirect passed its test");
    check_equal(fake_cuda()->copies + fake_cuda()->blocking_calls, before);
    ranks_meet(rank);
    fake_cuda()->stall = false;
}

static void unshared_source_that_falls_back_to_tcp_is_logged(rank_t *rank)
{
    start_without_gpudirect(rank);
    ports_t ports = open_ports(rank, new_region(rank, 4096, CCOMM_MEMORY_HOST),
                               (ccomm_channel_config_t){.signal_memory = CCOMM_MEMORY_HOST});
    ccomm_ref_t source;
    check_ok(ccomm_memory_ref(new_region(rank, 4096, CCOMM_MEMORY_DEVICE), &source));
    check_ok(ccomm_put(ME, ports.channel, ports.remote, source, 1000));
    check_ok(ccomm_flush(ME, ports.channel));
    check_logged(rank, "goes by tcp, not verbs: fake");
    ranks_meet(rank);
}

static void send_by_verbs(const ports_t *ports, ccomm_memory_t *memory)
{
    ccomm_ref_t source;
    check_ok(ccomm_memory_ref(memory, &source));
    fake_verbs()->trace[0] = '\0';
    check_ok(ccomm_put(ME, ports->channel, ports->remote, source, 1000));
    check_ok(ccomm_flush(ME, ports->channel));
    check(fake_verbs()->trace[0] == 'W');
}

static void unshared_regions_are_registered_at_set_up_in_any_order(rank_t *rank)
{
    static char own[2][2][4096];
    ccomm_memory_t *regions[6];
    ports_t ports;
    start_rank(rank, CCOMM_DEVICE_CUDA, 0);
    for (int late = 0; late < 2; late++) {
        ccomm_memory_t **next = &regions[late ? 3 : 0];
        next[0] = new_region(rank, 4096, CCOMM_MEMORY_HOST);
        next[1] = new_region(rank, 4096, CCOMM_MEMORY_DEVICE);
        check_ok(ccomm_memory_register(rank->context, own[rank->index][late], 4096, &next[2]));
        if (!late)
            ports = open_ports(rank, new_region(rank, 4096, CCOMM_MEMORY_HOST), USUAL);
    }
    ranks_meet(rank);
    for (int i = 0; rank->index == 0 && i < 6; i++)
        send_by_verbs(&ports, regions[i]);
    stop_rank(rank);
    check_equal(fake_verbs()->proxy_registrations, 0);
    check_equal(fake_verbs()->live_objects, 0);
}

static void staging_of_packets_is_registered_at_set_up(rank_t *rank)
{
    start_rank(rank, CCOMM_DEVICE_CPU, 0);
    ccomm_channel_config_t config = {sizeof config, .kind = CCOMM_CHANNEL_PORT};
    ccomm_setup_t *setup;
    ccomm_packet_buffer_t *buffer;
    ccomm_packets_t packets;
    check_ok(ccomm_setup_begin(rank->comm, 0, &setup));
    check_ok(ccomm_setup_packet_buffer(setup, rank->peer, 64, &config, &buffer));
    check_ok(ccomm_setup_finish(setup));
    check_ok(ccomm_packet_buffer_handle(buffer, &packets));
    int word = rank->index;
    check_ok(ccomm_packets_send(ME, packets, &word, sizeof word));
    check_ok(ccomm_packets_receive(ME, packets, &word, sizeof word));
    check_equal(word, rank->peer);
    check_ok(ccomm_packets_flush(ME, packets));
    stop_rank(rank);
    check_equal(fake_verbs()->proxy_registrations, 0);
}

static void virtual_memory_that_is_not_marked_for_rdma_is_named(rank_t *rank)
{
    start_rank(rank, CCOMM_DEVICE_CUDA, 0);
    size_t bytes = 2 << 20;
    CUmemAllocationProp properties = {.type = CU_MEM_ALLOCATION_TYPE_PINNED,
                                      .location = {CU_MEM_LOCATION_TYPE_DEVICE, 0}};
    CUmemGenericAllocationHandle handle;
    CUdeviceptr base;
    check_equal(cc_cuda.cuMemCreate(&handle, bytes, &properties, 0), CUDA_SUCCESS);
    check_equal(cc_cuda.cuMemAddressReserve(&base, bytes, 0, 0, 0), CUDA_SUCCESS);
    check_equal(cc_cuda.cuMemMap(base, bytes, 0, handle, 0), CUDA_SUCCESS);
    ccomm_memory_t *region;
    ports_t ports;
    check_ok(ccomm_memory_register(rank->context, (void *)base, bytes, &region));
    check_fails(try_ports(rank, region, USUAL, &ports), CCOMM_ERR_UNSUPPORTED,
                "open kernel modules*gpuDirectRDMACapable");
}

/*
 * Rank 0 takes the steps on a new port: p puts, l puts a little, g gets, v puts a value, s signals.
 * Each is a chain of its own. fake_verbs.h explains the trace.
 */
static void check_trace(rank_t *rank, ccomm_memory_kind_t data, ccomm_memory_kind_t signals,
                        const char *steps, const char *wanted)
{
    check_note("steps %s", steps);
    ports_t ports = open_ports(rank, new_region(rank, 4096, data),
                               (ccomm_channel_config_t){.signal_memory = signals});
    if (rank->index == 0) {
        fake_verbs()->trace[0] = '\0';
        for (; *steps; steps++) {
            if (*steps == 'p' || *steps == 'l')
                check_ok(ccomm_put(ME, ports.channel, ports.remote, ports.local,
                                   *steps == 'p' ? 1000 : 19));
            else if (*steps == 'g')
                check_ok(ccomm_get(ME, ports.channel, ports.local, ports.remote, 1000));
            else if (*steps == 'v')
                check_ok(ccomm_put_value(ME, ports.channel, ports.remote, 1));
            else
                check_ok(ccomm_signal(ME, ports.channel));
            check_ok(ccomm_flush(ME, ports.channel));
        }
        if (strcmp(fake_verbs()->trace, wanted) != 0)
            check_failed(__FILE__, __LINE__, "\"%s\" is not \"%s\"", fake_verbs()->trace, wanted);
    }
    ranks_meet(rank);
}

#define GPU CCOMM_MEMORY_DEVICE
#define HOST CCOMM_MEMORY_HOST

static void values_are_fenced_after_gets_and_flushed_across_paths(rank_t *rank)
{
    start_rank(rank, CCOMM_DEVICE_CUDA, 0);
    check_trace(rank, HOST, HOST, "plsgss", "Wh! Whi! Whi! Rh! Whfi! Whi!");
    check_trace(rank, GPU, GPU, "plsv", "Wg! Wg! Wgi! Wgi!");
    check_trace(rank, GPU, HOST, "pss", "Wg! Rg Whfi! Whi!");
    check_trace(rank, HOST, GPU, "pss", "Wh! Rh Wgfi! Wgi!");
    check_trace(rank, GPU, GPU, "g", "Rg Whf!");
}

static void gpu_that_does_not_order_writes_gets_a_flushing_read(rank_t *rank)
{
    start_rank(rank, CCOMM_DEVICE_CUDA, 0);
    check_trace(rank, GPU, GPU, "spssv", "Wgi! Wg! Rg Wgfi! Wgi! Rg Wgfi!");
    check_trace(rank, HOST, HOST, "ps", "Wh! Whi!");
}

static void relaxed_ordering_never_carries_a_value(rank_t *rank)
{
    start_rank(rank, CCOMM_DEVICE_CUDA, 0);
    check_trace(rank, GPU, GPU, "pvs", "Wgr! Wgi! Wgi!");
    check_trace(rank, HOST, HOST, "pvsg", "Whr! Whi! Whi! Rh!");
}

static void large_put_is_one_chain_of_pieces_that_ends_in_its_signal(rank_t *rank)
{
    start_rank(rank, CCOMM_DEVICE_CPU, 0);
    ports_t ports = open_ports(rank, new_region(rank, 6 << 20, HOST), USUAL);
    exchange(rank, &ports, SIZE_MAX / 2);
    if (rank->index != 0)
        return;
    fake_verbs()->trace[0] = '\0';
    check_ok(ccomm_put_signal(ME, ports.channel, ports.remote, ports.local, 150000));
    check_ok(ccomm_flush(ME, ports.channel));
    check(strcmp(fake_verbs()->trace, "Wh Wh Wh Whi!") == 0);
}

/* Tells whether any signal was posted while it could have overtaken a put or another signal. */
static bool signals_follow_at_once(rank_t *rank)
{
    ports_t ports = start_with_a_port(rank, CCOMM_DEVICE_CPU, 0);
    for (int i = 0; i < 50; i++) {
        if (rank->index == 0) {
            check_ok(ccomm_put_signal(ME, ports.channel, ports.remote, ports.local, 1000));
            check_ok(ccomm_signal(ME, ports.channel));
        } else {
            check_ok(ccomm_wait(ME, ports.channel));
            check_ok(ccomm_wait(ME, ports.channel));
        }
    }
    ranks_meet(rank);
    return fake_verbs()->eager_inlines > 0;
}

static void infiniband_signal_awaits_all_before_it(rank_t *rank)
{
    check(!signals_follow_at_once(rank));
}

static void roce_signal_follows_at_once(rank_t *rank)
{
    make_roce(&fake_verbs()->nics[rank->index]);
    check(signals_follow_at_once(rank));
}

static void roce_signal_waits_if_told_of_adaptive_routing(rank_t *rank)
{
    make_roce(&fake_verbs()->nics[rank->index]);
    check(!signals_follow_at_once(rank));
}

/* Each gets a new process, and with it new fakes. */
#define FAKE_TEST(function) \
    RANK_TEST(function), .flags = RANKS_NO_CONTEXT | RANKS_FRESH | RANKS_ONLY_THREADS

static const rank_test_t tests[] = {
    {FAKE_TEST(gpus_share_out_the_nearest_nics_whatever_their_ranks),
     .environment = "FAKE_CUDA_GPUS=3"},
    {FAKE_TEST(hidden_gpus_keep_their_share_of_the_nics),
     .environment = "FAKE_CUDA_GPUS=3 FAKE_CUDA_FIRST_GPU=2"},
    {FAKE_TEST(spare_ports_go_between_those_that_gpus_take), .environment = "FAKE_CUDA_GPUS=3"},
    {FAKE_TEST(gpu_that_sysfs_lacks_goes_by_its_ordinal)},
    {FAKE_TEST(cpu_ranks_go_by_the_launchers_local_rank),
     .environment = "RANK=4 WORLD_SIZE=6 LOCAL_RANK=1"},
    {FAKE_TEST(cpu_ranks_without_a_local_rank_go_by_their_ranks),
     .environment = "RANK=4 WORLD_SIZE=6"},
    {FAKE_TEST(lone_gpu_that_sysfs_lacks_goes_by_the_rank), .environment = "FAKE_CUDA_GPUS=1"},
    {FAKE_TEST(farther_nic_in_place_of_a_dead_one_is_logged)},
    {FAKE_TEST(nic_list_has_the_syntax_of_nccl_and_exact_names_stay_exact)},
    {FAKE_TEST(named_nic_that_is_absent_is_an_error), .ranks = 1},
    {FAKE_TEST(faster_port_wins_among_equally_near)},
    {FAKE_TEST(roce_takes_the_best_gid_the_lesser_mtu_and_the_settings),
     .environment = "CCOMM_VERBS_TRAFFIC_CLASS=106 CCOMM_VERBS_SERVICE_LEVEL=3"},
    {FAKE_TEST(infiniband_routes_by_lid_within_a_subnet)},
    {FAKE_TEST(disjoint_fabrics_get_tcp)},
    {FAKE_TEST(only_a_route_that_timed_out_is_tried_again)},
    {FAKE_TEST(retries_end_and_are_not_repeated_for_the_next_peer)},
    {FAKE_TEST(ranks_of_one_node_leave_the_nic_alone), .environment = "CCOMM_RANKS_PER_NODE=0"},
    {FAKE_TEST(queue_pairs_are_own_if_both_ends_ask)},
    {FAKE_TEST(every_failed_call_in_set_up_leaves_nothing_behind),
     .environment = "CCOMM_LINK=verbs"},
    {FAKE_TEST(gpu_memory_goes_by_dmabuf_first)},
    {FAKE_TEST(peermem_serves_a_gpu_without_dmabuf), .environment = "FAKE_CUDA_NO_DMABUF=1"},
    {FAKE_TEST(peermem_serves_a_nic_without_dmabuf)},
    {FAKE_TEST(without_gpudirect_the_refusal_explains_and_host_memory_works),
     .environment = "CCOMM_LINK=verbs"},
    {FAKE_TEST(without_gpudirect_gpu_memory_gets_tcp)},
    {FAKE_TEST(setting_keeps_the_nic_from_gpu_memory), .environment = "CCOMM_VERBS_GPUDIRECT=0"},
    {FAKE_TEST(gpu_memory_that_fails_the_test_write_gets_tcp)},
    {FAKE_TEST(nic_without_loopback_keeps_gpudirect)},
    {FAKE_TEST(test_of_gpudirect_needs_no_stream)},
    {FAKE_TEST(unshared_source_that_falls_back_to_tcp_is_logged)},
    {FAKE_TEST(unshared_regions_are_registered_at_set_up_in_any_order)},
    {FAKE_TEST(staging_of_packets_is_registered_at_set_up), .environment = "CCOMM_LINK=verbs"},
    {FAKE_TEST(virtual_memory_that_is_not_marked_for_rdma_is_named),
     .environment = "CCOMM_LINK=verbs FAKE_CUDA_NO_DMABUF=1"},
    {FAKE_TEST(values_are_fenced_after_gets_and_flushed_across_paths)},
    {FAKE_TEST(gpu_that_does_not_order_writes_gets_a_flushing_read),
     .environment = "FAKE_CUDA_UNORDERED_RDMA=1"},
    {FAKE_TEST(relaxed_ordering_never_carries_a_value),
     .environment = "CCOMM_VERBS_RELAXED_ORDERING=1"},
    {FAKE_TEST(large_put_is_one_chain_of_pieces_that_ends_in_its_signal),
     .environment = "CCOMM_VERBS_ADAPTIVE_ROUTING=0"},
    {FAKE_TEST(infiniband_signal_awaits_all_before_it)},
    {FAKE_TEST(roce_signal_follows_at_once)},
    {FAKE_TEST(roce_signal_waits_if_told_of_adaptive_routing),
     .environment = "CCOMM_VERBS_ADAPTIVE_ROUTING=1"},
    {0},
};

int main(int argc, char **argv)
{
    fake_verbs(); /* Loaded before any thread: ThreadSanitizer cannot see the loader's lock. */
    return ranks_main(argc, argv, (const rank_test_t *[]){tests, NULL});
}
