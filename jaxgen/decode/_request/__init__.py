"""From the arguments of a call to a checked request with padded shapes. All of it runs on the host."""
