/* Prints a report as text or as JSON, from one description of its columns. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/json.h"
#include "info.h"

enum {
    FORMAT_VERSION = 1,
    LINE_WIDTH = 100,
    NOTE_INDENT = 6,
    MOST_NAMED = 6, /* A line that several ranks or pairs share names at most this many. */
};

typedef enum kind {
    TEXT,
    NUMBER,
    FLAG,
    NOTE, /* Text that gets lines of its own. */
} kind_t;

typedef struct column {
    const char *key;
    kind_t kind;
    const char *lead; /* The text that is printed before a note. */
} column_t;

typedef struct layout {
    const char *key;
    const char *title;
    int owners; /* How many cells say whose row it is. Rows that differ only there share a line. */
    column_t columns[INFO_MAX_CELLS + 1];
} layout_t;

#define COLUMN(name, type) {.key = (name), .kind = (type)}
#define RANK_COLUMN COLUMN("rank", NUMBER)

static const layout_t layouts[INFO_ENDS] = {
    [INFO_DEVICES] = {"devices",
                      "Devices",
                      1,
                      {RANK_COLUMN,
                       COLUMN("host", TEXT),
                       COLUMN("node", NUMBER),
                       COLUMN("gpu", NUMBER),
                       COLUMN("name", TEXT),
                       COLUMN("pci", TEXT),
                       COLUMN("gpudirect", FLAG),
                       {"nic", NOTE, "NIC: "},
                       {"note", NOTE, ""}}},
    [INFO_NICS] = {"nics",
                   "NICs, as each node's first rank sees them",
                   1,
                   {RANK_COLUMN,
                    COLUMN("device", TEXT),
                    COLUMN("port", NUMBER),
                    COLUMN("type", TEXT),
                    COLUMN("gbit_per_s", NUMBER),
                    COLUMN("gid_index", NUMBER),
                    COLUMN("gid", TEXT),
                    {"problem", NOTE, "not used: "}}},
    [INFO_PAIRS] = {"pairs",
                    "Pairs",
                    2,
                    {RANK_COLUMN,
                     COLUMN("peer", NUMBER),
                     COLUMN("peer_access", FLAG),
                     COLUMN("link", TEXT),
                     COLUMN("check", TEXT),
                     {"reason", NOTE, "why: "},
                     {"failure", NOTE, "FAILED: "}}},
    [INFO_SETTINGS] = {"settings",
                       "Settings of the first rank, and those of others that differ",
                       1,
                       {RANK_COLUMN, COLUMN("name", TEXT), COLUMN("value", TEXT),
                        COLUMN("set", FLAG)}},
    [INFO_WARNINGS] =
        {"warnings",
         "Warnings",
         1,
         {RANK_COLUMN, COLUMN("id", TEXT), {"problem", NOTE, ""}, {"remedy", NOTE, "remedy: "}}},
    [INFO_ERRORS] = {"errors", "Errors", 1, {RANK_COLUMN, {"message", NOTE, ""}}},
};

static void print_json_cell(const char *cell, kind_t kind)
{
    if (!cell)
        fputs("null", stdout);
    else if (kind == NUMBER)
        fputs(cell, stdout);
    else if (kind == FLAG)
        fputs(strcmp(cell, "yes") == 0 ? "true" : "false", stdout);
    else
        cc_json_write_text(stdout, cell);
}

static void print_json(const info_rank_t *rank)
{
    printf("{\"format\": %d, \"version\": \"%s\", \"ranks\": %d, \"launcher\": ", FORMAT_VERSION,
           ccomm_version(), rank->size);
    print_json_cell(rank->launcher, TEXT);
    for (int section = 0; section < INFO_ENDS; section++) {
        const column_t *columns = layouts[section].columns;
        const info_rows_t *rows = &rank->report.sections[section];
        printf(",\n \"%s\": [", layouts[section].key);
        for (size_t i = 0; i < rows->count; i++) {
            fputs(i ? ",\n  {" : "\n  {", stdout);
            for (int cell = 0; columns[cell].key; cell++) {
                printf("%s\"%s\": ", cell ? ", " : "", columns[cell].key);
                print_json_cell(rows->each[i].cells[cell], columns[cell].kind);
            }
            putchar('}');
        }
        putchar(']');
    }
    puts("}");
}

/* One printed line, which stands for all the rows that differ only in their ranks. */
typedef struct line {
    const info_row_t *row;
    size_t count;
    char owners[MOST_NAMED * 16 + 32];
} line_t;

static bool say_the_same(const layout_t *layout, const info_row_t *left, const info_row_t *right)
{
    for (int cell = layout->owners; layout->columns[cell].key; cell++)
        if (strcmp(info_cell(left, cell), info_cell(right, cell)) != 0)
            return false;
    return true;
}

static void add_owner(const layout_t *layout, line_t *line, const info_row_t *row)
{
    size_t used = strlen(line->owners);
    bool is_pair = layout->owners == 2;
    if (++line->count <= MOST_NAMED)
        snprintf(line->owners + used, sizeof line->owners - used, "%s%s%s%s", used ? " " : "",
                 info_cell(row, INFO_RANK), is_pair ? "-" : "",
                 is_pair ? info_cell(row, PAIR_PEER) : "");
}

