#include "bootstrap/id.h"

#include <stdlib.h>
#include <string.h>

#include "base/fork.h"
#include "base/random.h"
#include "base/thread.h"
#include "bootstrap/root.h"

#define ID_MAGIC UINT64_C(0x0064696d6d6f6363)

enum {
    /* What ends the list of addresses, and the checksum. */
    ID_TAIL_BYTES = 1 + 8
};

/* Writes the port, and as many addresses as fit: each is a byte with its length, and its bytes. */
static void write_addresses(cc_writer_t *writer, const cc_rendezvous_address_t *root_address)
{
    cc_write_u32(writer, cc_address_port(&root_address->addresses[0]));
    for (size_t i = 0; i < root_address->address_count; i++) {
        const cc_address_t *address = &root_address->addresses[i];
        bool v6 = address->any.sa_family == AF_INET6;
        unsigned char length = v6 ? sizeof address->v6.sin6_addr : sizeof address->v4.sin_addr;
        if (writer->bytes + 1 + length + ID_TAIL_BYTES > sizeof(ccomm_id_t))
            continue;
        cc_write_bytes(writer, &length, 1);
        cc_write_bytes(writer, v6 ? (const void *)&address->v6.sin6_addr : &address->v4.sin_addr,
                       length);
    }
    cc_write_bytes(writer, &(unsigned char){0}, 1);
}

static void read_addresses(cc_reader_t *reader, cc_rendezvous_address_t *root_address)
{
    uint16_t port = (uint16_t)cc_read_u32(reader);
    unsigned char length;
    cc_read_bytes(reader, &length, 1);
    while (length != 0 && root_address->address_count < CC_MAX_ROOT_ADDRESSES) {
        cc_address_t address = {0};
        if (length == sizeof address.v6.sin6_addr) {
            address.v6.sin6_family = AF_INET6;
            cc_read_bytes(reader, &address.v6.sin6_addr, sizeof address.v6.sin6_addr);
        } else {
            address.v4.sin_family = AF_INET;
            cc_read_bytes(reader, &address.v4.sin_addr, sizeof address.v4.sin_addr);
        }
        root_address->addresses[root_address->address_count++] =
            cc_address_with_port(&address, port);
        cc_read_bytes(reader, &length, 1);
    }
    reader->failed |= root_address->address_count == 0;
}

/* A root that serves an id. It ends by itself, and is listed so that it can be discarded. */
typedef struct id_server {
    cc_list_t node;
    ccomm_id_t id;
    cc_root_t *root;
} id_server_t;

static pthread_mutex_t id_servers_lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t id_server_ended = PTHREAD_COND_INITIALIZER;
static cc_list_t id_servers = {&id_servers, &id_servers};

CC_IN_FORKED_CHILD(forget_id_servers)
{
    cc_fork_reset_lock(&id_servers_lock);
    pthread_cond_init(&id_server_ended, NULL);
    cc_list_init(&id_servers);
}

ccomm_status_t cc_id_encode(const cc_rendezvous_address_t *root_address, ccomm_id_t *id)
{
    cc_writer_t writer = {0};
    cc_write_u64(&writer, ID_MAGIC);
    cc_write_u64(&writer, cc_process_id());
    cc_write_bytes(&writer, root_address->key, sizeof root_address->key);
    write_addresses(&writer, root_address);
    cc_write_u64(&writer, cc_siphash(root_address->key, writer.data, writer.bytes));
    bool failed = writer.failed;
    if (!failed) {
        *id = (ccomm_id_t){0};
        memcpy(id->bytes, writer.data, writer.bytes);
    }
    cc_writer_free(&writer);
    return failed ? cc_fail_no_memory("an id") : CCOMM_OK;
}

