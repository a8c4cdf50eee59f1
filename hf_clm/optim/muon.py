"""Muon for the matrices of the blocks and AdamW for the rest, as one optimizer."""

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import nn
from transformers import TrainingArguments

from hf_clm.model.anatomy import blocks


class MuonWithAdamW(torch.optim.Optimizer):
    """Muon's updates are scaled to the size of AdamW's, so one learning rate and schedule serve both."""

    def __init__(
        self, model: nn.Module, decayed: Collection[str], weight_decay: float, lr: float, **adamw: Any
    ) -> None:
        hidden = {p for block in blocks(model) for p in block.parameters() if p.ndim == 2}
        groups: dict[tuple[bool, bool], list] = {}
        for name, parameter in model.named_parameters():
            if parameter.requires_grad:
                groups.setdefault((parameter in hidden, name in decayed), []).append(parameter)
        self.parts: dict[bool, torch.optim.Optimizer] = {}
        for is_muon, kind, options in (
            (False, torch.optim.AdamW, adamw),
            (True, torch.optim.Muon, {"adjust_lr_fn": "match_rms_adamw"}),
        ):
            own = [
                {"params": parameters, "weight_decay": weight_decay * decays, "muon": is_muon}
                for (muon, decays), parameters in groups.items()
                if muon == is_muon
            ]
            if own:
                self.parts[is_muon] = kind(own, lr=lr, **options)  # type: ignore[arg-type]
        super().__init__([group for part in self.parts.values() for group in part.param_groups], {"lr": lr})

    def step(self, closure: Callable[[], float] | None = None) -> Any:
        loss = closure() if closure else None
        for is_muon, part in self.parts.items():
            # Loading a checkpoint replaces our groups and state, so the parts are pointed at them each time.
            part.param_groups, part.state = (
                [group for group in self.param_groups if group["muon"] == is_muon],
                self.state,
            )
            part.step()
        return loss


def from_arguments(model: nn.Module, args: TrainingArguments, *, decayed: Collection[str]) -> MuonWithAdamW:
    return MuonWithAdamW(
        model,
        decayed,
        weight_decay=args.weight_decay,
        lr=args.learning_rate,
        betas=(args.adam_beta1, args.adam_beta2),
        eps=args.adam_epsilon,
    )
