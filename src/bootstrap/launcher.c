#include "bootstrap/launcher.h"

#include <stdlib.h>
#include <string.h>

#include "base/parse.h"
#include "base/sized.h"
#include "base/status.h"

enum {
    /* Below the ports that Linux gives to outgoing connections. */
    SLURM_FIRST_PORT = 20000,
    SLURM_PORT_RANGES = 1000,
};

typedef struct launcher {
    const char *name;
    const char *rank;
    const char *size;
    const char *local_rank;
    const char *job[5]; /* Together these tell one job, or one restart, from another. */
    ccomm_status_t (*find_root)(cc_rendezvous_address_t *root_address);
} launcher_t;

/* Null if it is unset or blank. */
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
    /* torchrun's own store listens at MASTER_PORT. */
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
 * Innermost first: srun may start mpirun, and either may start torchrun.
 *
 * No job variable can serve as a secret. Open MPI's key for its transports is random, but it is
 * handed to the network's libraries, of which PSM shows it in the name of a file in /dev/shm.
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

/* Otherwise each process of a job would quietly run alone. */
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
