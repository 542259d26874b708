#include "parse.h"

#include <ccomm/status.h>

#include <arpa/inet.h>
#include <errno.h>
#include <inttypes.h>
#include <pwd.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define SPACES " \t\r\n\v\f"
#define SECOND UINT64_C(1000000000)

enum {
    /* Messages quote no more of a refused value, so that the remedy after it is never cut off. */
    LONGEST_QUOTED = 280,
    REMEDY_BYTES = 256,
    ACCOUNT_BYTES = 4096,
};

/* Part of a text, which need not end in a null character. */
typedef struct span {
    const char *start;
    const char *end;
} span_t;

typedef struct unit {
    const char *spellings;
    uint64_t scale;
} unit_t;

/* These stand in for <ctype.h>, which heeds the locale: in Turkish, I is not the capital of i. */
static bool is_digit(char c)
{
    return c >= '0' && c <= '9';
}

static int lower_case(char c)
{
    return c >= 'A' && c <= 'Z' ? c - 'A' + 'a' : c;
}

static bool is_one_of(char c, const char *characters)
{
    return c != '\0' && strchr(characters, c);
}

static size_t length_of(span_t span)
{
    return (size_t)(span.end - span.start);
}

static span_t without_spaces(span_t span)
{
    while (span.start < span.end && is_one_of(span.start[0], SPACES))
        span.start++;
    while (span.start < span.end && is_one_of(span.end[-1], SPACES))
        span.end--;
    return span;
}

static span_t value_of(const char *text)
{
    span_t span = without_spaces((span_t){text, text + strlen(text)});
    if (length_of(span) >= 2 && is_one_of(span.start[0], "\"'") && span.end[-1] == span.start[0])
        return without_spaces((span_t){span.start + 1, span.end - 1});
    return span;
}

/* Removes and returns what precedes the first of the separators, which stays. */
static span_t take_until(span_t *rest, const char *separators)
{
    const char *start = rest->start;
    while (rest->start < rest->end && !is_one_of(rest->start[0], separators))
        rest->start++;
    return (span_t){start, rest->start};
}

/* Removes the first character if it is one of these, and tells whether it was. */
static bool take_one_of(span_t *rest, const char *characters)
{
    bool found = rest->start < rest->end && is_one_of(rest->start[0], characters);
    rest->start += found;
    return found;
}

static bool copy_span(span_t span, char *copy, size_t capacity)
{
    if (length_of(span) >= capacity)
        return false;
    memcpy(copy, span.start, length_of(span));
    copy[length_of(span)] = '\0';
    return true;
}

