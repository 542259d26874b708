/*
 * Rounds of words that carry their own flag, for the collectives in which every rank hears from
 * every other. That is also the flow control: whoever sends round n + 1 has read round n, so two
 * buffers in turn are enough. All ranks must be mapped.
 */
#ifndef CCOMM_COLLECTIVES_PACKETS_H
#define CCOMM_COLLECTIVES_PACKETS_H

#include <ccomm/collectives/move.h>

/* How many ranks' packets a thread loads at once. */
#define CCOLL_PACKET_BATCH 4u

typedef struct ccoll_packet_round_s {
    const char *send;
    char *receive;
    uint64_t send_pitch;
    uint64_t receive_pitch;
    uint32_t bytes;
    bool reduces;
    uint32_t flag;
    uint32_t start; /* Of rank 0's packets, in words. */
    uint32_t pitch; /* From one rank's to the next. */
    uint64_t factor;
} ccoll_packet_round_t;

/* Every packet that was sent has been read, and no rank sends again before all have cleared. */
CCOLL_OUTLINE ccomm_status_t ccoll_clear_packets(ccoll_lane_t lane)
{
    const ccomm_plan_t *plan = lane.plan;
    uint32_t count = 2 * plan->peers.size * plan->packet_words;
    uint64_t *packets = plan->packets[plan->peers.rank] + (uint64_t)2 * lane.index * count;
    ccomm_status_t status = CCOMM_OK;
    CCOLL_NO_UNROLL
    for (uint32_t i = lane.team.rank; i < count; i += lane.team.size)
        ccomm_store_words(packets + 2 * i, 0, 0);
    ccomm_team_sync(lane.team);
    CCOLL_NO_UNROLL
    for (uint32_t rank = lane.team.rank; rank < plan->peers.size; rank += lane.team.size)
        ccomm_mem_signal(ccomm_team_thread(), ccoll_channel(&lane, rank));
    CCOLL_NO_UNROLL
    for (uint32_t rank = lane.team.rank; rank < plan->peers.size; rank += lane.team.size)
        if (status == CCOMM_OK)
            status = ccomm_wait(ccomm_team_thread(), ccoll_waiting_channel(&lane, rank));
    return ccomm_team_agree(lane.team, status);
}

CCOMM_INLINE bool ccoll_has_arrived(ccomm_words_t packet, uint32_t flag)
{
    return ((uint32_t)(packet.first >> 32) == flag) & ((uint32_t)(packet.second >> 32) == flag);
}

CCOMM_INLINE const uint64_t *ccoll_packet_from(const ccomm_plan_t *plan,
                                               const ccoll_packet_round_t *round, uint32_t rank,
                                               uint32_t at)
{
    return plan->packets[plan->peers.rank] + (round->start + rank * round->pitch + at / 4);
}

/* Flags only grow between clearings, so the channels' bounded wait can take over from polling. */
CCOMM_INLINE ccomm_status_t ccoll_await_packets(const ccoll_lane_t *lane,
                                                const ccoll_packet_round_t *round, uint32_t at)
{
    const ccomm_plan_t *plan = lane->plan;
    ccomm_status_t status = CCOMM_OK;
    CCOLL_NO_UNROLL
    for (uint32_t i = 0; i < 2 * plan->peers.size && status == CCOMM_OK; i++)
        if (i / 2 != plan->peers.rank)
            status = ccomm_wait_until(ccomm_team_thread(), ccoll_waiting_channel(lane, i / 2),
                                      ccoll_packet_from(plan, round, i / 2, at) + i % 2,
                                      CCOMM_CMP_GE, (uint64_t)round->flag << 32);
    return status;
}

CCOMM_INLINE uint64_t ccoll_word_for(const ccomm_plan_t *plan, const ccoll_packet_round_t *round,
                                     uint32_t rank, uint32_t at, bool scales)
{
    uint64_t word = ccoll_load(round->send + rank * round->send_pitch + at, round->bytes - at);
    return scales ? ccoll_scale(plan->type, word, round->factor) : word;
}

CCOMM_INLINE void ccoll_send_packet(const ccomm_plan_t *plan, const ccoll_packet_round_t *round,
                                    uint32_t rank, uint32_t at, uint64_t word)
{
    uint64_t flag = (uint64_t)round->flag << 32;
    ccomm_store_words(plan->packets[rank] +
                          (round->start + plan->peers.rank * round->pitch + at / 4),
                      flag | (uint32_t)word, flag | word >> 32);
}

CCOMM_INLINE void ccoll_send_packets(const ccomm_plan_t *plan, const ccoll_packet_round_t *round,
                                     uint32_t at, bool scales)
{
    uint32_t size = plan->peers.size;
    if (round->send_pitch == 0) {
        uint64_t word = ccoll_word_for(plan, round, 0, at, scales);
        CCOLL_NO_UNROLL
        for (uint32_t rank = 0; rank < size; rank++)
            if (rank != plan->peers.rank)
                ccoll_send_packet(plan, round, rank, at, word);
        return;
    }
    CCOLL_NO_UNROLL
    for (uint32_t first = 0; first < size; first += CCOLL_PACKET_BATCH) {
        uint64_t words[CCOLL_PACKET_BATCH] = {0};
        CCOLL_EACH(CCOLL_PACKET_BATCH)
        {
            if (first + i < size)
                words[i] = ccoll_word_for(plan, round, first + i, at, scales);
        }
        CCOLL_EACH(CCOLL_PACKET_BATCH)
        {
            if (first + i < size && first + i != plan->peers.rank)
                ccoll_send_packet(plan, round, first + i, at, words[i]);
        }
    }
}

