"""What DANI, QADDRS and your own methods build on. It needs only torch, and shares no name with a peer."""
