/*
 * The link for memory that is mapped. It copies with the GPU's copy engines, or with the CPU where
 * both ends are host memory.
 */
#ifndef CC_LINKS_DMA_DMA_H
#define CC_LINKS_DMA_DMA_H

#include "links/link.h"

extern const cc_link_ops_t cc_dma_link;

#endif
