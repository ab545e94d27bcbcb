"""The bundled tasks and settings of `lego-rl demo`."""
