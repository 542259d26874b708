ccomm_layer(links link.c dma/dma.c merge.c registry.c)
target_sources(ccomm_links PRIVATE tcp/bounce.c tcp/copier.c tcp/endpoint.c tcp/frame.c
               tcp/inbox.c tcp/keyset.c tcp/lane.c tcp/outbox.c
               tcp/questions.c tcp/tcp.c)
add_subdirectory(verbs)
