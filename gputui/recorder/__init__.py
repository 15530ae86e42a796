"""The process that owns a workload, samples the machine and writes the run folder."""