/* Gives the words of a batch of ranks from `first` on, but for this rank's, unless one is late. */
CCOMM_INLINE bool ccoll_read_packets(const ccomm_plan_t *plan, const ccoll_packet_round_t *round,
                                     uint32_t first, uint32_t at, uint64_t *words)
{
    const uint64_t *packets = ccoll_packet_from(plan, round, first, at);
    CCOLL_NO_UNROLL
    for (uint32_t polls = 0; polls < CCOLL_POLLS; polls++) {
        ccomm_words_t loaded[CCOLL_PACKET_BATCH];
        CCOLL_EACH(CCOLL_PACKET_BATCH)
        {
            loaded[i].first = loaded[i].second = (uint64_t)round->flag << 32;
            if (first + i < plan->peers.size && first + i != plan->peers.rank)
                loaded[i] = ccomm_load_words(packets + i * round->pitch);
        }
        bool arrived = true;
        CCOLL_EACH(CCOLL_PACKET_BATCH)
        {
            words[i] = (uint32_t)loaded[i].first | loaded[i].second << 32;
            arrived &= ccoll_has_arrived(loaded[i], round->flag);
        }
        if (arrived)
            return true;
    }
    return false;
}

/* What a round does with the words that arrive. Callers pass constants where they can. */
typedef struct ccoll_use {
    bool reduces;
    ccomm_type_t type;
    ccomm_op_t op;
} ccoll_use_t;

/* Returns false if a packet is late, and can then be called again. */
CCOMM_INLINE bool ccoll_receive_packets(const ccomm_plan_t *plan, const ccoll_packet_round_t *round,
                                        uint32_t at, ccoll_use_t use)
{
    uint32_t size = plan->peers.size;
    uint32_t left = round->bytes - at;
    uint64_t own =
        ccoll_word_for(plan, round, plan->peers.rank, at, use.op == CCOMM_OP_PREMULTIPLIED_SUM);
    ccoll_wide_t held = {{0}};
    CCOLL_NO_UNROLL
    for (uint32_t first = 0; first < size; first += CCOLL_PACKET_BATCH) {
        uint64_t words[CCOLL_PACKET_BATCH];
        if (!ccoll_read_packets(plan, round, first, at, words))
            return false;
        CCOLL_EACH(CCOLL_PACKET_BATCH)
        {
            uint64_t word = first + i == plan->peers.rank ? own : words[i];
            if (first + i >= size)
                break;
            if (!use.reduces)
                ccoll_store(round->receive + (first + i) * round->receive_pitch + at, left, word);
            else if (first + i == 0)
                held = ccoll_widen(use.type, word);
            else
                ccoll_fold(use.type, use.op, &held, ccoll_widen(use.type, word));
        }
    }
    if (use.reduces)
        ccoll_store(round->receive + at, left,
                    ccoll_finish(use.type, held, use.op == CCOMM_OP_AVERAGE ? size : 1));
    return true;
}

/*
 * A member sends and receives the same words, so buffers in place need no barrier. This is for the
 * common cases, and gives the place of the member's first late word, if there is one.
 */
CCOMM_INLINE uint32_t ccoll_trade_packets(const ccoll_lane_t *lane,
                                          const ccoll_packet_round_t *round, ccoll_use_t use)
{
    uint32_t start = lane->team.rank * CCOLL_WORD_BYTES;
    uint32_t stride = lane->team.size * CCOLL_WORD_BYTES;
    CCOLL_NO_UNROLL
    for (uint32_t at = start; at < round->bytes; at += stride)
        ccoll_send_packets(lane->plan, round, at, false);
    uint32_t at = start;
    CCOLL_NO_UNROLL
    while (at < round->bytes && ccoll_receive_packets(lane->plan, round, at, use))
        at += stride;
    return at;
}

/*
 * The same from `start` on, for any type and any wait. It is one call, outside the loops above,
 * because a call inside them makes a block of 1024 threads spill its registers.
 */
CCOLL_OUTLINE ccomm_status_t ccoll_finish_packets(ccoll_lane_t lane, ccoll_packet_round_t round,
                                                  uint32_t start, bool has_sent)
{
    const ccomm_plan_t *plan = lane.plan;
    uint32_t stride = lane.team.size * CCOLL_WORD_BYTES;
    ccoll_use_t use = {round.reduces, plan->type, round.reduces ? plan->op : CCOMM_OP_SUM};
    bool scales = use.op == CCOMM_OP_PREMULTIPLIED_SUM;
    ccomm_status_t status = CCOMM_OK;
    round.factor = scales ? ccoll_factor(plan) : 0;
    CCOLL_NO_UNROLL
    for (uint32_t at = start; !has_sent && at < round.bytes; at += stride)
        ccoll_send_packets(plan, &round, at, scales);
    CCOLL_NO_UNROLL
    for (uint32_t at = start; at < round.bytes && status == CCOMM_OK;) {
        if (ccoll_receive_packets(plan, &round, at, use))
            at += stride;
        else
            status = ccoll_await_packets(&lane, &round, at);
    }
    return status;
}

