#include "moe/layer.h"

#include <math.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "collectives/reference.h"
#include "support/gpu.h"

enum {
    GUARD_BYTES = 256,
    FILLER = 0xa5,
    MOST_RANKS = 5,
    GROUP = CCOMM_MOE_SCALE_CHANNELS,
};

#if TESTS_HAVE_CUDA
/*
 * Ranks that are threads deadlock if their streams share one of the GPU's work queues. CUDA deals
 * those out in turn, so all ranks' streams are created together, and only once.
 */
static cudaStream_t streams[MOST_RANKS][2];

static void create_streams(void)
{
    for (int rank = 0; rank < MOST_RANKS; rank++)
        for (int i = 0; i < 2; i++)
            check_cuda(cudaStreamCreateWithFlags(&streams[rank][i], cudaStreamNonBlocking));
}
#endif

layer_t layer_open(rank_t *rank, ccomm_moe_config_t config)
{
    layer_t layer = {rank, config, .local_experts = config.experts / rank->size};
    if (config.max_blocks == 0 && !rank->on_gpu)
        config.max_blocks = 3 + rank->index;
    check_ok(ccomm_moe_create(rank->comm, &config, &layer.moe));
    if (config.capacity == 0)
        layer.config.capacity = rank->size * config.max_tokens;
    size_t rows = (size_t)layer.local_experts * (size_t)layer.config.capacity;
    size_t tokens = (size_t)config.max_tokens;
    size_t hidden = (size_t)config.hidden;
    const size_t bytes[BUFFERS] = {
        [TOKENS] = tokens * hidden * 2,
        [INDICES] = tokens * (size_t)config.top_k * sizeof(int64_t),
        [WEIGHTS] = tokens * (size_t)config.top_k * sizeof(float),
        [ANSWERS] = rows * hidden * 2,
        [PACKED] = rows * hidden * (config.fp8 ? 1 : 2),
        [SCALES] = rows * (hidden / GROUP) * sizeof(float),
        [COUNTS] = (size_t)layer.local_experts * sizeof(int32_t),
        [ORIGINS] = rows * sizeof(int32_t),
        [COMBINED] = tokens * hidden * 2,
    };
    for (int i = 0; i < BUFFERS; i++)
        layer.offsets[i + 1] = layer.offsets[i] + (bytes[i] + 15) / 16 * 16 + GUARD_BYTES;
    ccomm_ref_t ref;
    check_ok(ccomm_memory_alloc(rank->context, layer.offsets[BUFFERS], CCOMM_MEMORY_DEVICE,
                                &layer.memory));
    check_ok(ccomm_memory_ref(layer.memory, &ref));
    layer.base = ref.address;
#if TESTS_HAVE_CUDA
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    if (rank->on_gpu) {
        check(rank->index < MOST_RANKS);
        pthread_once(&once, create_streams);
        layer.streams[0] = streams[rank->index][0];
        layer.streams[1] = streams[rank->index][1];
    }
#endif
    ranks_meet(rank);
    return layer;
}

void layer_close(layer_t *layer)
{
    /* Freeing GPU memory could wait for a kernel that is still waiting for a third rank. */
    if (layer->rank->on_gpu || layer->rank->mixed)
        ranks_meet(layer->rank);
    check_ok(ccomm_moe_destroy(layer->moe));
    check_ok(ccomm_memory_close(layer->memory));
}

void layer_read(const layer_t *layer, buffer_t buffer, void *to, size_t bytes)
{
    check_ok(ccomm_memory_read(layer->memory, layer->offsets[buffer], to, bytes));
}

/* The seeded inputs. */

static uint64_t draw(const step_t *step, int what, int rank, int token, int index)
{
    return scramble(scramble(step->seed + (uint64_t)what) + ((uint64_t)rank << 56) +
                    ((uint64_t)token << 32) + (uint64_t)index);
}

static int tokens_of(const layer_t *layer, const step_t *step, int rank)
{
    int most = layer->config.max_tokens;
    uint64_t bits = draw(step, COUNTS, rank, 0, 0);
    return step->is_full || bits % 4 == 0 ? most : bits % 4 == 1 ? 0 : (int)(bits / 4 % most) + 1;
}

static void choose(const layer_t *layer, const step_t *step, int rank, int token, int64_t *indices)
{
    int experts = layer->config.experts;
    uint64_t favourite = draw(step, ORIGINS, 0, 0, 0) % (uint64_t)experts;
    for (int k = 0; k < layer->config.top_k; k++) {
        uint64_t bits = draw(step, INDICES, rank, token, k);
        double uniform = (double)(bits >> 11) / 0x1p53;
        int64_t skewed = (int64_t)((favourite + (uint64_t)(pow(uniform, 3) * experts)) % experts);
        indices[k] = step->routing == ALL_ALIKE ? k : bits % 8 == 0 ? -1 : skewed;
        for (int earlier = 0; earlier < k; earlier++)
            indices[k] = indices[k] == indices[earlier] ? -1 : indices[k];
        if (step->planted && rank == 0 && token == 1 && k == layer->config.top_k - 1)
            indices[k] = *step->planted;
    }
}

