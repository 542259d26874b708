#include "base/parse.h"

#include <ctype.h>
#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/clock.h"
#include "base/status.h"

typedef struct unit {
    const char *spellings; /* Each is followed by a comma. */
    uint64_t scale;
} unit_t;

static const char *skip_spaces(const char *text)
{
    while (isspace((unsigned char)*text))
        text++;
    return text;
}

static size_t trimmed_length(const char *text)
{
    size_t length = strlen(text);
    while (length > 0 && isspace((unsigned char)text[length - 1]))
        length--;
    return length;
}

static bool spells(const char *text, const char *word, size_t length)
{
    text = skip_spaces(text);
    return trimmed_length(text) == length && strncasecmp(text, word, length) == 0;
}

static bool spells_any(const char *text, const char *spellings)
{
    for (const char *end; (end = strchr(spellings, ',')); spellings = end + 1)
        if (spells(text, spellings, (size_t)(end - spellings)))
            return true;
    return false;
}

static uint64_t greatest_common_divisor(uint64_t a, uint64_t b)
{
    return b == 0 ? a : greatest_common_divisor(b, a % b);
}

/* A decimal number and a unit that make a whole count. strtod() would heed the locale. */
static bool parse_scaled(const char *text, const unit_t *units, uint64_t *value)
{
    uint64_t digits = 0;
    uint64_t divisor = 1;
    bool any_digit = false;
    bool in_fraction = false;

    for (text = skip_spaces(text);; text++) {
        if (*text == '.' && !in_fraction) {
            in_fraction = true;
            continue;
        }
        if (!isdigit((unsigned char)*text))
            break;
        any_digit = true;
        if (__builtin_mul_overflow(digits, 10, &digits) ||
            __builtin_add_overflow(digits, (uint64_t)(*text - '0'), &digits) ||
            (in_fraction && __builtin_mul_overflow(divisor, 10, &divisor)))
            return false;
    }
    while (units->spellings && !spells_any(text, units->spellings))
        units++;
    if (!any_digit || !units->spellings)
        return false;

    /* Cancels first, or a long fraction would overflow although its value fits. */
    uint64_t common = greatest_common_divisor(units->scale, divisor);
    divisor /= common;
    if (digits % divisor != 0 ||
        __builtin_mul_overflow(digits / divisor, units->scale / common, &digits))
        return false;
    *value = digits;
    return true;
}

ccomm_status_t cc_parse_integer(const char *name, const char *text, int64_t minimum,
                                int64_t maximum, int64_t *value)
{
    char *end;
    const char *start = skip_spaces(text);
    errno = 0;
    long long parsed = strtoll(start, &end, strncasecmp(start, "0x", 2) == 0 ? 16 : 10);
    if (errno || end == start || *skip_spaces(end) || parsed < minimum || parsed > maximum)
        return cc_fail(CCOMM_ERR_INVALID,
                       "%s is \"%s\": give a whole number from %" PRId64 " to %" PRId64, name, text,
                       minimum, maximum);
    *value = parsed;
    return CCOMM_OK;
}

ccomm_status_t cc_parse_size(const char *name, const char *text, uint64_t *bytes)
{
    static const unit_t units[] = {
        {",b,byte,bytes,", 1},
        {"k,kb,ki,kib,", UINT64_C(1) << 10},
        {"m,mb,mi,mib,", UINT64_C(1) << 20},
        {"g,gb,gi,gib,", UINT64_C(1) << 30},
        {"t,tb,ti,tib,", UINT64_C(1) << 40},
        {NULL, 0},
    };
    if (!parse_scaled(text, units, bytes))
        return cc_fail(CCOMM_ERR_INVALID,
                       "%s is \"%s\": give a whole number of bytes, such as 4096, 64K or 1.5MiB",
                       name, text);
    return CCOMM_OK;
}

ccomm_status_t cc_parse_duration(const char *name, const char *text, uint64_t *nanoseconds)
{
    static const unit_t units[] = {
        {"ns,", 1},
        {"us,\xc2\xb5s,\xce\xbcs,usec,", CC_MICROSECOND},
        {"ms,msec,", CC_MILLISECOND},
        {",s,sec,secs,second,seconds,", CC_SECOND},
        {"m,min,mins,minute,minutes,", 60 * CC_SECOND},
        {"h,hr,hour,hours,", 3600 * CC_SECOND},
        {NULL, 0},
    };
    if (spells_any(text, "never,forever,inf,infinite,"))
        *nanoseconds = CCOMM_NEVER;
    else if (!parse_scaled(text, units, nanoseconds))
        return cc_fail(CCOMM_ERR_INVALID,
                       "%s is \"%s\": give a duration, such as 500ms, 30s, 2min or never", name,
                       text);
    return CCOMM_OK;
}

ccomm_status_t cc_parse_choice(const char *name, const char *text, const char *const *choices,
                               int *index)
{
    char listed[256] = "";
    for (int i = 0; choices[i]; i++) {
        if (spells(text, choices[i], strlen(choices[i]))) {
            *index = i;
            return CCOMM_OK;
        }
        size_t used = strlen(listed);
        snprintf(listed + used, sizeof listed - used, "%s%s", i ? ", " : "", choices[i]);
    }
    return cc_fail(CCOMM_ERR_INVALID, "%s is \"%s\": give one of %s", name, text, listed);
}

ccomm_status_t cc_parse_text(const char *name, const char *text, char *value, size_t capacity)
{
    text = skip_spaces(text);
    size_t length = trimmed_length(text);
    if (length >= capacity)
        return cc_fail(CCOMM_ERR_INVALID, "%s has %zu characters: give at most %zu", name, length,
                       capacity - 1);
    memcpy(value, text, length);
    value[length] = '\0';
    return CCOMM_OK;
}
