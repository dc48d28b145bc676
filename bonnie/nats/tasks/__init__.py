"""Tasks over Core NATS and JetStream. Start at `channel.NatsTasks`."""
