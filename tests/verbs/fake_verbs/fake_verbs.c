#include "verbs/fake_verbs/fake_verbs.h"

#include <errno.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "base/list.h"
#include "device/cuda/driver_types.h"

#undef ibv_query_port

const char *ibv_get_sysfs_path(void);

typedef struct region {
    struct ibv_mr mr;
    cc_list_t node;
    bool on_gpu;
    bool relaxed;
} region_t;

typedef struct completions {
    struct ibv_cq cq;
    uint32_t taken;
    uint32_t added;
    uint32_t outstanding; /* Requests of its one queue pair. */
    struct {
        uint64_t id;
        enum ibv_wc_status status;
        uint32_t requests;
    } entries[];
} completions_t;

typedef struct pair {
    struct ibv_qp qp;
    cc_list_t node;
    struct ibv_qp_cap capacity;
    uint32_t peer;
    uint32_t unsignalled;
} pair_t;

fake_verbs_t fake_verbs_controls;
#define controls fake_verbs_controls

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static cc_list_t regions = {&regions, &regions};
static cc_list_t pairs = {&pairs, &pairs};
static atomic_uint last_number;

__attribute__((constructor)) static void plug_in_nics(void)
{
    for (int i = 0; i < 2; i++) {
        fake_nic_t *nic = &controls.nics[i];
        snprintf(nic->device.name, sizeof nic->device.name, "fake%d", i);
        nic->port = (struct ibv_port_attr){.state = IBV_PORT_ACTIVE,
                                           .active_mtu = IBV_MTU_4096,
                                           .gid_tbl_len = FAKE_MAX_GIDS,
                                           .max_msg_sz = 65532, /* Not whole words. */
                                           .lid = (uint16_t)(i + 1),
                                           .active_width = 2,
                                           .active_speed = 32,
                                           .link_layer = IBV_LINK_LAYER_INFINIBAND};
        nic->gids[0].gid = (union ibv_gid){.raw = {0xfe, 0x80, [15] = (uint8_t)(i + 1)}};
    }
}

static fake_nic_t *nic_of(const struct ibv_context *context)
{
    return CC_CONTAINER(context->device, fake_nic_t, device);
}

static void *new_object(size_t bytes)
{
    bool fails = controls.fail_after > 0 && atomic_fetch_sub(&controls.fail_after, 1) == 1;
    void *object = fails ? NULL : calloc(1, bytes);
    controls.live_objects += object != NULL;
    errno = ENOMEM;
    return object;
}

static int free_object(void *object)
{
    controls.live_objects--;
    free(object);
    return 0;
}

/* Appends the node, or removes it if `list` is null. */
static void relist(cc_list_t *list, cc_list_t *node)
{
    pthread_mutex_lock(&lock);
    if (list)
        cc_list_append(list, node);
    else
        cc_list_remove(node);
    pthread_mutex_unlock(&lock);
}

static const region_t *find_region(const struct ibv_pd *domain, uint32_t key, uint64_t address,
                                   uint32_t bytes)
{
    CC_LIST_EACH (node, &regions) {
        const region_t *region = CC_CONTAINER(node, region_t, node);
        uint64_t start = (uintptr_t)region->mr.addr;
        if (region->mr.rkey == key && region->mr.pd == domain && address >= start &&
            address + bytes <= start + region->mr.length)
            return region;
    }
    return NULL;
}

static const pair_t *find_peer(const pair_t *pair)
{
    CC_LIST_EACH (node, &pairs) {
        const pair_t *peer = CC_CONTAINER(node, pair_t, node);
        if (peer->qp.qp_num == pair->peer && peer->peer == pair->qp.qp_num &&
            nic_of(peer->qp.context)->fabric == nic_of(pair->qp.context)->fabric)
            return peer;
    }
    return NULL;
}

