"""Python imports this at start-up, in each process of a test that runs with `--journal postgres`."""

import folders_to_schemas

folders_to_schemas.install()
