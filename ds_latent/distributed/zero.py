"""The one class that wraps DeepSpeed."""

import io
import logging
import math
import warnings
from collections.abc import Callable, Mapping
from contextlib import nullcontext, redirect_stdout
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ds_latent.common.errors import SharedError, first_line
from ds_latent.config.schema import Config, Precision
from ds_latent.distributed.lr_factor import scale_steps
from ds_latent.distributed.memory import most_gathered, size_of
from ds_latent.distributed.shards import TAG, Piece, Shards, write_piece_map
from ds_latent.distributed.unsharded import UnshardedStep
from ds_latent.distributed.world import World
from ds_latent.distributed.zero_config import MOST_LIVE, zero_config
from ds_latent.model.decoding import AnyRank
from ds_latent.model.kernels.linear import pooled_gradients

T = TypeVar("T")

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
_ALIGNED = 8
_NO_MODULE = -1


def has_fast_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_amx_tile_supported() or torch.cpu._is_avx512_bf16_supported()


class _Parts(nn.ModuleDict):
    """DeepSpeed must see one forward call around everything that a backward pass covers."""

    def forward(self, compute: Callable[[], T]) -> T:
        return compute()


class Engine:
    """Takes over `parts` in place. Rank 0's weights count; the other ranks' may be blank.

    Every rank must call every method in the same order, and its `compute` functions must call
    the same modules in the same order.
    """

    def __init__(
        self,
        parts: Mapping[str, nn.Module],
        world: World,
        config: Config,
        precision: Precision,
        trainable: bool = True,
    ) -> None:
        deepspeed = _import_deepspeed()
        self._world, self._gather = world, config.engine.gather_for_decoding
        self.module = _Parts(parts)
        if not trainable:
            self.module.requires_grad_(False)
        gathered = most_gathered(world.memory, DTYPES[precision])
        settings = zero_config(config, precision, trainable, world.size, gathered)
        self.stage: int = settings["zero_optimization"]["stage"]
        # Pooling keeps whole weights and activations, which these two exist to drop.
        self._pools_gradients = self.stage < 3 and not config.engine.gradient_checkpointing
        for weight in self.module.parameters():
            # A weight mapped from a file may lie unaligned, which changes how a BLAS rounds.
            weight.data = weight.data.to(DTYPES[precision], copy=weight.data_ptr() % 64 != 0)
        for buffer in self.module.buffers():
            buffer.data = buffer.data.to(world.device)
            world.broadcast(buffer)
        self._weights = _trained(self.module)
        self._kept_whole: list[Any] = []
        every, limit = [*self.module.parameters()], settings["zero_optimization"][MOST_LIVE]
        if self.stage == 3 and sum(map(size_of, every)) <= float(limit):
            self._kept_whole = every
        self._adam, self._unsharded = None, None
        if trainable:
            self._adam = torch.optim.AdamW(
                self._weights.values(), 0.0, weight_decay=config.train.weight_decay, fused=True
            )
        try:
            if self.stage == 3:
                # Partitions a weight at a time, so that no device ever holds the whole model.
                deepspeed.zero.Init(module=self.module, config_dict_or_path=settings)
            # Its memory reports bypass its logger.
            with redirect_stdout(io.StringIO()):
                self._engine, *_ = deepspeed.initialize(
                    model=self.module, optimizer=self._adam, config=settings
                )
        except (AssertionError, ValueError) as error:
            if not config.engine.deepspeed:
                raise
            reason = " ".join(str(error).split()[:30]) or first_line(error)
            raise SharedError(f"DeepSpeed refuses {config.engine.deepspeed}: {reason}") from None
        if self.stage == 0 and world.size == 1:
            self._engine.enable_backward_allreduce = False
        if self._adam:
            # In bf16 at stage 0, DeepSpeed has already taken a step with zero gradients.
            self.reset_optimizer()
            if self.stage == 0:
                weights, most = [*self._weights.values()], config.train.max_grad_norm
                self._unsharded = UnshardedStep(weights, self._adam, most)
                self._engine.optimizer.step = self._unsharded

    def backward(self, compute_loss: Callable[[], Tensor]) -> None:
        """Add one micro-batch's gradient. The losses of all ranks are summed, not averaged."""
        for weight in self._kept_whole:
            # Otherwise each pass of a latent loop gathers it anew. DeepSpeed releases no weight
            # that a module is using, and forgets all users at the next step.
            weight.ds_active_sub_modules.add(_NO_MODULE)
        with pooled_gradients() if self._pools_gradients else nullcontext():
            loss = self._engine(compute_loss)
        self._engine.backward(loss * self._world.size)

    def step(self, lr: float) -> float | None:
        """Update the weights and return the gradient's norm; None if it was not finite."""
        assert self._adam
        for group in self._adam.param_groups:
            group["lr"] = lr
        if self.stage == 0:
            # As on flat ZeRO partitions, a weight that nothing used has a zero gradient.
            for weight in self._weights.values():
                weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
        self._engine.step()
        norm = (
            self._unsharded.norm if self._unsharded else float(self._engine.get_global_grad_norm())
        )
        return norm if self._engine.was_step_applied() and math.isfinite(norm) else None

    def scale_lr(self, applies: Callable[[str], bool], factor: float) -> None:
        """From now on, the weights with such names learn at `factor` times the rate."""
        assert self._adam
        pieces = [piece for piece in self._pieces() if applies(piece.weight)]

        def slices() -> list[Tensor]:
            masters = self._masters()
            return [masters[p.tensor].data.view(-1).narrow(0, p.offset, p.length) for p in pieces]

        scale_steps(self._adam, slices, factor)

    def reset_optimizer(self) -> None:
        assert self._adam
        for state in self._adam.state.values():
            for tensor in state.values():
                tensor.zero_()

    @torch.no_grad()
    def infer(self, compute: Callable[[AnyRank], T]) -> T:
        """Run without gradients. `compute` is told whether ranks must keep in step."""
        results: list[T] = []

        def run(any_rank: AnyRank) -> None:
            # Kept from DeepSpeed, which would search the result for tensors.
            self._engine(lambda: results.append(compute(any_rank)))

        if self.stage == 3 and self._gather:
            with _import_deepspeed().runtime.zero.unwrap_model_for_generation(self._engine):
                run(bool)
        else:
            run(self._world.any if self.stage == 3 else bool)
        return results[0]

    def save(self, folder: Path) -> None:
        """Write DeepSpeed's own checkpoint, and a map of which rank's file holds what."""
        self._engine.save_checkpoint(str(folder), TAG, exclude_frozen_parameters=True)
        pieces = self._world.gather(self._pieces())
        shapes = {name: getattr(w, "ds_shape", w.shape) for name, w in self._weights.items()}
        if self._world.is_first:
            write_piece_map(folder, self.stage, shapes, pieces)

    @torch.no_grad()
    def restore_optimizer(self, shards: Shards) -> None:
        """Take this rank's share of the master weights and moments, whatever layout saved them."""
        assert self._adam
        masters = self._masters()
        for master in masters:
            self._adam.state[master] = {
                "step": torch.tensor(shards.adam_steps, device=master.device),
                "exp_avg": torch.zeros_like(master),
                "exp_avg_sq": torch.zeros_like(master),
            }
        for piece in self._pieces():
            master = masters[piece.tensor]
            state = self._adam.state[master]
            shards.fill(piece, master, state["exp_avg"], state["exp_avg_sq"])

    def optimizer_digest(self) -> list[float]:
        """The extremes of this rank's master weights and moments, to compare two engines by."""
        assert self._adam
        digest = []
        for master in self._masters():
            state = self._adam.state.get(master, {})
            # AdamW makes its moments, as zeros, at its first update.
            moments = (state.get(name, master.new_zeros(1)) for name in ("exp_avg", "exp_avg_sq"))
            digest += [float(end) for t in (master, *moments) for end in t.detach().aminmax()]
        return digest

    def close(self) -> None:
        self._engine.destroy()

    def _masters(self) -> list[Tensor]:
        """The fp32 tensors that AdamW updates on this rank."""
        if self.stage == 3:
            return self._engine.optimizer.fp32_partitioned_groups_flat
        assert self._adam
        return self._adam.param_groups[0]["params"]

    def _pieces(self) -> list[Piece]:
        weights = self._weights
        if self.stage == 0:
            return [Piece(name, 0, w.numel(), i, 0) for i, (name, w) in enumerate(weights.items())]
        names, pieces = {weight: name for name, weight in weights.items()}, []
        optimizer, rank = self._engine.optimizer, self._world.rank
        if self.stage == 3:
            # Each weight is cut into equal shares, one for each rank.
            for index, group in enumerate(optimizer.fp16_groups):
                offset = 0
                for weight in group:
                    share = weight.partition_numel()
                    length = min(share, weight.ds_numel - rank * share)
                    pieces.append(Piece(names[weight], rank * share, length, index, offset))
                    offset += share
        else:
            # The weights lie end to end, and each rank has one stretch. DeepSpeed's own
            # `_hp_mapping` says where, but wrongly under round_robin_gradients.
            share = int(optimizer.partition_size[0])
            placed = optimizer.round_robin_bit16_groups[0], optimizer.round_robin_bit16_offsets[0]
            for weight, at in zip(*placed, strict=True):
                low, high = max(at, rank * share), min(at + weight.numel(), (rank + 1) * share)
                pieces.append(Piece(names[weight], low - at, high - low, 0, low - rank * share))
        return [piece for piece in pieces if piece.length > 0]


def _trained(module: nn.Module) -> dict[str, Any]:
    """The weights that are trained, in the optimizer's order.

    ZeRO lays them end to end. Odd sizes come last, so that the others start on 16 bytes, which a
    GPU's fast products need.
    """
    trained = ((name, w) for name, w in module.named_parameters() if w.requires_grad)
    return dict(sorted(trained, key=lambda pair: size_of(pair[1]) % _ALIGNED != 0))


def _import_deepspeed() -> Any:
    """Late, because the import picks its accelerator by what World has put in the environment."""
    import deepspeed

    deepspeed.utils.logger.setLevel(logging.ERROR)
    # DeepSpeed's calls to torch are not for our users to update.
    warnings.filterwarnings("ignore", category=FutureWarning, module=r"torch\.distributed")
    # Otherwise every start on a CPU compiles a shared-memory extension. Reading the attribute would
    # run a compiler for each of DeepSpeed's ops.
    vars(deepspeed.ops).setdefault("__compatible_ops__", {})["deepspeed_shm_comm"] = False
    if not deepspeed.comm.is_initialized():
        deepspeed.init_distributed(torch.distributed.get_backend(), auto_mpi_discovery=False)
    return deepspeed
