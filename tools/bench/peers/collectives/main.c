/* The options of the driver for collectives, and the order of its measurements. */
#include <getopt.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "peers/collectives/driver.h"

static const char usage[] =
    "give options, and then one or more of all-reduce, all-gather, reduce-scatter, broadcast,\n"
    "all-to-all and grouped-sends\n"
    "  --ranks N        2 (the default), 4 or 8 processes\n"
    "  --largest KIB    measure graphs from 1 KiB up to this size, in steps of 4 (default 1)\n"
    "  --eager KIB      measure eager calls too, up to this size\n"
    "  --bf16           measure the sums in bf16 too\n"
    "  --plain          measure only plain buffers\n"
    "  --library PATH   the library that has NCCL's API\n"
    "  --tune           try NCCL's kernels and lower limits on its grid";

enum {
    /* All ranks' blocks must fit one GPU at once. */
    RANK_BLOCKS = 32,
    GPU_BLOCKS = 128,
    LARGEST_KIBIBYTES = 1 << 20,
    /* Windows are made of whole pages. */
    GPU_PAGE_BYTES = 2 << 20,
};

static uint64_t parse_number(const char *option, const char *text)
{
    char *end;
    unsigned long number = strtoul(text, &end, 10);
    if (*end || number < 1 || number > LARGEST_KIBIBYTES)
        peers_fail(option, "give a whole number from 1 to 1048576, with no unit");
    return number;
}

static peers_options_t parse_options(int argc, char **argv)
{
    static const struct option known[] = {
        {"ranks", required_argument, NULL, 'r'}, {"largest", required_argument, NULL, 'l'},
        {"eager", required_argument, NULL, 'e'}, {"bf16", no_argument, NULL, 'b'},
        {"plain", no_argument, NULL, 'p'},       {"library", required_argument, NULL, 'L'},
        {"tune", no_argument, NULL, 't'},        {0}};
    peers_options_t options = {.ranks = 2, .largest = PEERS_SMALLEST_BYTES};
    for (int letter; (letter = getopt_long(argc, argv, "", known, NULL)) != -1;) {
        if (letter == 'r')
            options.ranks = (int)parse_number("--ranks", optarg);
        else if (letter == 'l')
            options.largest = parse_number("--largest", optarg) << 10;
        else if (letter == 'e')
            options.largest_eager = parse_number("--eager", optarg) << 10;
        else if (letter == 'b')
            options.has_bf16 = true;
        else if (letter == 'p')
            options.is_plain_only = true;
        else if (letter == 'L')
            options.library = optarg;
        else if (letter == 't')
            options.tunes = true;
        else
            peers_fail(argv[0], usage);
    }
    if (options.ranks != 2 && options.ranks != 4 && options.ranks != PEERS_MAX_RANKS)
        peers_fail("--ranks", "give 2, 4 or 8");
    int share = GPU_BLOCKS / options.ranks;
    options.blocks = share < RANK_BLOCKS ? share : RANK_BLOCKS;
    return options;
}

static peers_collective_t parse_collective(const char *name)
{
    for (int i = 0; i < PEERS_COLLECTIVES; i++)
        if (strcmp(name, peers_collective_names[i]) == 0)
            return (peers_collective_t)i;
    peers_fail(name, usage);
}

int main(int argc, char **argv)
{
    peers_options_t options = parse_options(argc, argv);
    /* A library may call getopt() too. */
    const int first_name = optind;
    if (first_name == argc)
        peers_fail(argv[0], usage);
    for (int i = first_name; i < argc; i++)
        parse_collective(argv[i]);

    /* Any rank may print, and none flushes when it exits. */
    setvbuf(stdout, NULL, _IOLBF, 0);
    options.rank = peers_fork(options.ranks);
    peers_call_t call = {.rank = options.rank, .ranks = options.ranks};
    call.stream = peers_device_open();
    options.settings = peers_library_open(&options);

    void *inputs[PEERS_BUFFER_KINDS] = {0};
    void *outputs[PEERS_BUFFER_KINDS] = {0};
    uint64_t pages = (options.largest + PEERS_GUARD_BYTES + GPU_PAGE_BYTES - 1) / GPU_PAGE_BYTES;
    for (int kind = 0; kind < (options.is_plain_only ? 1 : PEERS_BUFFER_KINDS); kind++) {
        inputs[kind] = peers_library_allocate((peers_buffers_t)kind, pages * GPU_PAGE_BYTES);
        outputs[kind] = peers_library_allocate((peers_buffers_t)kind, pages * GPU_PAGE_BYTES);
    }

    bool passed = true;
    for (int i = first_name; i < argc; i++) {
        call.collective = parse_collective(argv[i]);
        for (int kind = 0; kind < PEERS_BUFFER_KINDS && inputs[kind]; kind++) {
            call.buffers = (peers_buffers_t)kind;
            call.input = inputs[kind];
            call.output = outputs[kind];
            passed &= peers_measure_sizes(&options, call);
        }
        /* `compare` cuts the output into logs at these lines, so all ranks must have printed. */
        peers_barrier();
        if (options.rank == 0)
            printf("end of %s\n", argv[i]);
    }
    peers_finish(passed);
}