CCOMM_INLINE ccomm_status_t ccoll_packet_round(ccoll_lane_t *lane, ccoll_packet_round_t round)
{
    const ccomm_plan_t *plan = lane->plan;
    if (lane->state >> CCOLL_EPOCH_SHIFT == CCOLL_LAST_EPOCH) {
        ccomm_status_t status = ccoll_clear_packets(*lane);
        if (status != CCOMM_OK)
            return status;
        lane->state -= CCOLL_LAST_EPOCH << CCOLL_EPOCH_SHIFT;
    }
    lane->state += 1u << CCOLL_EPOCH_SHIFT;
    round.flag = lane->state >> CCOLL_EPOCH_SHIFT;
    round.pitch = 2 * plan->packet_words;
    round.start = (2 * lane->index + (round.flag & 1)) * plan->peers.size * round.pitch;

    ccoll_use_t floats = {true, CCOMM_FLOAT32, CCOMM_OP_SUM};
    ccoll_use_t bfloats = {true, CCOMM_BFLOAT16, CCOMM_OP_SUM};
    ccoll_use_t halves = {true, CCOMM_FLOAT16, CCOMM_OP_SUM};
    ccoll_use_t bytes = {false, CCOMM_UINT8, CCOMM_OP_SUM};
    uint32_t at = lane->team.rank * CCOLL_WORD_BYTES;
    bool is_common = true;
    if (!round.reduces)
        at = ccoll_trade_packets(lane, &round, bytes);
    else if (plan->op == CCOMM_OP_SUM && plan->type == CCOMM_FLOAT32)
        at = ccoll_trade_packets(lane, &round, floats);
    else if (plan->op == CCOMM_OP_SUM && plan->type == CCOMM_BFLOAT16)
        at = ccoll_trade_packets(lane, &round, bfloats);
    else if (plan->op == CCOMM_OP_SUM && plan->type == CCOMM_FLOAT16)
        at = ccoll_trade_packets(lane, &round, halves);
    else
        is_common = false;
    return at < round.bytes ? ccoll_finish_packets(*lane, round, at, is_common) : CCOMM_OK;
}

/*
 * Takes the next round from what is `left`. An all-reduce in two hops is a reduce-scatter and then,
 * with `gathers` set, an all-gather of the same chunks. What does not divide takes one hop.
 */
CCOMM_INLINE ccoll_packet_round_t ccoll_next_round(const ccomm_plan_t *plan, ccomm_range_t *left,
                                                   bool *gathers)
{
    uint32_t room = plan->packet_words * CCOLL_WORD_BYTES;
    uint32_t size = plan->peers.size;
    ccoll_packet_round_t round = {plan->send + left->offset,
                                  plan->receive + left->offset,
                                  plan->send_pitch,
                                  plan->receive_pitch,
                                  left->bytes < room ? (uint32_t)left->bytes : room,
                                  ccoll_reduces(plan),
                                  0,
                                  0,
                                  0,
                                  0};
    uint32_t done = round.bytes;
    if (plan->packet_hops == 2 && left->bytes >= size * CCOLL_WORD_BYTES) {
        round.bytes = left->bytes < size * room
                          ? (uint32_t)left->bytes / size & ~(CCOLL_WORD_BYTES - 1)
                          : room;
        char *own = round.receive + plan->peers.rank * round.bytes;
        if (*gathers) {
            round.send = own;
            round.receive_pitch = round.bytes;
        } else {
            round.send_pitch = round.bytes;
            round.receive = own;
        }
        done = *gathers ? size * round.bytes : 0;
        round.reduces = !*gathers;
        *gathers = !*gathers;
    }
    left->offset += done;
    left->bytes -= done;
    return round;
}

CCOMM_INLINE ccomm_status_t ccoll_perform_in_packets(ccomm_team_t team, const ccomm_plan_t *plan,
                                                     uint32_t block)
{
    ccoll_lane_t lane = {team, plan, block, 0};
    ccomm_range_t left = ccoll_lane_range(&lane);
    /* The first words travel from memory while the lane is claimed. */
    if (team.rank * CCOLL_WORD_BYTES < left.bytes)
        ccoll_prefetch(plan->send + left.offset + team.rank * CCOLL_WORD_BYTES);
    ccomm_status_t status = ccoll_enter(&lane);
    if (status != CCOMM_OK)
        return status;
    CCOLL_NO_UNROLL
    for (bool gathers = false;;) {
        status = ccoll_packet_round(&lane, ccoll_next_round(plan, &left, &gathers));
        if (left.bytes == 0 || ccomm_team_agree(team, status) != CCOMM_OK)
            return ccoll_leave(&lane, status);
    }
}

#endif
