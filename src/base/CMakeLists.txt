ccomm_layer(base address.c clock.c fork.c interface.c json.c log.c parse.c poller.c random.c
            settings.c siphash.c sized.c socket.c status.c thread.c wire.c)
