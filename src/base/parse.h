/*
 * The one parser of settings and flags. It takes values as people type them: case, surrounding
 * spaces and one pair of quotes, which env files leave in place, never matter. Nor does the locale.
 * `name` is the setting or flag, for the error text. A refused value leaves the output alone.
 *
 * The libraries above the core compile in a hidden copy, so this uses the public API alone.
 */
#ifndef CC_BASE_PARSE_H
#define CC_BASE_PARSE_H

#include <ccomm/types.h>

/* Gives an environment variable, or null if it is unset, blank, or a pair of empty quotes. */
const char *cc_getenv(const char *name);

/*
 * Lets a library that holds its own copy of ccomm supply values for the variables that are unset.
 * Call it from a constructor. The handler gives null, or a text that stays valid.
 */
void cc_set_unset_variable_handler(const char *(*handler)(const char *name));

/* Whether the text is one of the words in `spellings`, such as "warn|warning". */
bool cc_spells(const char *text, const char *spellings);

#define CC_YES_SPELLINGS "1|true|on|yes|y|enable|enabled"
#define CC_NO_SPELLINGS "0|false|off|no|n|disable|disabled"
#define CC_SILENT_SPELLINGS "off|none|quiet|silent|" CC_NO_SPELLINGS

ccomm_status_t cc_parse_flag(const char *name, const char *text, bool *value);

/* Decimal, or hexadecimal after 0x. */
ccomm_status_t cc_parse_integer(const char *name, const char *text, int64_t minimum,
                                int64_t maximum, int64_t *value);

/* "19", "64k", "64 KiB", "1.5MB". Every unit is a power of 1024. */
ccomm_status_t cc_parse_size(const char *name, const char *text, uint64_t *bytes);

/* "500ms", "1.5 s", "2min", "never". A bare number is seconds. */
ccomm_status_t cc_parse_duration(const char *name, const char *text, uint64_t *nanoseconds);

/*
 * Gives the index in `choices`, which ends with a null pointer. Each is as for cc_spells(), and an
 * error lists its first spelling. A hyphen in a choice may also be typed as an underscore.
 */
ccomm_status_t cc_parse_choice(const char *name, const char *text, const char *const *choices,
                               int *index);

/* Copies the text without its surrounding spaces and quotes. */
ccomm_status_t cc_parse_text(const char *name, const char *text, char *value, size_t capacity);

/* The same, and expands a leading ~ or ~user, which only a shell would have done. */
ccomm_status_t cc_parse_path(const char *name, const char *text, char *value, size_t capacity);

/* An IPv4 subnet is held as its mapping into IPv6. With 0 bits it has every address. */
typedef struct cc_subnet {
    unsigned char address[16];
    int bits;
} cc_subnet_t;

/* "192.0.2.0/24", "2001:db8::/32", one address, or a blank for all. */
ccomm_status_t cc_parse_subnet(const char *name, const char *text, cc_subnet_t *subnet);

bool cc_subnet_has(const cc_subnet_t *subnet, const unsigned char address[16]);

enum {
    CC_MAX_LISTED = 64,
    CC_LISTED_NAME_BYTES = 64, /* The longest name of an RDMA device. */
};

typedef struct cc_listed {
    char name[CC_LISTED_NAME_BYTES];
    int port; /* 0 stands for every port. */
} cc_listed_t;

typedef enum cc_list_syntax {
    /* As NCCL_SOCKET_IFNAME. A colon is part of a name, as in the alias eth0:1. */
    CC_INTERFACE_LIST,
    /*
     * As NCCL_IB_HCA: each entry is name[:port[:rail[:plane]]], of which the last two are dropped.
     * Case matters here, since Linux names some hosts' NICs both rocep... and roceP....
     */
    CC_NIC_LIST,
} cc_list_syntax_t;

/* Network interfaces or NICs. An empty list allows them all. */
typedef struct cc_name_list {
    cc_list_syntax_t syntax;
    bool excludes; /* It began with ^. */
    bool exact;    /* It began with = or ^=, so its entries are not prefixes. */
    int count;
    cc_listed_t entries[CC_MAX_LISTED];
} cc_name_list_t;

/* Reads NCCL's syntax, [^][=]name,name... Spaces separate names too. */
ccomm_status_t cc_parse_name_list(const char *name, const char *text, cc_list_syntax_t syntax,
                                  cc_name_list_t *list);

/* How well a name fits an entry, from worst to best. NCCL treats all but the first alike. */
typedef enum cc_match {
    CC_NO_MATCH,
    CC_MATCH_INSIDE_NUMBER, /* As mlx5_1 is a prefix of mlx5_10. */
    CC_MATCH_PREFIX,
    CC_MATCH_EXACT,
} cc_match_t;

/* How one entry fits a name, whether the list includes or excludes it. Port 0 asks about any. */
cc_match_t cc_name_list_match_entry(const cc_name_list_t *list, int entry, const char *name,
                                    int port);

/*
 * The best fit of any entry. An empty list, or one that excludes other names, gives
 * CC_MATCH_PREFIX. Port 0 asks whether any port of that name could be allowed.
 */
cc_match_t cc_name_list_match(const cc_name_list_t *list, const char *name, int port);

#endif
