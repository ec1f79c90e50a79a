"""Fine-tunes a language model on a text file, and saves a model that opens without mezzo.

python examples/fine_tune.py distilbert/distilgpt2 book.txt tuned
"""

import argparse
import math
from pathlib import Path

import transformers

import mezzo.hf

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("model", help="a name on the Hugging Face hub, or a folder")
parser.add_argument("text", type=Path, help="a file in UTF-8")
parser.add_argument("output", help="the folder for the tuned model")
parser.add_argument("--dtype", default="bf16")
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--length", type=int, default=128, help="of a sample, in tokens")
parser.add_argument("--rate", type=float, default=5e-5)
args = parser.parse_args()

tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
tokens = tokenizer(args.text.read_text("utf-8-sig"), verbose=False)["input_ids"]
starts = range(0, len(tokens) - args.length + 1, args.length)
rows = [tokens[start : start + args.length] for start in starts]
if len(rows) < 10:
    parser.error(f"the text has only {len(rows)} samples, and needs 10; lower --length")
samples = [{"input_ids": row, "labels": row} for row in rows]
held_out = len(samples) // 10

trainer = transformers.Trainer(
    transformers.AutoModelForCausalLM.from_pretrained(args.model),
    transformers.TrainingArguments(
        args.output,
        max_steps=args.steps,
        learning_rate=args.rate,
        per_device_train_batch_size=4,
        dataloader_pin_memory=False,
        save_strategy="no",
    ),
    data_collator=transformers.default_data_collator,
    train_dataset=samples[held_out:],
    eval_dataset=samples[:held_out],
    processing_class=tokenizer,
)
mezzo.hf.enable(trainer, dtype=args.dtype)

before = trainer.evaluate()["eval_loss"]
trainer.train()
after = trainer.evaluate()["eval_loss"]
trainer.save_model()
print(f"held-out perplexity: {math.exp(before):.2f} before, {math.exp(after):.2f} after")
