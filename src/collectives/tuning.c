#include "tuning.h"

#include <errno.h>
#include <fcntl.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "../base/parse.h"
#include "config.h"
#include "fail.h"

#define BYTE_ORDER_MARK "\xef\xbb\xbf"
#define NO_BREAK_SPACE "\xc2\xa0"
#define JOB_EXAMPLE "job: device gpu, ranks 8, nodes 1, blocks 32"
#define RULE_EXAMPLE "all-reduce from 64K: packets"

#define refuse(...) cc_coll_fail(CCOMM_ERR_INVALID, __VA_ARGS__)

enum {
    MOST_FILE_BYTES = 1 << 20,
    MOST_LINES = 4096, /* Of jobs and rules. */
    MOST_LINE_BYTES = 200,
    /* Messages quote no more of a path, so that the remedy after it is never cut off. */
    LONGEST_PATH = 200,
};

/* From CCOMM_ALL_REDUCE on. A barrier and an all-to-all-v have one algorithm each. */
static const char *const collective_names[] = {"all-reduce|allreduce",
                                               "reduce-scatter|reducescatter",
                                               "reduce",
                                               "all-gather|allgather",
                                               "all-to-all|alltoall",
                                               "broadcast",
                                               "gather",
                                               "scatter",
                                               NULL};

static const char *const device_names[] = {
    [CC_COLL_ON_GPUS] = "gpu|cuda", [CC_COLL_ON_CPUS] = "cpu", [CC_COLL_ON_BOTH] = "mixed", NULL};

ccomm_status_t cc_coll_parse_tunable(const char *text, ccomm_collective_t *collective)
{
    int index = 0;
    ccomm_status_t status = cc_parse_choice("the collective", text, collective_names, &index);
    *collective = (ccomm_collective_t)(CCOMM_ALL_REDUCE + index);
    return status;
}

static int first_spelling(const char *spellings)
{
    return (int)strcspn(spellings, "|");
}

cc_coll_words_t cc_coll_spell_collective(ccomm_collective_t collective)
{
    cc_coll_words_t words;
    const char *names = collective_names[collective - CCOMM_ALL_REDUCE];
    snprintf(words.text, sizeof words.text, "%.*s", first_spelling(names), names);
    return words;
}

cc_coll_words_t cc_coll_spell_job(cc_coll_job_t job)
{
    cc_coll_words_t words;
    const char *names = device_names[job.devices];
    snprintf(words.text, sizeof words.text, "job: device %.*s, ranks %u, nodes %u, blocks %u",
             first_spelling(names), names, job.ranks, job.nodes, job.blocks);
    return words;
}

cc_coll_words_t cc_coll_spell_choice(cc_coll_choice_t choice)
{
    cc_coll_words_t words;
    snprintf(words.text, sizeof words.text, "%s%s%s", ccomm_algorithm_name(choice.staged),
             choice.hops == 2 ? ", two hops" : "", choice.tries_zero_copy ? ", zero-copy" : "");
    return words;
}

bool cc_coll_is_same_job(cc_coll_job_t one, cc_coll_job_t other)
{
    return one.devices == other.devices && one.ranks == other.ranks && one.nodes == other.nodes &&
           one.blocks == other.blocks;
}

/* Parsing a line. Its functions cut their text into pieces. */

/* Removes and returns what precedes the first separator, without its spaces. */
static char *take_piece(char **rest, const char *separators)
{
    char *piece = *rest + strspn(*rest, " ");
    char *end = piece + strcspn(piece, separators);
    *rest = *end ? end + 1 : end;
    while (end > piece && end[-1] == ' ')
        end--;
    *end = '\0';
    return piece;
}

static ccomm_status_t parse_format(const char *text)
{
    int64_t format = 0;
    ccomm_status_t status = cc_parse_integer("the format", text, 1, INT32_MAX, &format);
    if (status == CCOMM_OK && format > CC_COLL_TUNING_FORMAT)
        return refuse("the file has format %d, and this library reads %d: load a later library, or "
                      "tune again into a new file",
                      (int)format, CC_COLL_TUNING_FORMAT);
    return status;
}