int64_t step_index(const layer_t *layer, const step_t *step, int rank, int token, int choice)
{
    int64_t indices[CCOMM_MOE_MAX_TOP_K];
    choose(layer, step, rank, token, indices);
    return indices[choice];
}

/* A finite number near `1 << exponent`, with either sign. */
static uint16_t number(const layer_t *layer, uint64_t bits, int exponent)
{
    bool is_bfloat = layer->config.type == CCOMM_BFLOAT16;
    int fraction_bits = is_bfloat ? 7 : 10;
    int biased = (is_bfloat ? 127 : 15) + exponent - (int)(bits >> 16 & 3);
    return (uint16_t)((bits & 0x8000) | (unsigned)biased << fraction_bits |
                      (bits & ((1u << fraction_bits) - 1)));
}

/* Groups differ in size, and some are all zeros. */
static uint16_t token_element(const layer_t *layer, const step_t *step, int rank, int token,
                              int column)
{
    int size = (int)(draw(step, SCALES, rank, token, column / GROUP) % 12);
    return size == 0 ? 0 : number(layer, draw(step, TOKENS, rank, token, column), size - 8);
}

static uint16_t answer_element(const layer_t *layer, const step_t *step, int rank, int token,
                               int64_t expert, int column)
{
    return number(layer, draw(step, ANSWERS, rank, token, (int)expert << 16 | column), 1);
}

static float weight_of(const step_t *step, int rank, int token, int choice)
{
    return (float)(draw(step, WEIGHTS, rank, token, choice) % 2000001) / 1e6F - 1;
}

/* The reference. */

enum {
    UNUSED = -1,
    SPOILT = -2, /* A bad choice, or one whose expert is full. */
};

typedef struct placement {
    int64_t expert;
    int row; /* Within the expert, or one of the codes above. */
} placement_t;

static size_t choice_at(const layer_t *layer, int rank, int token, int choice)
{
    return ((size_t)rank * layer->config.max_tokens + token) * layer->config.top_k + choice;
}

/* Gives every choice of every rank the next free row of its expert. The caller frees the result. */
static placement_t *place_choices(const layer_t *layer, const step_t *step)
{
    const ccomm_moe_config_t *config = &layer->config;
    int filled[CCOMM_MOE_MAX_EXPERTS] = {0};
    placement_t *all = calloc(choice_at(layer, layer->rank->size, 0, 0), sizeof *all);
    check(all);
    for (int rank = 0; rank < layer->rank->size; rank++)
        for (int token = 0; token < config->max_tokens; token++) {
            int64_t indices[CCOMM_MOE_MAX_TOP_K];
            choose(layer, step, rank, token, indices);
            bool is_sent = token < tokens_of(layer, step, rank) && !(step->excluded >> rank & 1);
            for (int k = 0; k < config->top_k; k++) {
                int64_t expert = indices[k];
                bool is_bad = expert < 0 || expert >= config->experts;
                for (int earlier = 0; earlier < k; earlier++)
                    is_bad |= indices[earlier] == expert;
                int row = SPOILT;
                if (!is_sent || expert == -1 ||
                    (!is_bad && step->excluded >> expert / layer->local_experts & 1))
                    row = UNUSED;
                else if (!is_bad && filled[expert] < config->capacity)
                    row = filled[expert]++;
                all[choice_at(layer, rank, token, k)] = (placement_t){expert, row};
            }
        }
    return all;
}

/* A copy on the host of all the buffers. */
static char *blank_image(const layer_t *layer)
{
    char *image = malloc(layer->offsets[BUFFERS]);
    check(image);
    return memset(image, FILLER, layer->offsets[BUFFERS]);
}

static void *in_image(const layer_t *layer, char *image, buffer_t buffer)
{
    return image + layer->offsets[buffer];
}

typedef struct arrival {
    int rank;
    int token;
    int64_t expert;
    int local_expert;
    int place;
    size_t row;
} arrival_t;

typedef void arrival_fn(const layer_t *layer, const step_t *step, const arrival_t *arrival,
                        char *image);

