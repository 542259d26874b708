ccomm_layer(links link.c dma/dma.c dma/merge.c)
