"""The model-independent trainer. `job` defines its interface, and `detection` builds the job of a detector."""