static size_t merge_rows(const layout_t *layout, const info_rows_t *rows, line_t *lines)
{
    size_t count = 0;
    for (const info_row_t *row = rows->each; row < rows->each + rows->count; row++) {
        /* A failed pair is always named. */
        bool stands_alone = layout == &layouts[INFO_PAIRS] && row->cells[PAIR_FAILURE];
        size_t i = stands_alone ? count : 0;
        while (i < count && !say_the_same(layout, lines[i].row, row))
            i++;
        if (i == count)
            lines[count++].row = row;
        add_owner(layout, &lines[i], row);
    }
    for (line_t *line = lines; line < lines + count; line++) {
        size_t used = strlen(line->owners);
        if (line->count > MOST_NAMED)
            snprintf(line->owners + used, sizeof line->owners - used, " and %zu more",
                     line->count - MOST_NAMED);
    }
    return count;
}

/* Gives the text of a line's cell, or of the column's heading if `line` is null. */
static const char *text_at(const layout_t *layout, const line_t *line, int cell)
{
    if (cell == INFO_RANK)
        return line ? line->owners : layout->owners == 2 ? "pairs" : "ranks";
    if (!line)
        return layout->columns[cell].key;
    return line->row->cells[cell] ? line->row->cells[cell] : "-";
}

static void print_note(const char *lead, const char *text)
{
    int column = printf("%*s%s", NOTE_INDENT, "", lead);
    for (bool first = true; *text; first = false) {
        int length = (int)strcspn(text, " ");
        if (!first && column + 1 + length > LINE_WIDTH)
            column = printf("\n%*s", NOTE_INDENT + 1, "") - 1;
        column += printf("%s%.*s", first ? "" : " ", length, text);
        text += length + (text[length] == ' ');
    }
    putchar('\n');
}

static void print_line(const layout_t *layout, const line_t *line, const int *widths)
{
    int padding = 0;
    for (int cell = 0; layout->columns[cell].key; cell++) {
        if (widths[cell] == 0)
            continue;
        printf("  %*s", padding, "");
        padding = widths[cell] - printf("%s", text_at(layout, line, cell));
    }
    putchar('\n');
    for (int cell = 0; line && layout->columns[cell].key; cell++)
        if (layout->columns[cell].kind == NOTE && line->row->cells[cell])
            print_note(layout->columns[cell].lead, line->row->cells[cell]);
}

/* Gives 0 for a column that is not in the table, or that no line fills. */
static int column_width(const layout_t *layout, const line_t *lines, size_t count, int cell)
{
    if (layout->columns[cell].kind == NOTE || (cell != INFO_RANK && cell < layout->owners))
        return 0;
    size_t width = strlen(text_at(layout, NULL, cell));
    bool is_filled = false;
    for (const line_t *line = lines; line < lines + count; line++) {
        size_t length = strlen(text_at(layout, line, cell));
        width = length > width ? length : width;
        is_filled |= line->row->cells[cell] != NULL;
    }
    return is_filled ? (int)width : 0;
}

static void print_section(const layout_t *layout, const info_rows_t *rows)
{
    if (rows->count == 0)
        return;
    line_t *lines = info_allocate(rows->count, sizeof *lines);
    size_t count = merge_rows(layout, rows, lines);
    int widths[INFO_MAX_CELLS + 1] = {0};
    for (int cell = 0; layout->columns[cell].key; cell++)
        widths[cell] = column_width(layout, lines, count, cell);
    printf("\n%s\n", layout->title);
    print_line(layout, NULL, widths);
    for (size_t i = 0; i < count; i++)
        print_line(layout, &lines[i], widths);
    free(lines);
}

static void print_verdict(const info_rank_t *rank)
{
    const info_rows_t *pairs = &rank->report.sections[INFO_PAIRS];
    size_t failed = info_count_failed_pairs(&rank->report);
    if (failed == 0) {
        if (rank->options->check && rank->report.sections[INFO_ERRORS].count > 0)
            puts("\nThe check failed: see Errors");
        else if (rank->options->check)
            printf("\nPairs that passed the check: %zu of %zu\n", pairs->count, pairs->count);
        return;
    }
    printf("\nPairs that failed, %zu of %zu:", failed, pairs->count);
    for (const info_row_t *row = pairs->each; row < pairs->each + pairs->count; row++)
        if (row->cells[PAIR_FAILURE])
            printf(" %s-%s", info_cell(row, INFO_RANK), info_cell(row, PAIR_PEER));
    putchar('\n');
}

static void print_text(const info_rank_t *rank)
{
    printf("ccomm %s: %d rank%s (%s)\n", ccomm_version(), rank->size, rank->size == 1 ? "" : "s",
           rank->launcher ? rank->launcher : "threads");
    for (int section = 0; section < INFO_ENDS; section++)
        print_section(&layouts[section], &rank->report.sections[section]);
    print_verdict(rank);
}

bool info_print(const info_rank_t *rank)
{
    if (rank->options->json)
        print_json(rank);
    else
        print_text(rank);
    if (fflush(stdout) == 0 && !ferror(stdout))
        return true;
    fprintf(stderr, "ccomm-info: cannot write the report: %s\n", strerror(errno));
    return false;
}
