# Each file uses only those before it.
ccomm_layer(bootstrap protocol.c framed_socket.c group.c rendezvous_address.c handshake.c root.c
            rendezvous.c message_queues.c split.c link_sockets.c control_thread.c messages.c
            collectives.c)