static void for_each_arrival(const layer_t *layer, const step_t *step, arrival_fn *visit,
                             char *image)
{
    placement_t *all = place_choices(layer, step);
    for (size_t i = 0; i < choice_at(layer, layer->rank->size, 0, 0); i++) {
        if (all[i].row < 0 || all[i].expert / layer->local_experts != layer->rank->index)
            continue;
        int token = (int)(i / (size_t)layer->config.top_k);
        int local = (int)(all[i].expert % layer->local_experts);
        arrival_t arrival = {token / layer->config.max_tokens,
                             token % layer->config.max_tokens,
                             all[i].expert,
                             local,
                             all[i].row,
                             (size_t)local * (size_t)layer->config.capacity + (size_t)all[i].row};
        visit(layer, step, &arrival, image);
    }
    free(all);
}

static void answer(const layer_t *layer, const step_t *step, const arrival_t *arrival, char *image)
{
    uint16_t *row =
        (uint16_t *)in_image(layer, image, ANSWERS) + arrival->row * layer->config.hidden;
    for (int i = 0; i < layer->config.hidden; i++)
        row[i] = answer_element(layer, step, arrival->rank, arrival->token, arrival->expert, i);
}

void step_prepare(const layer_t *layer, const step_t *step)
{
    const ccomm_moe_config_t *config = &layer->config;
    int rank = layer->rank->index;
    char *image = blank_image(layer);
    uint16_t *tokens = in_image(layer, image, TOKENS);
    for (int token = 0; token < tokens_of(layer, step, rank); token++) {
        int64_t indices[CCOMM_MOE_MAX_TOP_K];
        choose(layer, step, rank, token, indices);
        for (int i = 0; i < config->hidden; i++)
            *tokens++ = token_element(layer, step, rank, token, i);
        for (int k = 0; k < config->top_k; k++) {
            size_t at = choice_at(layer, 0, token, k);
            if (step->has_narrow_indices)
                ((int32_t *)in_image(layer, image, INDICES))[at] = (int32_t)indices[k];
            else
                ((int64_t *)in_image(layer, image, INDICES))[at] = indices[k];
            ((float *)in_image(layer, image, WEIGHTS))[at] =
                indices[k] == -1 ? NAN : weight_of(step, rank, token, k);
        }
    }
    for_each_arrival(layer, step, answer, image);
    check_ok(ccomm_memory_write(layer->memory, 0, image, layer->offsets[BUFFERS]));
    free(image);
    if (step->meets)
        ranks_meet(layer->rank);
}

static void quantize_group(const layer_t *layer, const uint16_t *elements, uint8_t *codes,
                           float *scale)
{
    float largest = 1e-4F;
    for (int i = 0; i < GROUP; i++)
        largest = fmaxf(largest, fabsf((float)float_value(layer->config.type, elements[i])));
    *scale = largest / 448;
    for (int i = 0; i < GROUP; i++) {
        float value = (float)float_value(layer->config.type, elements[i]);
        float scaled = value * (448 / largest);
        codes[i] = (uint8_t)nearest_float(CCOMM_FLOAT8_E4M3, scaled);
        /* This holds the recipe itself to the precision of the format. */
        check(fabs(float_value(CCOMM_FLOAT8_E4M3, codes[i]) * *scale - value) <=
              fabsf(value) / 16 + *scale / 512);
    }
}

static void pack(const layer_t *layer, const step_t *step, const arrival_t *arrival, char *image)
{
    size_t hidden = (size_t)layer->config.hidden;
    size_t groups = hidden / GROUP;
    ((int32_t *)in_image(layer, image, COUNTS))[arrival->local_expert]++;
    if (!step->has_no_origins)
        ((int32_t *)in_image(layer, image, ORIGINS))[arrival->row] =
            arrival->rank * layer->config.max_tokens + arrival->token;
    uint16_t *elements = calloc(hidden, sizeof *elements);
    check(elements);
    for (size_t i = 0; i < hidden; i++)
        elements[i] = token_element(layer, step, arrival->rank, arrival->token, (int)i);
    uint8_t *packed = in_image(layer, image, PACKED);
    if (!layer->config.fp8)
        memcpy(packed + arrival->row * hidden * 2, elements, hidden * 2);
    for (size_t group = 0; layer->config.fp8 && group < groups; group++) {
        size_t at = step->transposes_scales
                        ? (arrival->local_expert * groups + group) * layer->config.capacity +
                              (size_t)arrival->place
                        : arrival->row * groups + group;
        quantize_group(layer, elements + group * GROUP,
                       packed + arrival->row * hidden + group * GROUP,
                       (float *)in_image(layer, image, SCALES) + at);
    }
    free(elements);
}

static char *read_buffer(const layer_t *layer, buffer_t buffer, size_t *bytes)
{
    *bytes = layer->offsets[buffer + 1] - layer->offsets[buffer];
    char *got = malloc(*bytes);
    check(got);
    layer_read(layer, buffer, got, *bytes);
    return got;
}