static ccomm_status_t parse_job(char *items, cc_coll_job_t *job)
{
    enum {
        DEVICE,
        RANKS,
        NODES,
        BLOCKS,
        KEYS
    };
    static const char *const keys[KEYS + 1] = {"device", "ranks", "nodes", "blocks"};
    int64_t values[KEYS] = {0};
    int devices = 0;
    unsigned given = 0;
    while (*items) {
        char *value = take_piece(&items, ",");
        int key = 0;
        ccomm_status_t status =
            cc_parse_choice("a word of the job", take_piece(&value, " =:"), keys, &key);
        value += strspn(value, " =:");
        if (status == CCOMM_OK && given >> key & 1)
            return refuse("the job has \"%s\" twice: start a job of its own for each", keys[key]);
        int64_t most = key == BLOCKS ? CCOMM_COLL_MAX_BLOCKS : CCOMM_MAX_RANKS;
        if (status == CCOMM_OK)
            status = key == DEVICE ? cc_parse_choice(keys[key], value, device_names, &devices)
                                   : cc_parse_integer(keys[key], value, 1, most, &values[key]);
        if (status != CCOMM_OK)
            return status;
        given |= 1u << key;
    }
    if (given != (1u << KEYS) - 1)
        return refuse("the job lacks \"%s\": write it as in \"" JOB_EXAMPLE "\"",
                      keys[__builtin_ctz(~given)]);
    *job = (cc_coll_job_t){(cc_coll_devices_t)devices, (uint32_t)values[RANKS],
                           (uint32_t)values[NODES], (uint32_t)values[BLOCKS]};
    return CCOMM_OK;
}

static ccomm_status_t parse_options(char *items, cc_coll_choice_t *choice)
{
    enum {
        ONE_HOP,
        TWO_HOPS,
        ZERO_COPY
    };
    static const char *const options[] = {"one hop|one-hop|1 hop", "two hops|two-hops|2 hops",
                                          "zero-copy|zero copy|zerocopy", NULL};
    unsigned given = 0;
    while (*items) {
        int option = 0;
        ccomm_status_t status =
            cc_parse_choice("an option", take_piece(&items, ","), options, &option);
        if (status != CCOMM_OK)
            return status;
        given |= 1u << option;
    }
    if (given >> ONE_HOP & given >> TWO_HOPS & 1)
        return refuse("the rule has both one hop and two hops: remove one");
    if (given != 0 && choice->staged == CCOMM_ALGORITHM_AUTO)
        return refuse("auto takes no options: remove them, or name an algorithm");
    choice->hops = given >> TWO_HOPS & 1 ? 2 : 1;
    choice->tries_zero_copy = given >> ZERO_COPY & 1;
    return CCOMM_OK;
}

static ccomm_status_t check_rule(const cc_coll_rule_t *rule)
{
    cc_coll_choice_t choice = rule->choice;
    unsigned served = cc_coll_algorithms_for(rule->collective) | 1u << CCOMM_ALGORITHM_AUTO;
    bool in_packets =
        choice.staged == CCOMM_ALGORITHM_PACKETS || choice.staged == CCOMM_ALGORITHM_DENSE_PACKETS;
    if (choice.staged == CCOMM_ALGORITHM_ZERO_COPY)
        return refuse("zero-copy needs an algorithm for buffers that are not registered: name that "
                      "first, as in \"direct, zero-copy\"");
    if (!(served >> choice.staged & 1))
        return refuse("%s cannot serve %s: name another algorithm, such as direct",
                      ccomm_algorithm_name(choice.staged),
                      cc_coll_spell_collective(rule->collective).text);
    if (choice.tries_zero_copy && !(served >> CCOMM_ALGORITHM_ZERO_COPY & 1))
        return refuse("zero-copy cannot serve %s: remove it",
                      cc_coll_spell_collective(rule->collective).text);
    if (choice.hops == 2 && !(in_packets && rule->collective == CCOMM_ALL_REDUCE))
        return refuse("only an all-reduce in packets or dense-packets can take two hops: remove "
                      "that option");
    return CCOMM_OK;
}

