"""Training on several processes. The rest of mezzo asks each strategy in turn, and names none."""

from mezzo._parallel.ddp import Ddp
from mezzo._parallel.fsdp import Fsdp
from mezzo._parallel.strategy import Strategy
from mezzo._parallel.zero import Zero

STRATEGIES: tuple[Strategy, ...] = (Ddp(), Fsdp(), Zero())
