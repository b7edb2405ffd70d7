"""What the processor, the scheduler and the towers all know: the families, and SGLang's settings."""