static ccomm_status_t parse_rule(char *subject, char *items, cc_coll_rule_t *rule)
{
    ccomm_status_t status = cc_coll_parse_tunable(take_piece(&subject, " "), &rule->collective);
    if (status == CCOMM_OK && !cc_spells(take_piece(&subject, " "), "from"))
        return refuse("the rule does not say from which size it holds: write it as in "
                      "\"" RULE_EXAMPLE "\"");
    if (status == CCOMM_OK)
        status = cc_parse_size("the size", subject, &rule->from_bytes);
    if (status == CCOMM_OK)
        status =
            cc_coll_parse_algorithm("the algorithm", take_piece(&items, ","), &rule->choice.staged);
    if (status == CCOMM_OK)
        status = parse_options(items, &rule->choice);
    return status == CCOMM_OK ? check_rule(rule) : status;
}

static ccomm_status_t add_line(cc_coll_tuning_file_t *file, const cc_coll_tuning_line_t *line)
{
    for (size_t i = 0; i < file->count; i++) {
        const cc_coll_tuning_line_t *earlier = &file->lines[i];
        if (earlier->is_rule == line->is_rule && cc_coll_is_same_job(earlier->job, line->job) &&
            earlier->rule.collective == line->rule.collective &&
            earlier->rule.from_bytes == line->rule.from_bytes)
            return refuse("line %zu has the same %s: remove one of them", earlier->number,
                          line->is_rule ? "collective and size" : "job");
    }
    if (file->count == MOST_LINES)
        return cc_coll_fail(CCOMM_ERR_LIMIT,
                            "the file has more than %d jobs and rules: move some to another file",
                            MOST_LINES);
    cc_coll_tuning_line_t *lines = realloc(file->lines, (file->count + 1) * sizeof *lines);
    if (!lines)
        return cc_coll_fail_no_memory();
    lines[file->count++] = *line;
    file->lines = lines;
    return CCOMM_OK;
}

/* Copies a line without its comment, and with one space for each run of white space. */
static ccomm_status_t copy_words(const char *text, char words[MOST_LINE_BYTES + 1])
{
    /* A byte order mark may start any line, since users join files. */
    if (strncmp(text, BYTE_ORDER_MARK, strlen(BYTE_ORDER_MARK)) == 0)
        text += strlen(BYTE_ORDER_MARK);
    size_t length = 0;
    for (const char *end = text + strcspn(text, "#\r\n"); text < end; text++) {
        /* Text that is copied from a web page has these in place of spaces. */
        bool is_unbreakable = strncmp(text, NO_BREAK_SPACE, strlen(NO_BREAK_SPACE)) == 0;
        bool is_space = is_unbreakable || strchr(" \t\v\f", *text);
        text += is_unbreakable;
        if (is_space && (length == 0 || words[length - 1] == ' '))
            continue;
        if (length == MOST_LINE_BYTES)
            return refuse("it has more than %d characters: put each rule on a line of its own",
                          MOST_LINE_BYTES);
        words[length++] = (char)(is_space ? ' ' : *text);
    }
    words[length] = '\0';
    return CCOMM_OK;
}

