"""The Open Inference Protocol over REST, with Triton's and MLServer's extensions."""
