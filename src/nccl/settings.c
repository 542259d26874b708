/* First the reader of nccl.conf, and then the table that maps NCCL_ variables to CCOMM_ ones. */
#include "settings.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "../base/parse.h"

#define BLANKS " \t"

enum {
    PATH_BYTES = 4096,
    LONGEST_ACK_TIMEOUT = 31,
    MOST_RETRIES = 7,
};

/* A line of an nccl.conf. The files are read once, and these are never freed. */
typedef struct assignment {
    struct assignment *next;
    const char *value;
    char name[];
} assignment_t;

static assignment_t *assignments;
static _Thread_local bool ignores_listed_nics;

static const char *find_assignment(const char *name)
{
    for (const assignment_t *each = assignments; each; each = each->next)
        if (strcmp(each->name, name) == 0)
            return each->value;
    return NULL;
}

/* As in a shell, a comment starts at a # that follows a blank and is not within quotes. */
static void cut_comment(char *value)
{
    char *rest = value + strspn(value, BLANKS);
    char *closing = *rest == '"' || *rest == '\'' ? strchr(rest + 1, *rest) : NULL;
    for (char *mark = closing ? closing : rest; (mark = strchr(mark, '#')); mark++)
        if (mark > value && strchr(BLANKS, mark[-1])) {
            *mark = '\0';
            return;
        }
}

/* As in NCCL, the first line for a name counts, and a line without `=` is passed over. */
static void read_line(char *line)
{
    static const char byte_order_mark[] = "\xef\xbb\xbf";
    static const char export[] = "export";
    line[strcspn(line, "\r\n")] = '\0';
    if (strncmp(line, byte_order_mark, strlen(byte_order_mark)) == 0)
        line += strlen(byte_order_mark);
    line += strspn(line, BLANKS);
    if (strcspn(line, BLANKS) == strlen(export) && strncmp(line, export, strlen(export)) == 0)
        line += strlen(export) + strspn(line + strlen(export), BLANKS);

    size_t name_length = strcspn(line, BLANKS "=");
    char *value = line + name_length + strspn(line + name_length, BLANKS);
    if (*line == '#' || *value++ != '=')
        return;
    line[name_length] = '\0';
    cut_comment(value);
    assignment_t *added =
        find_assignment(line) ? NULL : malloc(sizeof *added + name_length + strlen(value) + 2);
    if (!added)
        return;
    memcpy(added->name, line, name_length + 1);
    added->value = memcpy(added->name + name_length + 1, value, strlen(value) + 1);
    added->next = assignments;
    assignments = added;
}

static bool read_file(const char *path)
{
    FILE *file = fopen(path, "re");
    if (!file)
        return false;
    char *line = NULL;
    size_t capacity = 0;
    while (getline(&line, &capacity, file) >= 0)
        read_line(line);
    free(line);
    fclose(file);
    return true;
}

/* Reads the file that a variable names, or else the usual one, which need not exist. */
static void read_named_file(const char *variable, const char *usual)
{
    char path[PATH_BYTES];
    const char *named = secure_getenv(variable);
    if (!named || cc_spells(named, "")) {
        if (usual)
            read_file(usual);
        return;
    }
    const char *log = getenv("CCOMM_LOG");
    bool is_read = cc_parse_path(variable, named, path, sizeof path) == CCOMM_OK &&
                   (!path[0] || read_file(path));
    if (!is_read && !(log && cc_spells(log, CC_SILENT_SPELLINGS)))
        fprintf(stderr, "ccomm[%d] warning: %s is \"%s\", which cannot be read: correct it\n",
                (int)getpid(), variable, named);
}

static void read_files(void)
{
    char users[PATH_BYTES];
    const char *home = secure_getenv("HOME");
    if (home)
        snprintf(users, sizeof users, "%s/.nccl.conf", home);
    read_named_file("NCCL_CONF_FILE", home ? users : NULL);
    read_named_file("CCOMM_NCCL_SYSTEM_CONF", "/etc/nccl.conf");
}

