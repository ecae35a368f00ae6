"""All that is known of vLLM and SGLang, the inference servers that start and bind workers of their own."""