static ccomm_status_t parse_line(cc_coll_tuning_file_t *file, cc_coll_tuning_line_t line)
{
    char words[MOST_LINE_BYTES + 1];
    ccomm_status_t status = copy_words(file->text + line.start, words);
    if (status != CCOMM_OK || words[0] == '\0')
        return status;
    bool has_colon = strpbrk(words, ":=");
    char *items = words;
    char *subject = take_piece(&items, ":=");
    items = take_piece(&items, "");
    if (cc_spells(subject, "format")) {
        file->has_format = true;
        return parse_format(items);
    }
    if (!file->has_format)
        return refuse("a tuning file starts with \"format: %d\": add that line, or give a file "
                      "that `ccomm-bench tune` wrote",
                      CC_COLL_TUNING_FORMAT);
    if (!has_colon)
        return refuse("it has no colon: write \"" JOB_EXAMPLE "\" or \"" RULE_EXAMPLE "\", or "
                      "start a comment with #");
    line.is_rule = !cc_spells(subject, "job");
    if (line.is_rule && file->count == 0)
        return refuse("no job comes before it: add a line such as \"" JOB_EXAMPLE "\"");
    if (line.is_rule)
        line.job = file->lines[file->count - 1].job;
    status = line.is_rule ? parse_rule(subject, items, &line.rule) : parse_job(items, &line.job);
    return status == CCOMM_OK ? add_line(file, &line) : status;
}

/* Reading a file. */

static ccomm_status_t parse_text(const char *path, cc_coll_tuning_file_t *file)
{
    const char *text = file->text;
    for (cc_coll_tuning_line_t line = {.number = 1}; text[line.start]; line.number++) {
        line.end = line.start + strcspn(text + line.start, "\r\n");
        line.end += text[line.end] == '\r';
        line.end += text[line.end] == '\n';
        ccomm_status_t status = parse_line(file, line);
        if (status != CCOMM_OK)
            return cc_coll_fail(status, "%.*s, line %zu: %s", LONGEST_PATH, path, line.number,
                                ccomm_last_error());
        line.start = line.end;
    }
    return CCOMM_OK;
}

static ccomm_status_t refuse_file(const char *path, const char *cause, const char *remedy)
{
    return refuse("cannot read the tuning file %.*s: %s: %s", LONGEST_PATH, path, cause, remedy);
}

static ccomm_status_t read_text(const char *path, FILE *stream, char **text)
{
    const char *remedy = "give a file that `ccomm-bench tune` wrote";
    struct stat facts;
    if (fstat(fileno(stream), &facts) != 0 || !S_ISREG(facts.st_mode))
        return refuse_file(path, "it is not a regular file", remedy);
    if (facts.st_size > MOST_FILE_BYTES)
        return refuse_file(path, "it is larger than 1 MiB", remedy);
    *text = calloc((size_t)facts.st_size + 1, 1);
    if (!*text)
        return cc_coll_fail_no_memory();
    size_t length = fread(*text, 1, (size_t)facts.st_size, stream);
    if (ferror(stream))
        return refuse_file(path, strerror(errno), "check its disk");
    if (strlen(*text) != length)
        return refuse_file(path, "it has zero bytes, so it is damaged or in UTF-16",
                           "save it again in UTF-8");
    return CCOMM_OK;
}

