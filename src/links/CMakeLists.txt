ccomm_layer(links link.c dma/dma.c merge.c)
