"""From a problem to its launches: configurations, tables, the compiler and the runtime."""
