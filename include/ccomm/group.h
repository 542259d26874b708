/*
 * New communicators from the ranks of an old one. A child borrows its parent's context and keeps
 * its nodes, pretend ones too. Once it has formed, either can be aborted or destroyed without the
 * other. Aborting or destroying the parent ends a split or shrink that is under way.
 */
#ifndef CCOMM_GROUP_H
#define CCOMM_GROUP_H

#include <ccomm/comm.h>

CCOMM_BEGIN_DECLS

/** Takes part in a split, but joins no child. */
#define CCOMM_NO_COLOR (-1)

/** A child's settings, as in ccomm_comm_config_t. Zero, or a null config, keeps the parent's. */
typedef struct ccomm_child_config {
    size_t struct_size;
    uint64_t timeout_ns;
    uint64_t setup_timeout_ns; /**< Also the deadline of the split or shrink itself. */
    ccomm_link_t link;
    int reserved; /**< Must be 0. */
} ccomm_child_config_t;

#define CCOMM_CHILD_CONFIG_INIT {sizeof(ccomm_child_config_t), 0, 0, CCOMM_LINK_AUTO, 0}

/** How a rank was lost. A rank has one of these at a time; combine them to ask for several. */
typedef enum ccomm_loss {
    CCOMM_LOST_DIED = 1 << 0,     /**< It ended without destroying the communicator. */
    CCOMM_LOST_CLOSED = 1 << 1,   /**< It destroyed the communicator. */
    CCOMM_LOST_EXCLUDED = 1 << 2, /**< A shrink left it out. This may be the asking rank. */
    CCOMM_LOST_SILENT = 1 << 3,   /**< Frozen or cut off: it did not answer a split or shrink. */
    CCOMM_LOST_ABORTED = 1 << 4,  /**< It aborted, or one of the two gave up on the other. */

    /** Every way, those that a later release adds too. */
    CCOMM_LOST_ANY = 0x7fffffff,
    /** The ranks to leave out of a shrink. Among them, a silent rank may yet wake and answer. */
    CCOMM_LOST_GONE = CCOMM_LOST_ANY & ~CCOMM_LOST_ABORTED,
} ccomm_loss_t;

/**
 * Blocks until every rank has called it, and gives one child to the ranks of each `color`, which is
 * 0 or more. They are numbered by `key`, and on a tie by their old rank. With CCOMM_NO_COLOR,
 * `*child` becomes null. All ranks start their splits of one parent in the same order.
 */
CCOMM_API ccomm_status_t ccomm_comm_split(ccomm_comm_t *parent, int color, int key,
                                          const ccomm_child_config_t *config, ccomm_comm_t **child);

/**
 * The same without waiting: see ccomm_comm_start(). Rank and size are known once ccomm_comm_test()
 * returns CCOMM_OK. CCOMM_NO_COLOR gives a child too, to test and then destroy: its size is 0.
 */
CCOMM_API ccomm_status_t ccomm_comm_split_start(ccomm_comm_t *parent, int color, int key,
                                                const ccomm_child_config_t *config,
                                                ccomm_comm_t **child);

/**
 * Blocks until all ranks but the `count` in `excluded` have called it with that set, and gives them
 * a child in which they keep their order. The excluded play no part, and are refused by later
 * shrinks of this parent. The parent may have failed or been aborted.
 *
 * Returns CCOMM_ERR_PEER_LOST if another rank is gone, CCOMM_ERR_MISMATCH if the sets differ, or
 * CCOMM_ERR_TIMEOUT. ccomm_comm_lost_ranks() then has what was learnt, and it may be called again.
 */
CCOMM_API ccomm_status_t ccomm_comm_shrink(ccomm_comm_t *parent, const int *excluded, int count,
                                           const ccomm_child_config_t *config,
                                           ccomm_comm_t **child);

/** The same without waiting, like ccomm_comm_split_start(). */
CCOMM_API ccomm_status_t ccomm_comm_shrink_start(ccomm_comm_t *parent, const int *excluded,
                                                 int count, const ccomm_child_config_t *config,
                                                 ccomm_comm_t **child);

/**
 * Gives, in ascending order, the ranks that this one knows to be lost in one of the ways in
 * `losses`. It writes at most `capacity`, and counts all. It asks nobody, so ranks may differ.
 * `losses` must not be 0, and a bit that this library does not know matches no rank.
 */
CCOMM_API ccomm_status_t ccomm_comm_lost_ranks(ccomm_comm_t *comm, unsigned losses, int *ranks,
                                               int capacity, int *count);

CCOMM_END_DECLS

#endif
