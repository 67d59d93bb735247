export const engines = ['vllm', 'llama.cpp', 'openai', 'comfyui'] as const;

export type Engine = (typeof engines)[number];
