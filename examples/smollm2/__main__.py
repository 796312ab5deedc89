"""Loads the model, fits the step into memory, trains, and generates before and after."""

import zlib

from flax import nnx

import jmp_scale as jms

from . import checkpoint, data, options, train
from .generate import generate
from .model import Size, SmolLM2, add_lora, load, merge_lora, save

SMALL = Size(layers=2, vocabulary=2048)
LORA_RANK = 16
SAVE_EVERY = 100
NEW_TOKENS = 24


def main(argv: list[str] | None = None) -> tuple[SmolLM2, jms.flax.Optimizer]:
    args = options.parse(argv)
    size = SMALL if args.small else Size()

    tokenizer = data.load_tokenizer(size.vocabulary)
    if args.text is None:
        examples = data.from_chats(tokenizer, data.CHATS)
        prompt = data.chat_prompt(args.prompt or data.QUESTION)
    else:
        with options.blame("--text"):
            examples = data.from_text(tokenizer, args.text, args.length)
        prompt = args.prompt or tokenizer.decode(examples.tokens[0, :8], skip_special_tokens=False)
    first_batch = data.batch_at(examples, 0, args.batch_size)

    model = train.quantized(size, args.quantize) if args.quantize else load(size)
    if args.lora:
        add_lora(model, LORA_RANK, nnx.Rngs(0))
        optimizer = train.lora_optimizer(model, args.learning_rate)
    else:
        optimizer = train.full_optimizer(model, args.learning_rate)

    # A checkpoint continues exactly only under the settings that it was saved with.
    names = "lora", "quantize", "small", "batch_size", "learning_rate", "calibrate", "tolerance"
    settings = {name: getattr(args, name) for name in names}
    settings["data_checksum"] = zlib.crc32(examples.tokens, examples.tokens.shape[1])
    overrides = None
    if args.checkpoint:
        with options.blame("--checkpoint"):
            overrides = checkpoint.restore(args.checkpoint, model, optimizer, settings)
    if args.calibrate and overrides is None:
        overrides = train.calibrate(model, optimizer, first_batch, args.calibrate, args.tolerance)
    step = train.make_step(args.calibrate or "mixed", overrides)

    limits = {"target": args.target, "memory": args.memory}
    step = jms.fit(step, model, optimizer, first_batch, donate_argnums=(0, 1), **limits)
    print(step, step.estimate, sep="\n\n", end="\n\n")

    def show_sample() -> None:
        text = tokenizer.decode(generate(model, tokenizer.encode(prompt).ids, NEW_TOKENS))
        print(f"After {optimizer.step[...]} steps: {text!r}")

    print(f"Prompt: {prompt!r}")
    show_sample()
    steps = range(int(optimizer.step[...]) + 1, args.steps + 1)
    for number in steps:
        loss = step(model, optimizer, data.batch_at(examples, number, args.batch_size))
        print(f"Step {number}: loss {loss:.4f}", flush=True)
        jms.check(optimizer)  # Raises if every step is being skipped.
        if args.checkpoint and (number % SAVE_EVERY == 0 or number == args.steps):
            checkpoint.save(args.checkpoint, model, optimizer, settings, overrides or {})
    if steps:
        show_sample()
    if args.merge:
        merged = jms.dequantize(model)
        merge_lora(merged)
        save(merged, args.merge)
    return model, optimizer


if __name__ == "__main__":
    main()