static ccomm_status_t parse_id(const ccomm_id_t *id, cc_rendezvous_address_t *root_address,
                               uint64_t *creator)
{
    cc_reader_t reader = {.data = id->bytes, .bytes = sizeof id->bytes};
    uint64_t magic = cc_read_u64(&reader);
    *creator = cc_read_u64(&reader);
    unsigned char key[CC_KEY_BYTES];
    cc_read_bytes(&reader, key, sizeof key);
    cc_rendezvous_address_init_single_use(root_address, key);
    read_addresses(&reader, root_address);
    uint64_t checksum = cc_siphash(root_address->key, id->bytes, sizeof id->bytes - reader.bytes);
    if (cc_read_u64(&reader) != checksum || reader.failed || magic != ID_MAGIC)
        return cc_fail(CCOMM_ERR_INVALID,
                       "the id is damaged or did not come from ccomm_id_create() of this version: "
                       "copy all of its %zu bytes to every rank, and load one library in all",
                       sizeof id->bytes);
    return CCOMM_OK;
}

ccomm_status_t cc_id_parse(const ccomm_id_t *id, cc_rendezvous_address_t *root_address)
{
    uint64_t creator;
    return parse_id(id, root_address, &creator);
}

static void *run_id_server(void *argument)
{
    id_server_t *id_server = argument;
    cc_root_run(id_server->root);
    pthread_mutex_lock(&id_servers_lock);
    cc_list_remove(&id_server->node);
    cc_root_destroy(id_server->root);
    free(id_server);
    pthread_cond_broadcast(&id_server_ended);
    pthread_mutex_unlock(&id_servers_lock);
    return NULL;
}

/* Takes over the root on success. */
static ccomm_status_t start_id_server(cc_root_t *root, const ccomm_id_t *id)
{
    id_server_t *id_server = malloc(sizeof *id_server);
    if (!id_server)
        return cc_fail_no_memory("an id");
    *id_server = (id_server_t){.id = *id, .root = root};

    pthread_t thread;
    pthread_mutex_lock(&id_servers_lock);
    ccomm_status_t status = cc_thread_start("ccomm-root", run_id_server, id_server, &thread);
    if (status == CCOMM_OK) {
        pthread_detach(thread);
        cc_list_append(&id_servers, &id_server->node);
    } else {
        free(id_server);
    }
    pthread_mutex_unlock(&id_servers_lock);
    return status;
}

ccomm_status_t ccomm_id_create(ccomm_id_t *id)
{
    if (!id)
        return cc_fail_null("id");
    cc_settings_t settings;
    cc_rendezvous_address_t root_address;
    int listener;
    cc_root_t *root;
    ccomm_status_t status = cc_settings_read(&settings);
    if (status == CCOMM_OK)
        status = cc_rendezvous_address_open(settings.socket_interface, &root_address, &listener);
    if (status == CCOMM_OK)
        status = cc_root_create(listener, &root_address, 0, NULL, &root);
    if (status != CCOMM_OK)
        return status;

    ccomm_id_t created;
    status = cc_id_encode(&root_address, &created);
    if (status == CCOMM_OK)
        status = start_id_server(root, &created);
    if (status != CCOMM_OK) {
        cc_root_destroy(root);
        return status;
    }
    *id = created;
    return CCOMM_OK;
}

static id_server_t *find_id_server(const ccomm_id_t *id)
{
    CC_LIST_EACH (node, &id_servers) {
        id_server_t *id_server = CC_CONTAINER(node, id_server_t, node);
        if (memcmp(id_server->id.bytes, id->bytes, sizeof id->bytes) == 0)
            return id_server;
    }
    return NULL;
}

ccomm_status_t ccomm_id_discard(const ccomm_id_t *id)
{
    if (!id)
        return cc_fail_null("id");
    cc_rendezvous_address_t root_address;
    uint64_t creator;
    ccomm_status_t status = parse_id(id, &root_address, &creator);
    if (status != CCOMM_OK || cc_process_is_ancestor(creator))
        return status;
    if (creator != cc_process_id())
        return cc_fail(CCOMM_ERR_INVALID, "another process created this id: discard it there");

    pthread_mutex_lock(&id_servers_lock);
    id_server_t *id_server = find_id_server(id);
    if (id_server)
        cc_root_cancel(id_server->root, "the id was discarded before the ranks had met");
    while (find_id_server(id))
        pthread_cond_wait(&id_server_ended, &id_servers_lock);
    pthread_mutex_unlock(&id_servers_lock);
    return CCOMM_OK;
}
