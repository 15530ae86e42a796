"""The profilers. Nothing here is imported until one is asked for."""
