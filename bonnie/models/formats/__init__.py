"""The providers' wire formats. Each is an `Adapter`, which writes a request and parses its reply."""
