"""The run API over NATS, bridged into Flask's test client. Start at `channel.NatsApi`."""
