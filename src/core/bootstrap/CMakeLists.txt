ccomm_layer(bootstrap bootstrap.c collective.c id.c launcher.c lobby.c locality.c mailbox.c
            meeting.c messages.c place.c plan.c protocol.c root.c line.c switchboard.c turn.c)
