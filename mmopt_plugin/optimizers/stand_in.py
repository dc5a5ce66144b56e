"""For classes that have the name of torch's or bitsandbytes', and so are given those classes' arguments."""

from __future__ import annotations

from typing import Any, ClassVar

from torch import Tensor
from torch.optim.optimizer import ParamsT

from mmopt_plugin import log
from mmopt_plugin.engine.algorithm import Group
from mmopt_plugin.optimizers.base import FusedOptimizer
from mmopt_plugin.state.foreign import plain_number
from mmopt_plugin.values import validation

_FIXED = {
    "capturable": (False, "a step cannot be captured in a CUDA graph"),
    "differentiable": (False, "autograd cannot see through the kernels"),
    "args": (None, "pass each setting by its name"),
    "percentile_clipping": (100, "clip the gradients before the step instead"),
    "block_wise": (True, "8-bit state is always kept in blocks"),
    "is_paged": (False, "the state stays on the weight's device"),
}
ONLY_8_BITS = validation.only(8, "to keep a group's state in 32 bits, give it a larger min_8bit_size")


class StandIn(FusedOptimizer):
    """Checks the arguments that can have only one value here, and keeps them out of the groups."""

    _check_bits: ClassVar[validation.Check]

    def __init__(self, params: ParamsT, defaults: dict[str, Any]) -> None:
        super().__init__(params, self._respell(defaults))

    def _respell(self, settings: Group) -> dict[str, Any]:
        respelt = dict(settings)
        if "optim_bits" in respelt:
            type(self)._check_bits("optim_bits", respelt.pop("optim_bits"))
        for name in respelt.keys() & _FIXED.keys():
            validation.only(*_FIXED[name])(name, respelt.pop(name))
        foreach, fused = respelt.pop("foreach", None), respelt.pop("fused", None)
        if (foreach is not None or fused is False) and not fused:
            log.logger.info(
                f"{type(self).__name__}: foreach and fused choose among torch's implementations. Ours "
                "takes its fused kernels, or plain torch with backend='reference'."
            )
        return respelt

    def _checked(self, settings: Group) -> dict[str, Any]:
        """Check the settings, and accept tensors for the betas.

        torch allows tensors for the betas. They stay tensors, since a schedule may fill them in place.
        """
        betas = settings.get("betas")
        if not isinstance(betas, (list, tuple)) or not any(isinstance(beta, Tensor) for beta in betas):
            return super()._checked(settings)
        return {**super()._checked({**settings, "betas": tuple(map(plain_number, betas))}), "betas": betas}
