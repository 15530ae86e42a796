"""The FLOPs that gputui counts in a step, beside torch's FlopCounterMode. It needs torchvision and peft.

python benchmarks/flops.py

torch's counter gets the same model uncompiled, with no checkpointing and with attention as plain products,
since it would count all that those compute a second time.
"""

import json
import subprocess
import sys

from common import gputui, scratch_home

MODELS = ("gpt2_compiled", "resnet50", "resnet50_head", "llama_lora")


def make_step(name: str, *, plain: bool):
    import torch
    import transformers

    attention = {"attn_implementation": "eager" if plain else "sdpa"}
    if name.startswith("resnet50"):
        from torchvision.models import resnet50

        model = resnet50().cuda().requires_grad_(name == "resnet50")
        model.fc.requires_grad_(True)
        images = torch.randn(128, 3, 224, 224, device="cuda")
    elif name == "gpt2_compiled":
        model = transformers.AutoModelForCausalLM.from_config(transformers.GPT2Config(), **attention).cuda()
        model = model if plain else torch.compile(model, backend="aot_eager")
    else:
        import peft

        config = transformers.LlamaConfig(hidden_size=512, intermediate_size=2048, num_hidden_layers=8)
        model = transformers.AutoModelForCausalLM.from_config(config, **attention).cuda()
        if not plain:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        model.enable_input_require_grads()
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear"))
    ids = torch.randint(30_000, (8, 1024), device="cuda")
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], 1e-5)

    def step() -> None:
        with torch.autocast("cuda", torch.bfloat16):
            is_for_images = name.startswith("resnet50")
            loss = (
                model(images).square().mean()
                if is_for_images
                else model(ids, labels=ids, use_cache=False).loss
            )
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def main() -> None:
    if sys.argv[1:2] == ["train"]:
        step = make_step(sys.argv[2], plain=False)
        for _ in range(12):
            step()
    elif sys.argv[1:2] == ["count"]:
        from torch.utils.flop_counter import FlopCounterMode

        step = make_step(sys.argv[2], plain=True)
        with FlopCounterMode(display=False) as counter:
            step()
        print(counter.get_total_flops())
    else:
        print(f"{'TFLOPs':16}{'gputui':>8}{'torch':>8}")
        for name in MODELS:
            with scratch_home():
                verdict = json.loads(gputui("run", "--json", "--", sys.executable, __file__, "train", name))
            theirs = float(subprocess.check_output([sys.executable, __file__, "count", name]))
            print(f"{name:16}{(verdict['metrics']['flops_per_step'] or 0) / 1e12:8.3f}{theirs / 1e12:8.3f}")


if __name__ == "__main__":
    main()