ccomm_status_t cc_coll_read_tuning_file(const char *path, cc_coll_tuning_file_t *file)
{
    *file = (cc_coll_tuning_file_t){0};
    /* Opening a FIFO would otherwise wait for a writer. */
    int descriptor = open(path, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
    if (descriptor < 0)
        return refuse_file(path, strerror(errno),
                           "copy it to every host, or correct tuning_file or CCOMM_COLL_TUNING");
    FILE *stream = fdopen(descriptor, "r");
    if (!stream) {
        close(descriptor);
        return cc_coll_fail_no_memory();
    }
    ccomm_status_t status = read_text(path, stream, &file->text);
    fclose(stream);
    if (status == CCOMM_OK)
        status = parse_text(path, file);
    if (status != CCOMM_OK)
        cc_coll_free_tuning_file(file);
    return status;
}

void cc_coll_free_tuning_file(cc_coll_tuning_file_t *file)
{
    free(file->lines);
    free(file->text);
    *file = (cc_coll_tuning_file_t){0};
}

/* One job's rules. */

static int compare_rules(const void *left, const void *right)
{
    const cc_coll_rule_t *one = left;
    const cc_coll_rule_t *other = right;
    if (one->collective != other->collective)
        return one->collective < other->collective ? -1 : 1;
    return (one->from_bytes > other->from_bytes) - (one->from_bytes < other->from_bytes);
}

ccomm_status_t cc_coll_select_job(const cc_coll_tuning_file_t *file, cc_coll_job_t job,
                                  cc_coll_tuning_t *tuning)
{
    *tuning = (cc_coll_tuning_t){calloc(file->count + 1, sizeof *tuning->rules), 0};
    if (!tuning->rules)
        return cc_coll_fail_no_memory();
    for (size_t i = 0; i < file->count; i++)
        if (file->lines[i].is_rule && cc_coll_is_same_job(file->lines[i].job, job))
            tuning->rules[tuning->count++] = file->lines[i].rule;
    qsort(tuning->rules, tuning->count, sizeof *tuning->rules, compare_rules);
    return CCOMM_OK;
}

const cc_coll_choice_t *cc_coll_find_choice(const cc_coll_tuning_t *tuning,
                                            ccomm_collective_t collective, uint64_t bytes)
{
    for (size_t i = tuning->count; i-- > 0;)
        if (tuning->rules[i].collective == collective && tuning->rules[i].from_bytes <= bytes)
            return &tuning->rules[i].choice;
    return NULL;
}

/* SplitMix64's mixer. It is a bijection, so a change of any one value changes the result. */
static uint64_t mix(uint64_t digest, uint64_t value)
{
    uint64_t bits = (digest ^ value) + 0x9e3779b97f4a7c15u;
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9u;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111ebu;
    return bits ^ bits >> 31;
}

uint64_t cc_coll_digest_tuning(const cc_coll_tuning_t *tuning)
{
    uint64_t digest = 0;
    for (size_t i = 0; i < tuning->count; i++) {
        const cc_coll_rule_t *rule = &tuning->rules[i];
        const uint64_t values[] = {rule->collective, rule->from_bytes, rule->choice.staged,
                                   rule->choice.hops, rule->choice.tries_zero_copy};
        for (size_t value = 0; value < sizeof values / sizeof *values; value++)
            digest = mix(digest, values[value]);
    }
    return digest;
}

/* Programs create many objects of one shape in a row, and one warning serves them all. */
static void warn_of_absence(const char *path, cc_coll_job_t job)
{
    static atomic_uint_least64_t latest;
    uint64_t shape = mix(mix(mix(mix(0, job.devices), job.ranks), job.nodes), job.blocks);
    const char *level = cc_getenv("CCOMM_LOG");
    if ((level && cc_spells(level, CC_SILENT_SPELLINGS "|error|errors|err")) ||
        atomic_exchange(&latest, shape) == shape)
        return;
    fprintf(stderr,
            "ccomm[%d] warning: %s has no \"%s\", so these collectives use the built-in "
            "thresholds: run `ccomm-bench tune` on such ranks to add it\n",
            (int)getpid(), path, cc_coll_spell_job(job).text);
}

ccomm_status_t cc_coll_load_tuning(const char *path, cc_coll_job_t job, bool warns,
                                   cc_coll_tuning_t *tuning)
{
    cc_coll_tuning_file_t file;
    ccomm_status_t status = cc_coll_read_tuning_file(path, &file);
    if (status != CCOMM_OK)
        return status;
    bool has_job = false;
    for (size_t i = 0; i < file.count; i++)
        has_job |= cc_coll_is_same_job(file.lines[i].job, job);
    if (!has_job && warns)
        warn_of_absence(path, job);
    status = cc_coll_select_job(&file, job, tuning);
    cc_coll_free_tuning_file(&file);
    return status;
}
