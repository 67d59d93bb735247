# yaml-language-server: $schema=../docs/schemas/manifest.json
# Two image models that share one ComfyUI replica. Put in your own image, flavor, URLs and checksums.
- kind: Model
  name: photo
  spec:
    profiles: &profiles
      - { engine: comfyui, image: "registry.example.com/comfyui:1", workdir: /opt/ComfyUI, flavor: ai-h200 }
    weights:
      - &base
        url: https://models.example.com/sdxl-base.safetensors
        sha256: "0000000000000000000000000000000000000000000000000000000000000000"
        to: checkpoints/base.safetensors
    comfyui: { environment: studio, checkpoint: base.safetensors }
- kind: Model
  name: pixel-art
  spec:
    profiles: *profiles
    scale: { idle: 30m }
    weights:
      - *base
      - url: https://models.example.com/pixel-art.safetensors
        sha256: "1111111111111111111111111111111111111111111111111111111111111111"
        to: loras/pixel-art.safetensors
    comfyui:
      environment: studio
      workflow:
        "1": { class_type: CheckpointLoaderSimple, inputs: { ckpt_name: base.safetensors } }
        "2":
          class_type: LoraLoader
          inputs:
            { model: ["1", 0], clip: ["1", 1], lora_name: pixel-art.safetensors, strength_model: 1, strength_clip: 1 }
        "3": { class_type: CLIPTextEncode, inputs: { clip: ["2", 1], text: "pixel art, {{prompt}}" } }
        "4": { class_type: CLIPTextEncode, inputs: { clip: ["2", 1], text: "photo, blurry" } }
        "5": { class_type: EmptyLatentImage, inputs: { width: 1024, height: 1024, batch_size: 1 } }
        "6":
          class_type: KSampler
          inputs:
            model: ["2", 0]
            positive: ["3", 0]
            negative: ["4", 0]
            latent_image: ["5", 0]
            seed: 0
            steps: 25
            cfg: 6
            sampler_name: euler
            scheduler: normal
            denoise: 1
        "7": { class_type: VAEDecode, inputs: { samples: ["6", 0], vae: ["1", 2] } }
        "8": { class_type: SaveImage, inputs: { images: ["7", 0], filename_prefix: pixel } }
