"""What carries the collectives: the transport, the queue, and the checks between ranks."""