/* As in NCCL, a variable that is set to nothing hides the files' value. */
const char *cc_nccl_setting(const char *name)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, read_files);
    const char *text = getenv(name);
    if (!text)
        text = find_assignment(name);
    return text && !cc_spells(text, "") ? text : NULL;
}

/* Each of these turns NCCL's value into ccomm's, or into null where it leaves ccomm's default. */

static const char *unless_automatic(const char *text)
{
    return cc_spells(text, "-1|-2") ? NULL : text;
}

static const char *relaxed_ordering(const char *text)
{
    return cc_spells(text, "2") ? NULL : text;
}

/*
 * Reads a number as leniently as NCCL does. ccomm's parser still checks any text that is passed on.
 */
static long long leading_number(const char *text)
{
    return strtoll(text + strspn(text, BLANKS "\"'"), NULL, 0);
}

/* NCCL accepts a count that the queue pair's three bits cannot hold, so this caps it. */
static const char *retries(const char *text)
{
    return leading_number(text) > MOST_RETRIES ? "7" : text;
}

/* NCCL takes 0, or more than 31, to mean for ever. ccomm's longest lasts for hours. */
static const char *ack_timeout(const char *text)
{
    return cc_spells(text, "0") || leading_number(text) > LONGEST_ACK_TIMEOUT ? "31" : text;
}

static const char *listed_nics(const char *text)
{
    return ignores_listed_nics ? "none" : text;
}

static const char *no_nics(void)
{
    const char *link = cc_nccl_setting("CCOMM_LINK");
    return link && cc_spells(link, "verbs|rdma") ? NULL : "none";
}

static const char *no_nics_if_on(const char *text)
{
    return cc_spells(text, CC_YES_SPELLINGS) ? no_nics() : NULL;
}

static const char *no_nics_if_socket(const char *text)
{
    return cc_spells(text, "socket") ? no_nics() : NULL;
}

static const char *off_if_on(const char *text)
{
    return cc_spells(text, CC_YES_SPELLINGS) ? "0" : NULL;
}

static const char *off_if_local(const char *text)
{
    return cc_spells(text, "loc|0") ? "0" : NULL;
}

static const char *log_level(const char *text)
{
    if (cc_spells(text, "info|abort"))
        return "info";
    return cc_spells(text, "trace") ? "debug" : NULL;
}

typedef struct equivalent {
    const char *native;
    const char *nccl;
    const char *(*translate)(const char *text); /* Null passes the value on as it is. */
} equivalent_t;

/* Of the rows for one CCOMM_ variable, the first that gives a value counts. */
static const equivalent_t equivalents[] = {
    {"CCOMM_COLL_GRAPH_MIXING", "NCCL_GRAPH_MIXING_SUPPORT", NULL},
    {"CCOMM_LOG", "NCCL_DEBUG", log_level},
    {"CCOMM_PEER_ACCESS", "NCCL_P2P_DISABLE", off_if_on},
    {"CCOMM_PEER_ACCESS", "NCCL_P2P_LEVEL", off_if_local},
    {"CCOMM_SOCKET_INTERFACE", "NCCL_SOCKET_IFNAME", NULL},
    {"CCOMM_VERBS_ACK_TIMEOUT", "NCCL_IB_TIMEOUT", ack_timeout},
    {"CCOMM_VERBS_ADAPTIVE_ROUTING", "NCCL_IB_ADAPTIVE_ROUTING", unless_automatic},
    {"CCOMM_VERBS_DEVICE", "NCCL_IB_DISABLE", no_nics_if_on},
    {"CCOMM_VERBS_DEVICE", "NCCL_NET", no_nics_if_socket},
    {"CCOMM_VERBS_DEVICE", "NCCL_IB_HCA", listed_nics},
    {"CCOMM_VERBS_GID_FAMILY", "NCCL_IB_ADDR_FAMILY", NULL},
    {"CCOMM_VERBS_GID_INDEX", "NCCL_IB_GID_INDEX", NULL},
    {"CCOMM_VERBS_GID_SUBNET", "NCCL_IB_ADDR_RANGE", NULL},
    {"CCOMM_VERBS_GPUDIRECT", "NCCL_NET_GDR_LEVEL", off_if_local},
    {"CCOMM_VERBS_PKEY_INDEX", "NCCL_IB_PKEY", NULL},
    {"CCOMM_VERBS_RELAXED_ORDERING", "NCCL_IB_PCI_RELAXED_ORDERING", relaxed_ordering},
    {"CCOMM_VERBS_RETRIES", "NCCL_IB_RETRY_CNT", retries},
    {"CCOMM_VERBS_ROCE_VERSION", "NCCL_IB_ROCE_VERSION_NUM", NULL},
    {"CCOMM_VERBS_SERVICE_LEVEL", "NCCL_IB_SL", unless_automatic},
    {"CCOMM_VERBS_TRAFFIC_CLASS", "NCCL_IB_TC", unless_automatic},
};