static void trace(const struct ibv_send_wr *request, const region_t *remote)
{
    size_t used = strlen(controls.trace);
    unsigned flags = request->send_flags;
    snprintf(controls.trace + used, sizeof controls.trace - used, "%s%c%c%s%s%s%s", used ? " " : "",
             request->opcode == IBV_WR_RDMA_READ ? 'R' : 'W', remote->on_gpu ? 'g' : 'h',
             flags & IBV_SEND_FENCE ? "f" : "", flags & IBV_SEND_INLINE ? "i" : "",
             remote->relaxed ? "r" : "", flags & IBV_SEND_SIGNALED ? "!" : "");
}

/* By release stores where it can, so that ThreadSanitizer sees what a flag orders. */
static void copy(uint64_t to, uint64_t from, uint32_t bytes)
{
    if ((to | from | bytes) % sizeof(uint64_t) != 0) {
        memmove((void *)to, (const void *)from, bytes);
        return;
    }
    for (uint32_t at = 0; at < bytes; at += sizeof(uint64_t))
        __atomic_store_n((uint64_t *)(to + at),
                         __atomic_load_n((uint64_t *)(from + at), __ATOMIC_RELAXED),
                         __ATOMIC_RELEASE);
}

static enum ibv_wc_status execute(const pair_t *pair, const struct ibv_send_wr *request)
{
    struct ibv_sge local = *request->sg_list;
    uint64_t address = request->wr.rdma.remote_addr;
    bool is_inline = request->send_flags & IBV_SEND_INLINE;
    const pair_t *peer = find_peer(pair);
    if (local.length > nic_of(pair->qp.context)->port.max_msg_sz ||
        (is_inline && local.length > pair->capacity.max_inline_data))
        return IBV_WC_LOC_LEN_ERR;
    if (!is_inline && !find_region(pair->qp.pd, ~local.lkey, local.addr, local.length))
        return IBV_WC_LOC_PROT_ERR;
    if (!peer || (peer == pair && controls.no_loopback))
        return IBV_WC_RETRY_EXC_ERR;
    const region_t *remote = find_region(peer->qp.pd, request->wr.rdma.rkey, address, local.length);
    if (!remote)
        return IBV_WC_REM_ACCESS_ERR;
    trace(request, remote);
    if (request->opcode == IBV_WR_RDMA_READ)
        copy(local.addr, address, local.length);
    else if (!remote->on_gpu || controls.gpu_writes == FAKE_WRITES_ARRIVE)
        copy(address, local.addr, local.length);
    else if (controls.gpu_writes != FAKE_WRITES_VANISH)
        return IBV_WC_REM_OP_ERR;
    return IBV_WC_SUCCESS;
}

static int post_send(struct ibv_qp *qp, struct ibv_send_wr *request, struct ibv_send_wr **refused)
{
    pair_t *pair = (pair_t *)qp;
    completions_t *queue = (completions_t *)qp->send_cq;
    for (; request; request = request->next) {
        if (queue->outstanding == pair->capacity.max_send_wr) {
            *refused = request;
            return ENOMEM;
        }
        enum ibv_wc_status status = qp->state == IBV_QPS_RTS ? IBV_WC_SUCCESS : IBV_WC_WR_FLUSH_ERR;
        if (!controls.discards && status == IBV_WC_SUCCESS) {
            controls.eager_inlines += (request->send_flags & IBV_SEND_INLINE) && queue->outstanding;
            pthread_mutex_lock(&lock);
            status = execute(pair, request);
            pthread_mutex_unlock(&lock);
        }
        queue->outstanding++;
        pair->unsignalled++;
        if (status == IBV_WC_REM_OP_ERR && controls.gpu_writes == FAKE_WRITES_NEVER_COMPLETE)
            continue;
        if (status != IBV_WC_SUCCESS)
            qp->state = IBV_QPS_ERR;
        else if (!(request->send_flags & IBV_SEND_SIGNALED))
            continue;
        uint32_t slot = queue->added++ & (uint32_t)(queue->cq.cqe - 1);
        queue->entries[slot].id = request->wr_id;
        queue->entries[slot].status = status;
        queue->entries[slot].requests = pair->unsignalled;
        pair->unsignalled = 0;
    }
    return 0;
}

