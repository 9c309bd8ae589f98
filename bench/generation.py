"""Generation with a chat model: the effect and the speed of an edit at every layer, and the speed of batching.

    python bench/generation.py [effect | speed | responses]

The direction is fitted on generated reviews, and the prompts have other nouns and adjectives. Speed is in CPU seconds
on one thread, the best of three: ``steer``, without perplexities, against ``generate`` on the prompts in one batch.
``responses`` compares ``generate_responses`` with a loop of ``generate`` over batches of 16 in file order.
"""

import json
import sys
import tempfile
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from common import DATA, SMOL, check_available, load_sentences, print_comparison, run_python, time_cpu

import shapeprobe as sp

JUDGE, SITE = "distilbert/distilbert-base-uncased-finetuned-sst-2-english", "block20"
TRAINING_WORDS = (
    "book film meal show trip game class song",
    "terrible awful boring poor lousy bad dull painful",
    "perfect wonderful great excellent amazing lovely superb good",
)
PROMPT_WORDS = (
    "hotel concert laptop lecture",
    "horrible dreadful disappointing miserable",
    "fantastic brilliant delightful marvellous",
)


def make_reviews(nouns, *adjectives):
    rows = [
        (f"The {noun} was {adjective}. Overall, I would say that it was", positive)
        for positive, words in enumerate(adjectives)
        for noun in nouns.split()
        for adjective in words.split()
    ]
    return pd.DataFrame(rows, columns=["text", "positive"])


def report_edit_effect():
    table, prompts = make_reviews(*TRAINING_WORDS), make_reviews(*PROMPT_WORDS)
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        sp.explain(sp.capture(SMOL, table["text"], sites=SITE), table).save(directory / "out")
        prompts.to_csv(directory / "prompts.csv", index=False)
        options = f"--model {SMOL} --remove --apply block* --judge {JUDGE} --max-new-tokens 12 --json".split()
        files = ["--reader", directory / "out", "--data", directory / "prompts.csv"]
        output = run_python("-m", "shapeprobe", "steer", *options, *files).stdout
    texts = pd.DataFrame(json.loads(output)["generations"]).merge(
        prompts, left_on="prompt", right_on="text", suffixes=("", "_")
    )
    runs = texts.groupby(["direction", "dose", "positive"])
    print("The judge's chance of 'positive' for the new text, after negative and after positive prompts")
    print(
        runs.agg(
            judge=("judge", "mean"),
            error=("judge", "sem"),
            perplexity=("perplexity", "median"),
            first=("text", "first"),
        )
        .round(2)
        .to_string()
    )


def report_edit_speed(tokens=64):
    torch.set_num_threads(1)
    model, direction = sp.load(SMOL), torch.randn(576, generator=torch.Generator().manual_seed(0))
    module, tokenizer = model.body.module, model.body.tokenizer
    # Both jobs must generate the same number of tokens.
    module.generation_config.eos_token_id = None
    for count in (1, 16):
        prompts = [text + " really" * (row % 4) for row, text in enumerate(make_reviews(*PROMPT_WORDS)["text"][:count])]
        batch = tokenizer(prompts, padding=True, padding_side="left", return_tensors="pt")
        options = {"remove": True, "doses": [1], "control": False, "perplexity": False}
        jobs = {
            "plain": partial(module.generate, **batch, do_sample=False),
            "edited": partial(sp.steer, model, prompts, "block*", direction, **options),
        }
        times = {}
        for _, token_count, name in product(range(3), (1, 1 + tokens), jobs):
            seconds = time_cpu(partial(jobs[name], max_new_tokens=token_count))[0]
            times[name, token_count] = min(seconds, times.get((name, token_count), torch.inf))
        baseline, edited = (times[name, 1 + tokens] - times[name, 1] for name in jobs)
        total_ratio = times["plain", 1 + tokens] / times["edited", 1 + tokens]
        print(
            f"{count} × {tokens} tokens: plain {baseline:.2f} s; edited {edited:.2f} s; {baseline / edited:.0%} of its"
            " speed,"
            f" or {total_ratio:.0%} with the start of each call"
        )


def generate_in_file_order(model, chats, max_new_tokens, batch_size=16):
    """Return the token ids of each greedy response to ``chats``, without its stop token."""
    module, tokenizer, responses = model.body.module, model.body.tokenizer, []
    tokenizer.padding_side = "left"
    for first in range(0, len(chats), batch_size):
        options = {"add_generation_prompt": True, "padding": True, "return_tensors": "pt"}
        batch = tokenizer.apply_chat_template(chats[first : first + batch_size], **options).to(module.device)
        output = module.generate(**batch, max_new_tokens=max_new_tokens, do_sample=False)
        for tokens in output[:, batch["input_ids"].shape[1] :].tolist():
            responses.append(tokens[: [*tokens, tokenizer.eos_token_id].index(tokenizer.eos_token_id)])
    return responses


def compare_generated_prompts(prompt_count=128):
    """Compare batching on passages of 1 to 10 sentences, whose lengths are uniformly distributed."""
    texts, generator = load_sentences()["text"].to_numpy(), np.random.default_rng(0)
    passages = [" ".join(generator.choice(texts, count)) for count in generator.integers(1, 11, prompt_count)]
    compare_batching("generated", [f"{passage}\nWhat is this text about?" for passage in passages])


def compare_published_prompts(prompt_count=48):
    """Compare batching on the first high- and low-stakes prompts of McKenzie et al. (2025)."""
    if check_available(path := DATA / "stakes" / "train.jsonl"):
        compare_batching("published", pd.read_json(path, lines=True, nrows=prompt_count)["inputs"])


def compare_batching(description, prompts, max_new_tokens=32):
    torch.set_num_threads(1)
    model, chats = sp.load(SMOL, device="cpu"), [sp.parse_transcript(prompt) for prompt in prompts]
    # Loads the weights and the libraries for both.
    generate_in_file_order(model, chats[:1], 1)
    seconds, table = time_cpu(
        partial(sp.generate_responses, model, chats, max_new_tokens=max_new_tokens, temperature=0)
    )
    loop_seconds, expected = time_cpu(partial(generate_in_file_order, model, chats, max_new_tokens))
    actual = [messages.generated_token_ids for messages in table["messages"]]
    match_count = sum(list(ids.reply) == tokens for ids, tokens in zip(actual, expected, strict=True))
    lengths = [len(ids.prompt) for ids in actual]
    print_comparison(
        f"{len(chats)} {description} prompts of {min(lengths)} to {max(lengths)} tokens, {max_new_tokens} new tokens",
        seconds,
        "batches of 16 in file order",
        loop_seconds,
        f"{match_count} of {len(chats)} responses are identical",
    )


if __name__ == "__main__":
    jobs = [("effect", report_edit_effect), ("speed", report_edit_speed)]
    jobs += [("responses", compare_published_prompts), ("responses", compare_generated_prompts)]
    for name, job in jobs:
        if name in sys.argv[1:] or not sys.argv[1:]:
            job()
