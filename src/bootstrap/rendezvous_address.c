#include "bootstrap/rendezvous_address.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/parse.h"
#include "base/sized.h"
#include "base/socket.h"
#include "base/status.h"
#include "bootstrap/protocol.h"

/* The token file. */

#define FORMAT_NAME "ccomm-token"
#define FORMAT_VERSION "1"
#define BYTE_ORDER_MARK "\xef\xbb\xbf"
#define BLANKS " \t\r\n"

enum {
    SECRET_DIGITS = 2 * CC_KEY_BYTES
};

void cc_token_file_locate(cc_token_file_t *file)
{
    *file = (cc_token_file_t){0};
    const char *home = secure_getenv("HOME");
    if (home && home[0] &&
        snprintf(file->path, sizeof file->path, "%s/" CC_TOKEN_FILE_NAME, home) >=
            (int)sizeof file->path)
        file->path[0] = '\0';
}

static ccomm_status_t write_draft(const char *draft, const uint64_t secret[2], const char *path)
{
    int fd = open(draft, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    if (fd < 0)
        return cc_fail_errno("%s cannot be made", path);
    bool written = dprintf(fd, FORMAT_NAME " " FORMAT_VERSION " %016" PRIx64 "%016" PRIx64 "\n",
                           secret[0], secret[1]) > 0 &&
                   fsync(fd) == 0;
    ccomm_status_t status = written ? CCOMM_OK : cc_fail_errno("%s cannot be written", path);
    close(fd);
    return status;
}

/*
 * Gives a finished draft the token file's name. The file appears complete or not at all, and if
 * several processes race, the first one wins. link() guarantees that on NFS too, and the rename is
 * for file systems without hard links.
 */
static ccomm_status_t publish_draft(const char *draft, const char *path)
{
    if (link(draft, path) == 0 || errno == EEXIST ||
        renameat2(AT_FDCWD, draft, AT_FDCWD, path, RENAME_NOREPLACE) == 0 || errno == EEXIST)
        return CCOMM_OK;
    return cc_fail_errno("%s cannot be made", path);
}

static ccomm_status_t create_token_file(const cc_token_file_t *file)
{
    struct {
        uint64_t secret[2];
        uint64_t suffix;
    } drawn;
    ccomm_status_t status = cc_random(&drawn, sizeof drawn);
    if (status != CCOMM_OK)
        return status;
    char draft[sizeof file->path + 32];
    snprintf(draft, sizeof draft, "%s.%016" PRIx64, file->path, drawn.suffix);
    status = write_draft(draft, drawn.secret, file->path);
    if (status == CCOMM_OK)
        status = publish_draft(draft, file->path);
    int error = errno;
    unlink(draft);
    errno = error;
    return status;
}

static ccomm_status_t check_private(const char *path, const struct stat *about)
{
    if (!S_ISREG(about->st_mode))
        return cc_fail(CCOMM_ERR_INVALID, "%s is not a regular file (remove it)", path);
    if (about->st_uid != geteuid())
        return cc_fail(CCOMM_ERR_INVALID,
                       "%s belongs to user %u, and not to user %u (remove it, or correct that "
                       "with chown)",
                       path, about->st_uid, geteuid());
    if (about->st_mode & (S_IRWXG | S_IRWXO))
        return cc_fail(CCOMM_ERR_INVALID,
                       "%s has mode %03o, which opens it to other users (remove it, or use "
                       "`chmod 600` if none has read it)",
                       path, about->st_mode & 0777);
    return CCOMM_OK;
}

/* A copy that went through an editor may have gained a byte order mark, blanks or CRLF. */
static ccomm_status_t parse_token_file(char *text, cc_token_file_t *file)
{
    if (strncmp(text, BYTE_ORDER_MARK, strlen(BYTE_ORDER_MARK)) == 0)
        text += strlen(BYTE_ORDER_MARK);
    char *rest;
    const char *name = strtok_r(text, BLANKS, &rest);
    const char *version = name && !strcmp(name, FORMAT_NAME) ? strtok_r(NULL, BLANKS, &rest) : NULL;
    if (version && strlen(version) <= 4 && !version[strspn(version, "0123456789")] &&
        strcmp(version, FORMAT_VERSION) != 0)
        return cc_fail(CCOMM_ERR_INVALID,
                       "%s has format %s, and this libccomm reads format " FORMAT_VERSION
                       " (upgrade the library, or remove the file)",
                       file->path, version);

    const char *digits =
        version && !strcmp(version, FORMAT_VERSION) ? strtok_r(NULL, BLANKS, &rest) : NULL;
    if (!digits || strspn(digits, "0123456789abcdefABCDEF") != SECRET_DIGITS ||
        digits[SECRET_DIGITS] || strtok_r(NULL, BLANKS, &rest))
        return cc_fail(CCOMM_ERR_INVALID,
                       "%s is not one line of \"" FORMAT_NAME " " FORMAT_VERSION
                       "\" and %d hexadecimal digits (copy it again, or remove it)",
                       file->path, SECRET_DIGITS);
    for (size_t i = 0; i < CC_KEY_BYTES; i++) {
        char pair[] = {digits[2 * i], digits[2 * i + 1], '\0'};
        file->secret[i] = (unsigned char)strtoul(pair, NULL, 16);
    }
    return CCOMM_OK;
}

static ccomm_status_t read_secret(int fd, cc_token_file_t *file)
{
    struct stat about;
    if (fstat(fd, &about) != 0)
        return cc_fail_errno("%s cannot be read", file->path);
    ccomm_status_t status = check_private(file->path, &about);
    if (status != CCOMM_OK)
        return status;
    char text[256] = "";
    if (read(fd, text, sizeof text - 1) < 0)
        return cc_fail_errno("%s cannot be read", file->path);
    return parse_token_file(text, file);
}

/* A file that may not be opened usually belongs to another user, which has a remedy of its own. */
static ccomm_status_t explain_unopened(const char *path)
{
    int error = errno;
    struct stat about;
    if (error == EACCES && stat(path, &about) == 0 && check_private(path, &about) != CCOMM_OK)
        return CCOMM_ERR_INVALID;
    errno = error;
    return cc_fail_errno("%s cannot be read", path);
}

ccomm_status_t cc_token_file_load(cc_token_file_t *file)
{
    if (file->loaded)
        return CCOMM_OK;
    if (!file->path[0])
        return cc_fail(CCOMM_ERR_INVALID,
                       "HOME is unset or too long, so there is no ~/" CC_TOKEN_FILE_NAME);

    /* Without O_NONBLOCK, a named pipe at this path would block the thread for ever. */
    const int flags = O_RDONLY | O_NONBLOCK | O_CLOEXEC;
    int fd = open(file->path, flags);
    if (fd < 0 && errno == ENOENT) {
        ccomm_status_t status = create_token_file(file);
        if (status != CCOMM_OK)
            return status;
        fd = open(file->path, flags);
    }
    if (fd < 0)
        return explain_unopened(file->path);
    ccomm_status_t status = read_secret(fd, file);
    close(fd);
    file->loaded = status == CCOMM_OK;
    return status;
}

/* The address and its key. */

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

/*
 * Returns whether the root is given by a host name, which hosts may resolve differently. A host
 * often resolves its own name to loopback, or to another address than its peers do.
 */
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

/* Listens at the first of the addresses that this host has. It may lack IPv6, for example. */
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

enum {
    /* These ports are below those that Linux gives to outgoing connections. */
    SLURM_FIRST_PORT = 20000,
    SLURM_PORT_RANGES = 1000,
};

/* A launcher is a program that starts ranks, and describes the job in environment variables. */
typedef struct launcher {
    const char *name;
    const char *rank;
    const char *size;
    const char *local_rank;
    const char *job[5]; /* Together, these variables tell one job or restart from another. */
    ccomm_status_t (*find_root)(cc_rendezvous_address_t *root_address);
} launcher_t;

static ccomm_status_t fail_unset(const char *name)
{
    return cc_fail(CCOMM_ERR_INVALID,
                   "%s is not set, so the ranks cannot find each other: set it, or set "
                   "CCOMM_ADDRESS to host:port on rank 0's host",
                   name);
}

static ccomm_status_t read_integer(const char *name, int64_t minimum, int64_t maximum,
                                   int64_t *value)
{
    const char *text = cc_getenv(name);
    return text ? cc_parse_integer(name, text, minimum, maximum, value) : fail_unset(name);
}

static ccomm_status_t torchrun_root(cc_rendezvous_address_t *root_address)
{
    const char *host = cc_getenv("MASTER_ADDR");
    if (!host)
        return fail_unset("MASTER_ADDR");
    int64_t port;
    ccomm_status_t status =
        cc_parse_text("MASTER_ADDR", host, root_address->host, sizeof root_address->host);
    if (status == CCOMM_OK)
        status = read_integer("MASTER_PORT", 1, UINT16_MAX, &port);
    if (status != CCOMM_OK)
        return status;

    size_t length = strlen(root_address->host);
    if (length > 2 && root_address->host[0] == '[' && root_address->host[length - 1] == ']') {
        memmove(root_address->host, root_address->host + 1, length - 2);
        root_address->host[length - 2] = '\0';
    }
    /* torchrun's own store listens at MASTER_PORT, so the root uses the ports next to it. */
    root_address->first_port =
        (uint16_t)(port + CC_PORT_RANGE <= UINT16_MAX ? port + 1 : port - CC_PORT_RANGE);
    root_address->port_count = CC_PORT_RANGE;
    return CCOMM_OK;
}

static ccomm_status_t open_mpi_root(cc_rendezvous_address_t *root_address)
{
    int64_t size;
    int64_t local_size;
    ccomm_status_t status = read_integer("OMPI_COMM_WORLD_SIZE", 1, CCOMM_MAX_RANKS, &size);
    if (status == CCOMM_OK)
        status = read_integer("OMPI_COMM_WORLD_LOCAL_SIZE", 1, size, &local_size);
    if (status != CCOMM_OK)
        return status;
    if (local_size != size)
        return cc_fail(CCOMM_ERR_INVALID,
                       "this Open MPI job spans several hosts, and Open MPI does not say where "
                       "rank 0 is: run `mpirun -x CCOMM_ADDRESS=host:port` with rank 0's host, or "
                       "give the config an all_gather that calls MPI_Allgather");
    if (!cc_getenv("PMIX_NAMESPACE") && !cc_getenv("OMPI_MCA_ess_base_jobid"))
        return fail_unset("PMIX_NAMESPACE");
    root_address->addresses[0] = cc_address_local(cc_rendezvous_address_digest(root_address));
    root_address->address_count = 1;
    root_address->port_count = 1;
    return CCOMM_OK;
}

bool cc_first_slurm_host(const char *list, char host[CC_HOST_BYTES])
{
    size_t used = 0;
    for (list += strspn(list, " \t"); *list && !strchr(", \t\r\n", *list);) {
        const char *part = list;
        size_t length = strcspn(list, "[], \t\r\n");
        list += length;
        if (*part == '[') {
            length = strspn(++part, "0123456789");
            list = part + strspn(part, "0123456789,-");
            if (*list++ != ']')
                return false;
        }
        if (length == 0 || length >= CC_HOST_BYTES - used)
            return false;
        memcpy(host + used, part, length);
        used += length;
    }
    host[used] = '\0';
    return used > 0;
}

static ccomm_status_t slurm_root(cc_rendezvous_address_t *root_address)
{
    int64_t job;
    int64_t step = 0;
    const char *list = cc_getenv("SLURM_STEP_NODELIST");
    if (!list)
        return fail_unset("SLURM_STEP_NODELIST");
    if (!cc_first_slurm_host(list, root_address->host))
        return cc_fail(CCOMM_ERR_INVALID,
                       "SLURM_STEP_NODELIST is \"%s\": give a node list, such as gpu[07-09],cpu3",
                       list);
    ccomm_status_t status = read_integer("SLURM_JOB_ID", 0, UINT32_MAX, &job);
    if (status == CCOMM_OK && cc_getenv("SLURM_STEP_ID"))
        status = read_integer("SLURM_STEP_ID", INT32_MIN, UINT32_MAX, &step);
    if (status != CCOMM_OK)
        return status;
    uint64_t range = (uint64_t)(job * 37 + step) % SLURM_PORT_RANGES;
    root_address->first_port = (uint16_t)(SLURM_FIRST_PORT + range * CC_PORT_RANGE);
    root_address->port_count = CC_PORT_RANGE;
    return CCOMM_OK;
}

/*
 * The innermost launcher comes first: srun may start mpirun, and either may start torchrun.
 *
 * No job variable can serve as a secret. Open MPI's key for its transports is random, but it is
 * handed to the network's libraries, and PSM shows it in the name of a file in /dev/shm.
 */
static const launcher_t launchers[] = {
    {"torchrun",
     "RANK",
     "WORLD_SIZE",
     "LOCAL_RANK",
     {"TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT", "MASTER_PORT"},
     torchrun_root},
    {"Open MPI",
     "OMPI_COMM_WORLD_RANK",
     "OMPI_COMM_WORLD_SIZE",
     "OMPI_COMM_WORLD_LOCAL_RANK",
     {"PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "OMPI_MCA_orte_precondition_transports"},
     open_mpi_root},
    /* A batch script has SLURM_NTASKS too, but is one process. Only srun sets the step's count. */
    {"Slurm",
     "SLURM_PROCID",
     "SLURM_STEP_NUM_TASKS",
     "SLURM_LOCALID",
     {"SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT"},
     slurm_root},
};

static const launcher_t *find_launcher(void)
{
    for (size_t i = 0; i < sizeof launchers / sizeof *launchers; i++)
        if (cc_getenv(launchers[i].rank) && cc_getenv(launchers[i].size))
            return &launchers[i];
    return NULL;
}

/* Without this check, each process of such a job would quietly run alone. */
static ccomm_status_t check_no_size_lacks_its_rank(void)
{
    for (size_t i = 0; i < sizeof launchers / sizeof *launchers; i++)
        if (cc_getenv(launchers[i].size))
            return cc_fail(CCOMM_ERR_INVALID, "%s is set and %s is not: set both, or neither",
                           launchers[i].size, launchers[i].rank);
    return CCOMM_OK;
}

static ccomm_status_t read_launcher(const launcher_t *launcher, ccomm_launcher_info_t *info)
{
    int64_t size;
    int64_t rank;
    int64_t local_rank = 0;
    ccomm_status_t status = read_integer(launcher->size, 1, CCOMM_MAX_RANKS, &size);
    if (status == CCOMM_OK)
        status = read_integer(launcher->rank, 0, size - 1, &rank);
    if (status == CCOMM_OK && cc_getenv(launcher->local_rank))
        status = read_integer(launcher->local_rank, 0, CCOMM_MAX_RANKS - 1, &local_rank);
    if (status != CCOMM_OK)
        return status;
    info->name = launcher->name;
    info->rank = (int)rank;
    info->size = (int)size;
    info->local_rank = (int)local_rank;
    return CCOMM_OK;
}

ccomm_status_t ccomm_launcher_info(ccomm_launcher_info_t *info)
{
    ccomm_launcher_info_t full = {.size = 1};
    const launcher_t *launcher = find_launcher();
    ccomm_status_t status =
        launcher ? read_launcher(launcher, &full) : check_no_size_lacks_its_rank();
    if (status != CCOMM_OK)
        return status;
    return cc_sized_write("ccomm_launcher_info_t", &full, sizeof full, info);
}

bool cc_launcher_has_local_rank(void)
{
    const launcher_t *launcher = find_launcher();
    return launcher && cc_getenv(launcher->local_rank);
}

void cc_launcher_mix_job(cc_rendezvous_address_t *root_address)
{
    const launcher_t *launcher = find_launcher();
    for (size_t i = 0; launcher && launcher->job[i]; i++) {
        const char *text = cc_getenv(launcher->job[i]);
        cc_rendezvous_address_mix_key(root_address, text ? text : "");
    }
}

ccomm_status_t cc_launcher_find_root(cc_rendezvous_address_t *root_address)
{
    const launcher_t *launcher = find_launcher();
    if (!launcher)
        return cc_fail(CCOMM_ERR_INVALID,
                       "the ranks have nowhere to meet: give the config an id, an address or an "
                       "all_gather, set CCOMM_ADDRESS, or use torchrun, mpirun or srun");
    return launcher->find_root(root_address);
}