static int poll_cq(struct ibv_cq *cq, int most, struct ibv_wc *found)
{
    completions_t *queue = (completions_t *)cq;
    int count = 0;
    for (; count < most && queue->taken != queue->added; count++) {
        uint32_t slot = queue->taken++ & (uint32_t)(cq->cqe - 1);
        found[count].wr_id = queue->entries[slot].id;
        found[count].status = queue->entries[slot].status;
        queue->outstanding -= queue->entries[slot].requests;
    }
    return count;
}

const char *ibv_get_sysfs_path(void)
{
    return controls.sysfs;
}

const char *ibv_wc_status_str(enum ibv_wc_status status)
{
    return status == IBV_WC_RETRY_EXC_ERR ? "retries exceeded" : "failed";
}

struct ibv_device **ibv_get_device_list(int *num_devices)
{
    struct ibv_device **list = new_object((FAKE_MAX_NICS + 1) * sizeof(struct ibv_device *));
    int count = 0;
    for (; list && count < FAKE_MAX_NICS && controls.nics[count].device.name[0]; count++)
        list[count] = &controls.nics[count].device;
    if (num_devices)
        *num_devices = count;
    return list;
}

void ibv_free_device_list(struct ibv_device **list)
{
    free_object((void *)list);
}

struct ibv_context *ibv_open_device(struct ibv_device *device)
{
    struct ibv_context *context = new_object(sizeof *context);
    if (context)
        *context = (struct ibv_context){
            device, {.poll_cq = poll_cq, .post_send = post_send}, .cmd_fd = -1};
    return context;
}

int ibv_close_device(struct ibv_context *context)
{
    return free_object(context);
}

int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *device_attr)
{
    (void)context;
    *device_attr = (struct ibv_device_attr){.max_qp_wr = 8000,
                                            .max_cqe = 8000,
                                            .max_qp_rd_atom = 16,
                                            .max_qp_init_rd_atom = 16,
                                            .phys_port_cnt = 1};
    return 0;
}

int ibv_query_port(struct ibv_context *context, uint8_t port_num,
                   struct _compat_ibv_port_attr *port_attr)
{
    *(struct ibv_port_attr *)port_attr = nic_of(context)->port;
    return port_num == 1 ? 0 : EINVAL;
}

int _ibv_query_gid_ex(struct ibv_context *context, uint32_t port_num, uint32_t gid_index,
                      struct ibv_gid_entry *entry, uint32_t flags, size_t entry_size)
{
    if (port_num != 1 || gid_index >= FAKE_MAX_GIDS || flags || entry_size != sizeof *entry)
        return EINVAL;
    *entry = nic_of(context)->gids[gid_index];
    return entry->gid.global.interface_id ? 0 : ENODATA;
}

struct ibv_pd *ibv_alloc_pd(struct ibv_context *context)
{
    struct ibv_pd *domain = new_object(sizeof *domain);
    if (domain)
        domain->context = context;
    return domain;
}

int ibv_dealloc_pd(struct ibv_pd *pd)
{
    return free_object(pd);
}

static struct ibv_mr *add_region(struct ibv_pd *domain, uint64_t address, size_t bytes,
                                 unsigned access, atomic_int *count)
{
    char thread[16] = "";
    pthread_getname_np(pthread_self(), thread, sizeof thread);
    controls.proxy_registrations += strcmp(thread, "ccomm-proxy") == 0;
    errno = ENOMEM;
    if ((count == &controls.host_registrations && controls.largest_pin &&
         bytes > controls.largest_pin) ||
        (controls.no_relaxed_ordering && (access & IBV_ACCESS_RELAXED_ORDERING)))
        return NULL;
    region_t *region = new_object(sizeof *region);
    if (!region)
        return NULL;
    uint32_t key = ++last_number;
    region->mr = (struct ibv_mr){domain->context, domain, (void *)address, bytes, 0, ~key, key};
    region->on_gpu = count != &controls.host_registrations;
    region->relaxed = access & IBV_ACCESS_RELAXED_ORDERING;
    relist(&regions, &region->node);
    ++*count;
    return &region->mr;
}