/* Gives a CCOMM_ variable's value, and the row that supplied it, if any did. */
static const char *look_up(const char *native, const equivalent_t **source)
{
    *source = NULL;
    const char *value = cc_nccl_setting(native);
    for (size_t i = 0; !value && i < sizeof equivalents / sizeof *equivalents; i++) {
        const equivalent_t *row = &equivalents[i];
        value = strcmp(row->native, native) == 0 ? cc_nccl_setting(row->nccl) : NULL;
        if (value && row->translate)
            value = row->translate(value);
        if (value)
            *source = row;
    }
    return value;
}

static const char *supply_default(const char *name)
{
    const equivalent_t *source;
    return look_up(name, &source);
}

__attribute__((constructor)) static void supply_defaults(void)
{
    cc_set_unset_variable_handler(supply_default);
}

static ccomm_status_t read_switch(const char *name, bool *value)
{
    const char *text = cc_nccl_setting(name);
    return text ? cc_parse_flag(name, text, value) : CCOMM_OK;
}

ccomm_status_t cc_nccl_check_settings(void)
{
    ccomm_status_t status = read_switch("NCCL_IB_DISABLE", &(bool){false});
    return status == CCOMM_OK ? read_switch("NCCL_P2P_DISABLE", &(bool){false}) : status;
}

ccomm_status_t cc_nccl_read_registration(cc_nccl_registration_t *settings)
{
    const char *wait = cc_nccl_setting("CCOMM_NCCL_REGISTER_WAIT");
    *settings = (cc_nccl_registration_t){.is_on = true};
    ccomm_status_t status = read_switch("NCCL_LOCAL_REGISTER", &settings->is_on);
    if (status == CCOMM_OK)
        status = read_switch("NCCL_LEGACY_CUDA_REGISTER", &settings->takes_legacy_memory);
    if (status == CCOMM_OK && wait && !cc_spells(wait, CC_NO_SPELLINGS))
        status = cc_parse_duration("CCOMM_NCCL_REGISTER_WAIT", wait, &settings->wait_ns);
    return status;
}

bool cc_nccl_lists_nics(void)
{
    const equivalent_t *source;
    look_up("CCOMM_VERBS_DEVICE", &source);
    return source && source->translate == listed_nics;
}

void cc_nccl_ignore_listed_nics(bool ignores)
{
    ignores_listed_nics = ignores;
}

void cc_nccl_rename_settings(const char *message, char *renamed, size_t capacity)
{
    static const char prefix[] = "CCOMM_";
    size_t used = 0;
    for (renamed[0] = '\0'; *message && used < capacity;) {
        /* Each round copies a word that may be a setting, or else the text up to the next. */
        bool is_setting = strncmp(message, prefix, strlen(prefix)) == 0;
        const char *next = is_setting ? message + strspn(message, "ABCDEFGHIJKLMNOPQRSTUVWXYZ_")
                                      : strstr(message, prefix);
        int length = (int)(next ? (size_t)(next - message) : strlen(message));
        const equivalent_t *source = NULL;
        if (is_setting) {
            char name[64];
            snprintf(name, sizeof name, "%.*s", length, message);
            look_up(name, &source);
        }
        used +=
            (size_t)(source ? snprintf(renamed + used, capacity - used, "%s", source->nccl)
                            : snprintf(renamed + used, capacity - used, "%.*s", length, message));
        message += length;
    }
}