void check_dispatch(const layer_t *layer, const step_t *step)
{
    char *image = blank_image(layer);
    memset(in_image(layer, image, COUNTS), 0, (size_t)layer->local_experts * sizeof(int32_t));
    bool has_failed = step->failed >> layer->rank->index & 1;
    if (!has_failed)
        for_each_arrival(layer, step, pack, image);
    for (buffer_t buffer = PACKED; buffer <= ORIGINS; buffer++) {
        size_t bytes;
        char *got = read_buffer(layer, buffer, &bytes);
        const char *wanted = in_image(layer, image, buffer);
        for (size_t at = memcmp(got, wanted, bytes) == 0 ? bytes : 0; at < bytes; at++)
            if (got[at] != wanted[at])
                check_failed(__FILE__, __LINE__, "byte %zu of buffer %d is %#x, not %#x", at,
                             buffer, (uint8_t)got[at], (uint8_t)wanted[at]);
        free(got);
    }
    free(image);
}

static uint64_t combined_element(const layer_t *layer, const step_t *step,
                                 const placement_t *choices, int token, int column)
{
    int rank = layer->rank->index;
    float sum = 0;
    for (int k = 0; k < layer->config.top_k; k++) {
        if (choices[k].row == UNUSED)
            continue;
        if (choices[k].row == SPOILT ||
            step->failed >> choices[k].expert / layer->local_experts & 1)
            return nearest_float(layer->config.type, NAN);
        uint16_t element = answer_element(layer, step, rank, token, choices[k].expert, column);
        float product =
            weight_of(step, rank, token, k) * (float)float_value(layer->config.type, element);
        sum += product;
    }
    return nearest_float(layer->config.type, sum);
}

void check_combine(const layer_t *layer, const step_t *step)
{
    int rank = layer->rank->index;
    placement_t *all = place_choices(layer, step);
    size_t bytes;
    char *got = read_buffer(layer, COMBINED, &bytes);
    size_t at = 0;
    for (int token = 0; token < tokens_of(layer, step, rank); token++)
        for (int i = 0; i < layer->config.hidden; i++, at += 2) {
            uint16_t element;
            memcpy(&element, got + at, sizeof element);
            uint64_t wanted =
                combined_element(layer, step, &all[choice_at(layer, rank, token, 0)], token, i);
            if (!same_element(layer->config.type, element, wanted))
                check_failed(__FILE__, __LINE__, "token %d has %#x at %d, not %#x", token, element,
                             i, (unsigned)wanted);
        }
    for (; at < bytes; at++)
        check_equal((uint8_t)got[at], FILLER);
    free(got);
    free(all);
}

/* The calls. */

ccomm_moe_dispatch_t step_dispatch(const layer_t *layer, const step_t *step)
{
    ccomm_moe_dispatch_t call = CCOMM_MOE_DISPATCH_INIT;
    call.tokens = tokens_of(layer, step, layer->rank->index);
    call.input = call.tokens ? in_image(layer, layer->base, TOKENS) : NULL;
    call.indices = call.tokens ? in_image(layer, layer->base, INDICES) : NULL;
    call.index_type = step->has_narrow_indices ? CCOMM_INT32 : CCOMM_INT64;
    call.layer = step->layer;
    call.transposes_scales = step->transposes_scales;
    call.output = in_image(layer, layer->base, PACKED);
    call.scales = layer->config.fp8 ? in_image(layer, layer->base, SCALES) : NULL;
    call.counts = in_image(layer, layer->base, COUNTS);
    call.origins = step->has_no_origins ? NULL : in_image(layer, layer->base, ORIGINS);
    return call;
}

ccomm_moe_combine_t step_combine(const layer_t *layer, const step_t *step)
{
    ccomm_moe_combine_t call = CCOMM_MOE_COMBINE_INIT;
    call.tokens = tokens_of(layer, step, layer->rank->index);
    call.input = in_image(layer, layer->base, ANSWERS);
    call.weights = call.tokens ? in_image(layer, layer->base, WEIGHTS) : NULL;
    call.output = call.tokens ? in_image(layer, layer->base, COMBINED) : NULL;
    return call;
}

ccomm_status_t step_run(const layer_t *layer, const step_t *step)
{
    ccomm_moe_dispatch_t dispatch = step_dispatch(layer, step);
    ccomm_moe_combine_t combine = step_combine(layer, step);
    step_prepare(layer, step);
    check_ok(ccomm_moe_dispatch(layer->moe, &dispatch, layer->streams[0]));
    check_ok(ccomm_moe_combine(layer->moe, &combine, layer->streams[0]));
    ccomm_moe_synchronize(layer->moe);
    check_dispatch(layer, step);
    check_combine(layer, step);
    return ccomm_moe_error(layer->moe);
}