static bool is_on_gpu(void *address)
{
    void *driver = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
    if (!driver)
        return false;
    CUresult (*inspect)(unsigned, CUpointer_attribute *, void **, CUdeviceptr);
    void *symbol = dlsym(driver, "cuPointerGetAttributes");
    memcpy((void *)&inspect, (void *)&symbol, sizeof symbol);
    unsigned type = 0;
    inspect(1, &(CUpointer_attribute){CU_POINTER_ATTRIBUTE_MEMORY_TYPE}, &(void *){&type},
            (CUdeviceptr)address);
    dlclose(driver);
    return type == CU_MEMORYTYPE_DEVICE;
}

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *addr, size_t length, uint64_t iova,
                                unsigned access)
{
    bool on_gpu = is_on_gpu(addr);
    errno = EFAULT;
    if ((on_gpu && controls.no_peermem) || iova != (uintptr_t)addr)
        return NULL;
    return add_region(pd, iova, length, access,
                      on_gpu ? &controls.peermem_registrations : &controls.host_registrations);
}

struct ibv_mr *ibv_reg_dmabuf_mr(struct ibv_pd *pd, uint64_t offset, size_t length, uint64_t iova,
                                 int fd, int access)
{
    uint64_t range[2]; /* Its address and size, from the fake CUDA driver. */
    bool valid = pread(fd, range, sizeof range, 0) == sizeof range && range[0] + offset == iova &&
                 offset + length <= range[1];
    errno = valid ? EOPNOTSUPP : EINVAL;
    if (!valid || controls.no_dmabuf)
        return NULL;
    return add_region(pd, iova, length, (unsigned)access, &controls.dmabuf_registrations);
}

int ibv_dereg_mr(struct ibv_mr *mr)
{
    relist(NULL, &((region_t *)mr)->node);
    return free_object(mr);
}

struct ibv_cq *ibv_create_cq(struct ibv_context *context, int cqe, void *cq_context,
                             struct ibv_comp_channel *channel, int comp_vector)
{
    (void)comp_vector;
    int entries = 1;
    while (entries < cqe)
        entries *= 2;
    completions_t *queue = new_object(sizeof *queue + (size_t)entries * sizeof *queue->entries);
    if (queue)
        queue->cq = (struct ibv_cq){context, channel, cq_context, .cqe = entries};
    return (struct ibv_cq *)queue;
}

int ibv_destroy_cq(struct ibv_cq *cq)
{
    return free_object(cq);
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *qp_init_attr)
{
    pair_t *pair = new_object(sizeof *pair);
    if (!pair)
        return NULL;
    pair->qp = (struct ibv_qp){.context = pd->context,
                               .pd = pd,
                               .send_cq = qp_init_attr->send_cq,
                               .qp_num = ++last_number};
    pair->capacity = qp_init_attr->cap;
    relist(&pairs, &pair->node);
    controls.live_pairs++;
    return &pair->qp;
}

int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int attr_mask)
{
    if (attr->qp_state != qp->state + 1)
        return EINVAL;
    if (attr->qp_state == IBV_QPS_RTR && controls.route_failures > 0 &&
        atomic_fetch_sub(&controls.route_failures, 1) > 0)
        return controls.route_error;
    qp->state = attr->qp_state;
    pthread_mutex_lock(&lock);
    if (attr_mask & IBV_QP_DEST_QPN) {
        ((pair_t *)qp)->peer = attr->dest_qp_num;
        controls.last_route = *attr;
    } else {
        *(attr->qp_state == IBV_QPS_INIT ? &controls.last_init : &controls.last_sending) = *attr;
    }
    pthread_mutex_unlock(&lock);
    return 0;
}

int ibv_destroy_qp(struct ibv_qp *qp)
{
    relist(NULL, &((pair_t *)qp)->node);
    controls.live_pairs--;
    return free_object(qp);
}
