ccomm_layer(links link.c dma/dma.c merge.c registry.c)
target_sources(ccomm_links PRIVATE tcp/frame.c tcp/staging.c tcp/endpoint.c tcp/send.c
               tcp/receive.c tcp/tcp.c)
target_sources(ccomm_links PRIVATE model/descriptors.c model/model.c model/network.c)
add_subdirectory(verbs)
