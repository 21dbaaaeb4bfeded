"""The peers of an SFT step: the procedures written plainly, and transformers' Trainer for `cot`.

Batches are padded and every pass makes logits at all its positions, as the published methods' code
does. Like ours, they train all weights in fp32 by fused AdamW, with clipping and no dropout.
"""

import tempfile
from itertools import pairwise
from statistics import median

import torch
import transformers
from plain_step import now, positions
from torch import Tensor, nn
from transformers.utils import ModelOutput

from ds_latent.data.outputs import answered, text_after_thoughts, worked
from ds_latent.data.problems import Problem
from speed.workload import DEVICE, command_line, problems_of, report, seconds_of

IGNORED, LR = -100, 1e-4
LOOPED, PARALLEL, ITERATIONS = 6, 24, 3
PLACES, PER_THOUGHT, MOST_THOUGHTS = 4, 2, 10


class PlainSft(nn.Module):
    def __init__(self, name: str, problems: list[Problem]) -> None:
        super().__init__()
        self.lm = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        self.embed, self.eos = self.lm.get_input_embeddings(), self.tokenizer.eos_token_id
        self.problems, width = problems, self.embed.embedding_dim
        self.projection = nn.Sequential(
            nn.Linear(width, width), nn.GELU(), nn.Linear(width, width), nn.LayerNorm(width)
        )
        self.shifts, self.writer = (
            nn.Linear(width, PLACES * width),
            nn.Linear(PLACES * width, width),
        )
        self.stop = nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Linear(width, 2))
        # An EOS stands for each of the markers around the thoughts.
        self.questions = [[*self.encode(p.question + "\n"), self.eos] for p in problems]
        self.answers = [self.text(answered(problem)) for problem in problems]
        self.to(DEVICE).eval()

    def encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False)

    def text(self, text: str) -> list[int]:
        return [self.eos, *self.encode(text), self.eos]

    def padded(self, rows: list, value: int = 0, side: str = "right") -> Tensor:
        tensors = [torch.as_tensor(row, dtype=torch.long) for row in rows]
        return nn.utils.rnn.pad_sequence(tensors, True, value, side).to(DEVICE)

    def mask(self, rows: list, side: str = "right") -> Tensor:
        return self.padded([[1] * len(row) for row in rows], 0, side)

    def call(
        self, inputs: Tensor, mask: Tensor, cache: object = None, **options: bool
    ) -> ModelOutput:
        places = positions(mask)[:, -inputs.shape[1] :]
        return self.lm(
            inputs_embeds=inputs,
            attention_mask=mask,
            position_ids=places,
            past_key_values=cache,
            output_hidden_states=True,
            **options,
        )

    def cross_entropy(self, logits: Tensor, prefixes: list[int], texts: list[list[int]]) -> Tensor:
        """Of each text but its first token, after so many positions."""
        rows = [[IGNORED] * n + text[1:] for n, text in zip(prefixes, texts, strict=True)]
        labels = self.padded(rows, IGNORED)
        labels = nn.functional.pad(labels, (0, logits.shape[1] - labels.shape[1]), value=IGNORED)
        return nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())

    def read_questions(self) -> tuple[ModelOutput, Tensor]:
        mask = self.mask(self.questions, "left")
        return self.call(self.embed(self.padded(self.questions, 0, "left")), mask), mask

    def student(self, out: ModelOutput, mask: Tensor) -> tuple[Tensor, ModelOutput]:
        mask = torch.cat([mask, self.mask(self.answers)], 1)
        out = self.call(self.embed(self.padded(self.answers)), mask, out.past_key_values)
        return self.cross_entropy(out.logits, [0] * len(mask), self.answers), out

    def think(self, head: nn.Module) -> tuple[ModelOutput, Tensor]:
        out, mask = self.read_questions()
        for _ in range(LOOPED):
            mask = nn.functional.pad(mask, (0, 1), value=1)
            out = self.call(head(out.hidden_states[-1][:, -1:]), mask, out.past_key_values)
        return out, mask

    def distil(self, loss: Tensor, student: ModelOutput) -> Tensor:
        steps = (text_after_thoughts(p.steps[:-1], p.answer) for p in self.problems)
        texts = [self.text(text) for text in steps]
        rows = [question + text for question, text in zip(self.questions, texts, strict=True)]
        teacher = self.call(self.embed(self.padded(rows)), self.mask(rows), use_cache=False)
        loss = loss + self.cross_entropy(teacher.logits, list(map(len, self.questions)), texts)
        marks = [len(row) - len(answer) + 1 for row, answer in zip(rows, self.answers, strict=True)]
        for own, other in zip(student.hidden_states, teacher.hidden_states, strict=True):
            target = other[range(len(rows)), marks].detach()
            distance = nn.functional.smooth_l1_loss(own[:, 1], target) / target.std()
            loss = loss + distance / len(student.hidden_states)
        return loss

    def coconut(self) -> Tensor:
        return self.student(*self.think(nn.Identity()))[0]

    def codi(self) -> Tensor:
        return self.distil(*self.student(*self.think(self.projection)))

    def pccot(self) -> Tensor:
        out, mask = self.read_questions()
        first, mask = out.hidden_states[-1][:, -1:], nn.functional.pad(mask, (0, PARALLEL), value=1)
        latents = self.embed.weight[self.eos].expand(len(mask), PARALLEL, -1)
        for _ in range(ITERATIONS):
            out = self.call(latents, mask, out.past_key_values)
            latents = torch.cat([first, out.hidden_states[-1][:, :-1]], 1)
            out.past_key_values.crop(-PARALLEL)
        return self.distil(*self.student(self.call(latents, mask, out.past_key_values), mask))

    def packed_tokens(self) -> Tensor:
        """Feed each step's tokens, packed; then the answer behind another question and these."""
        room, gold = PLACES * PER_THOUGHT, []
        for problem in self.problems:
            steps = [(self.encode(step) + [self.eos] * room)[:room] for step in problem.steps]
            gold.append(torch.tensor(steps[:MOST_THOUGHTS]).long().view(-1, PLACES))
        tokens, counts = torch.cat(gold).to(DEVICE), list(map(len, gold))
        codes = self.writer(self.embed(tokens).flatten(1))

        def one_pass(questions: list[list[int]], texts: list[list[int]]) -> ModelOutput:
            rows = [q + [IGNORED] * n + t for q, n, t in zip(questions, counts, texts, strict=True)]
            ids = self.padded(rows)
            inputs = self.embed(ids.clamp(min=0)).masked_scatter((ids == IGNORED)[..., None], codes)
            return self.call(inputs, self.mask(rows), use_cache=False)

        hidden = one_pass(self.questions, [[self.eos]] * len(counts)).hidden_states[-1]
        spans = zip(hidden, map(len, self.questions), counts, strict=True)
        sources = torch.cat([row[start - 1 : start - 1 + count] for row, start, count in spans])
        readers = sources[:, None] + self.shifts(sources).unflatten(1, (PLACES, -1))
        logits = self.lm.get_output_embeddings()(readers).flatten(0, 1)
        loss = nn.functional.cross_entropy(logits, tokens.flatten())
        loss = loss - self.stop(codes[::PER_THOUGHT]).log_softmax(-1)[:, 0].mean()
        hosts = self.questions[1:] + self.questions[:1]
        prefixes = [len(host) + count for host, count in zip(hosts, counts, strict=True)]
        return loss + self.cross_entropy(
            one_pass(hosts, self.answers).logits, prefixes, self.answers
        )