__attribute__((format(printf, 3, 4))) static void describe(const char *name, const char *text,
                                                           const char *format, ...)
{
    char remedy[REMEDY_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(remedy, sizeof remedy, format, arguments);
    va_end(arguments);
    span_t value = value_of(text);
    int length = length_of(value) < LONGEST_QUOTED ? (int)length_of(value) : LONGEST_QUOTED;
    ccomm_set_last_error("%s is \"%.*s\": %s", name, length, value.start, remedy);
}

/* A macro, so that analysers see which status comes back. */
#define refuse(...) (describe(__VA_ARGS__), CCOMM_ERR_INVALID)

static const char *(*unset_variable_handler)(const char *name);

void cc_set_unset_variable_handler(const char *(*handler)(const char *name))
{
    unset_variable_handler = handler;
}

const char *cc_getenv(const char *name)
{
    const char *text = getenv(name);
    if (text && length_of(value_of(text)) > 0)
        return text;
    return unset_variable_handler ? unset_variable_handler(name) : NULL;
}

static bool is_word(span_t typed, span_t word)
{
    if (length_of(typed) != length_of(word))
        return false;
    for (size_t i = 0; i < length_of(word); i++)
        if (lower_case(typed.start[i]) != lower_case(word.start[i]) &&
            !(typed.start[i] == '_' && word.start[i] == '-' && i > 0))
            return false;
    return true;
}

static bool is_any_word(span_t typed, const char *spellings)
{
    span_t rest = {spellings, spellings + strlen(spellings)};
    do {
        if (is_word(typed, take_until(&rest, "|")))
            return true;
    } while (take_one_of(&rest, "|"));
    return false;
}

bool cc_spells(const char *text, const char *spellings)
{
    return is_any_word(value_of(text), spellings);
}

ccomm_status_t cc_parse_choice(const char *name, const char *text, const char *const *choices,
                               int *index)
{
    char listed[REMEDY_BYTES] = "";
    for (int i = 0; choices[i]; i++) {
        if (cc_spells(text, choices[i])) {
            *index = i;
            return CCOMM_OK;
        }
        size_t used = strlen(listed);
        snprintf(listed + used, sizeof listed - used, "%s%.*s", i ? ", " : "",
                 (int)strcspn(choices[i], "|"), choices[i]);
    }
    return refuse(name, text, "give one of %s", listed);
}

ccomm_status_t cc_parse_flag(const char *name, const char *text, bool *value)
{
    if (!cc_spells(text, CC_NO_SPELLINGS "|" CC_YES_SPELLINGS))
        return refuse(name, text, "give 0 or 1");
    *value = cc_spells(text, CC_YES_SPELLINGS);
    return CCOMM_OK;
}

/*
 * Whether a number is written as in 1,024 or 0,5 or 1 000, or as in 1.500. The last is 1500 in much
 * of the world, and those who mean 1.5 seldom add the zeros. Either guess could be wrong by a
 * factor of 1000.
 */
static bool has_separator(span_t number)
{
    const char *next = number.start;
    while (next < number.end && is_digit(*next))
        next++;
    size_t leading = (size_t)(next - number.start);
    if (leading == 0 || next == number.end)
        return false;
    char mark = *next++;
    size_t trailing = 0;
    while (next + trailing < number.end && is_digit(next[trailing]))
        trailing++;
    if (mark == '.')
        return leading <= 3 && number.start[0] != '0' && trailing == 3 && next[2] == '0';
    return is_one_of(mark, ",'_ ") && trailing > 0;
}

static const char *hint_on_separators(const char *text)
{
    return has_separator(value_of(text)) ? "; a separator could mean thousands or decimals, so "
                                           "leave it out, or give other than three decimals"
                                         : "";
}

static bool read_integer(span_t span, int64_t minimum, int64_t maximum, int64_t *value)
{
    char digits[64];
    if (!copy_span(span, digits, sizeof digits))
        return false;
    char *end;
    errno = 0;
    bool hexadecimal = digits[0] == '0' && lower_case(digits[1]) == 'x';
    long long parsed = strtoll(digits, &end, hexadecimal ? 16 : 10);
    if (errno || end == digits || *end || parsed < minimum || parsed > maximum)
        return false;
    *value = parsed;
    return true;
}

ccomm_status_t cc_parse_integer(const char *name, const char *text, int64_t minimum,
                                int64_t maximum, int64_t *value)
{
    if (!read_integer(value_of(text), minimum, maximum, value))
        return refuse(name, text, "give a whole number from %" PRId64 " to %" PRId64 "%s", minimum,
                      maximum, has_separator(value_of(text)) ? ", without separators" : "");
    return CCOMM_OK;
}

static uint64_t greatest_common_divisor(uint64_t a, uint64_t b)
{
    return b == 0 ? a : greatest_common_divisor(b, a % b);
}

/*
 * Reads a decimal number and a unit that together make a whole count. strtod() would heed the
 * locale.
 */
static bool read_scaled(span_t rest, const unit_t *units, uint64_t *value)
{
    uint64_t digits = 0;
    uint64_t divisor = 1;
    bool any_digit = false;
    bool in_fraction = false;

    take_one_of(&rest, "+");
    if (has_separator(rest))
        return false;
    for (; rest.start < rest.end; rest.start++) {
        char next = rest.start[0];
        if (next == '.' && !in_fraction) {
            in_fraction = true;
            continue;
        }
        if (!is_digit(next))
            break;
        any_digit = true;
        if (__builtin_mul_overflow(digits, 10, &digits) ||
            __builtin_add_overflow(digits, (uint64_t)(next - '0'), &digits) ||
            (in_fraction && __builtin_mul_overflow(divisor, 10, &divisor)))
            return false;
    }
    while (units->spellings && !is_any_word(without_spaces(rest), units->spellings))
        units++;
    if (!any_digit || !units->spellings)
        return false;

    /*
     * The common factor is cancelled first, or a long fraction would overflow although its value
     * fits.
     */
    uint64_t common = greatest_common_divisor(units->scale, divisor);
    divisor /= common;
    if (digits % divisor != 0 ||
        __builtin_mul_overflow(digits / divisor, units->scale / common, &digits))
        return false;
    *value = digits;
    return true;
}

ccomm_status_t cc_parse_size(const char *name, const char *text, uint64_t *bytes)
{
    static const unit_t units[] = {
        {"|b|byte|bytes", 1},
        {"k|kb|ki|kib", UINT64_C(1) << 10},
        {"m|mb|mi|mib", UINT64_C(1) << 20},
        {"g|gb|gi|gib", UINT64_C(1) << 30},
        {"t|tb|ti|tib", UINT64_C(1) << 40},
        {NULL, 0},
    };
    if (!read_scaled(value_of(text), units, bytes))
        return refuse(name, text, "give a whole number of bytes, such as 4096, 64K or 1.5MiB%s",
                      hint_on_separators(text));
    return CCOMM_OK;
}

ccomm_status_t cc_parse_duration(const char *name, const char *text, uint64_t *nanoseconds)
{
    static const unit_t units[] = {
        {"ns|nsec|nanosecond|nanoseconds", 1},
        {"us|\xc2\xb5s|\xce\xbcs|usec|microsecond|microseconds", SECOND / 1000000},
        {"ms|msec|millisecond|milliseconds", SECOND / 1000},
        {"|s|sec|secs|second|seconds", SECOND},
        {"m|min|mins|minute|minutes", 60 * SECOND},
        {"h|hr|hrs|hour|hours", 3600 * SECOND},
        {"d|day|days", 86400 * SECOND},
        {NULL, 0},
    };
    if (cc_spells(text, "never|forever|inf|infinite|infinity|unlimited"))
        *nanoseconds = CCOMM_NEVER;
    else if (!read_scaled(value_of(text), units, nanoseconds))
        return refuse(name, text, "give a duration, such as 500ms, 30s, 2min or never%s",
                      hint_on_separators(text));
    return CCOMM_OK;
}

/* It does not quote the value, which may be a secret. */
static ccomm_status_t refuse_length(const char *name, size_t length, size_t capacity)
{
    ccomm_set_last_error("%s has %zu characters: give at most %zu", name, length, capacity - 1);
    return CCOMM_ERR_INVALID;
}

ccomm_status_t cc_parse_text(const char *name, const char *text, char *value, size_t capacity)
{
    span_t span = value_of(text);
    return copy_span(span, value, capacity) ? CCOMM_OK
                                            : refuse_length(name, length_of(span), capacity);
}

ccomm_status_t cc_parse_subnet(const char *name, const char *text, cc_subnet_t *subnet)
{
    enum {
        V4_OFFSET = 12,
        V6_BITS = 128,
    };
    span_t rest = value_of(text);
    if (length_of(rest) == 0) {
        *subnet = (cc_subnet_t){0};
        return CCOMM_OK;
    }
    char host[INET6_ADDRSTRLEN];
    char length[8];
    cc_subnet_t parsed = {.address = {[V4_OFFSET - 2] = 0xff, 0xff}};
    bool fits = copy_span(without_spaces(take_until(&rest, "/")), host, sizeof host);
    bool is_v4 = fits && inet_pton(AF_INET, host, parsed.address + V4_OFFSET) == 1;
    int implied_bits = is_v4 ? 8 * V4_OFFSET : 0;
    int64_t bits = V6_BITS - implied_bits;
    if (!(is_v4 || (fits && inet_pton(AF_INET6, host, parsed.address) == 1)) ||
        (take_one_of(&rest, "/") && (!copy_span(rest, length, sizeof length) ||
                                     cc_parse_integer(name, length, 0, bits, &bits) != CCOMM_OK)))
        return refuse(name, text, "give a subnet such as 192.0.2.0/24 or 2001:db8::/32");
    parsed.bits = implied_bits + (int)bits;
    *subnet = parsed;
    return CCOMM_OK;
}

bool cc_subnet_has(const cc_subnet_t *subnet, const unsigned char address[16])
{
    for (int bit = 0; bit < subnet->bits; bit++)
        if ((subnet->address[bit / 8] ^ address[bit / 8]) & 0x80 >> bit % 8)
            return false;
    return true;
}

/*
 * An empty `user` means the current one. The result may point into `storage`, and is null if that
 * user has no home folder.
 */
static const char *find_home(span_t user, char storage[ACCOUNT_BYTES])
{
    const char *home = getenv("HOME");
    if (length_of(user) == 0 && home && home[0])
        return home;
    char login[256];
    struct passwd account;
    struct passwd *found = NULL;
    if (length_of(user) == 0)
        getpwuid_r(geteuid(), &account, storage, ACCOUNT_BYTES, &found);
    else if (copy_span(user, login, sizeof login))
        getpwnam_r(login, &account, storage, ACCOUNT_BYTES, &found);
    return found ? found->pw_dir : NULL;
}

static bool names_a_variable(const char *text)
{
    for (const char *dollar = text; (dollar = strchr(dollar, '$')); dollar++)
        if (is_one_of(dollar[1], "{(_") || (dollar[1] >= 'A' && dollar[1] <= 'Z'))
            return true;
    return false;
}

ccomm_status_t cc_parse_path(const char *name, const char *text, char *value, size_t capacity)
{
    if (names_a_variable(text))
        return refuse(name, text, "no shell has expanded its variable, so give the path in full");
    char storage[ACCOUNT_BYTES];
    span_t rest = value_of(text);
    /* Someone who types "none" or "off" wants no folder, and not a folder of that name. */
    if (is_any_word(rest, "none|" CC_NO_SPELLINGS))
        rest.start = rest.end;
    const char *home = take_one_of(&rest, "~") ? find_home(take_until(&rest, "/"), storage) : "";
    if (!home)
        return refuse(name, text, "that home folder is unknown, so give the path in full");
    size_t length = strlen(home) + length_of(rest);
    if (length >= capacity)
        return refuse_length(name, length, capacity);
    snprintf(value, capacity, "%s%.*s", home, (int)length_of(rest), rest.start);
    return CCOMM_OK;
}

/* Reads [:port[:rail[:plane]]], of which any may be empty. NCCL takes -1 for "not given" too. */
static bool read_port(span_t rest, int *port)
{
    int64_t fields[3] = {-1, -1, -1};
    for (int i = 0; i < 3 && take_one_of(&rest, ":"); i++) {
        span_t field = take_until(&rest, ":");
        if (length_of(field) > 0 && !read_integer(field, -1, i ? INT32_MAX : UINT8_MAX, &fields[i]))
            return false;
    }
    *port = fields[0] < 0 ? 0 : (int)fields[0];
    return length_of(rest) == 0 && fields[0] != 0;
}

/* Says what is wrong with the entry, or gives null. */
static const char *add_entry(span_t entry, cc_name_list_t *list)
{
    /* The list's ^ and = may be repeated on each entry, as in ^docker,^lo. */
    if (list->excludes)
        take_one_of(&entry, "^");
    if (list->exact)
        take_one_of(&entry, "=");
    if (list->count == CC_MAX_LISTED)
        return "give at most 64 names, or a prefix that they share";

    cc_listed_t *listed = &list->entries[list->count++];
    if (!copy_span(take_until(&entry, list->syntax == CC_NIC_LIST ? ":" : ""), listed->name,
                   sizeof listed->name) ||
        !listed->name[0])
        return "give names of 1 to 63 characters";
    if (strpbrk(listed->name, "^="))
        return "put ^, = or ^= at the start, where it applies to the whole list";
    if (strpbrk(listed->name, "*?[]{};|/\"'$#"))
        return "give plain names or prefixes, with commas between them and no wildcards";
    return read_port(entry, &listed->port) ? NULL : "give a port from 1 to 255, as in mlx5_0:1";
}

ccomm_status_t cc_parse_name_list(const char *name, const char *text, cc_list_syntax_t syntax,
                                  cc_name_list_t *list)
{
    span_t rest = value_of(text);
    bool is_blank = length_of(rest) == 0;
    cc_name_list_t parsed = {.syntax = syntax, .excludes = take_one_of(&rest, "^")};
    parsed.exact = take_one_of(&rest, "=");
    do {
        span_t entry = take_until(&rest, "," SPACES);
        const char *problem = length_of(entry) > 0 ? add_entry(entry, &parsed) : NULL;
        if (problem)
            return refuse(name, text, "%s", problem);
    } while (take_one_of(&rest, "," SPACES));
    if (parsed.count == 0 && !is_blank)
        return refuse(name, text, "give at least one name");
    *list = parsed;
    return CCOMM_OK;
}

cc_match_t cc_name_list_match_entry(const cc_name_list_t *list, int entry, const char *name,
                                    int port)
{
    const cc_listed_t *listed = &list->entries[entry];
    if (port != 0 && listed->port != 0 && port != listed->port)
        return CC_NO_MATCH;
    size_t length = 0;
    for (; listed->name[length]; length++)
        if (list->syntax == CC_NIC_LIST
                ? listed->name[length] != name[length]
                : lower_case(listed->name[length]) != lower_case(name[length]))
            return CC_NO_MATCH;
    if (name[length] == '\0')
        return CC_MATCH_EXACT;
    if (list->exact)
        return CC_NO_MATCH;
    return length > 0 && is_digit(name[length - 1]) && is_digit(name[length])
               ? CC_MATCH_INSIDE_NUMBER
               : CC_MATCH_PREFIX;
}

cc_match_t cc_name_list_match(const cc_name_list_t *list, const char *name, int port)
{
    cc_match_t best = CC_NO_MATCH;
    for (int entry = 0; entry < list->count; entry++) {
        /* Excluding one port leaves the device's others. */
        if (list->excludes && port == 0 && list->entries[entry].port != 0)
            continue;
        cc_match_t match = cc_name_list_match_entry(list, entry, name, port);
        best = match > best ? match : best;
    }
    if (list->excludes || list->count == 0)
        return best == CC_NO_MATCH ? CC_MATCH_PREFIX : CC_NO_MATCH;
    return best;
}
