"""All of Bonnie's SQL, one module for each table. It holds no rules and starts no threads."""