def time_plain(peer: PlainSft, method: str, repeat: int) -> tuple[float, list[float]]:
    optimizer, losses = torch.optim.AdamW(peer.parameters(), LR, fused=True), []

    def step() -> None:
        loss = getattr(peer, method.replace("-", "_"))()
        loss.backward()
        nn.utils.clip_grad_norm_(peer.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())

    return seconds_of(step, repeat), losses


def time_trainer(peer: PlainSft, repeat: int) -> tuple[float, list[float]]:
    rows, ends = [], []
    for question, problem in zip(peer.questions, peer.problems, strict=True):
        marker, *text = peer.text(worked(problem))
        labels = [IGNORED] * (len(question) + 1) + text
        rows.append({"input_ids": [*question, marker, *text], "labels": labels})
    for module in peer.lm.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_: object, **__: object) -> None:
            ends.append(now())

    peer.tokenizer.pad_token = peer.tokenizer.eos_token
    with tempfile.TemporaryDirectory() as scratch:
        arguments = transformers.TrainingArguments(
            scratch,
            per_device_train_batch_size=len(rows),
            max_steps=1 + repeat,
            learning_rate=LR,
            optim="adamw_torch_fused",
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        collator = transformers.DataCollatorForSeq2Seq(peer.tokenizer)
        trainer = transformers.Trainer(peer.lm, arguments, collator, rows, callbacks=[Clock()])
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    losses = [line["loss"] for line in trainer.state.log_history if "loss" in line]
    return median(end - start for start, end in pairwise(ends)), losses


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("--method", required=True)
    args = parser.parse_args()
    peer = PlainSft(args.model, problems_of(args))
    if args.method == "cot":
        seconds, losses = time_trainer(peer, args.repeat)
    else:
        seconds, losses = time_plain(peer, args.method, args.repeat)
    report(seconds=seconds, losses=losses, device=DEVICE)


if __name__ == "__main__":
    main()
