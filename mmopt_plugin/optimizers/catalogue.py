"""Every optimizer. The package's exports, the registries, the tools and the tests all read this list."""

from mmopt_plugin.optimizers.adamw import AdamW, AdamW8bit
from mmopt_plugin.optimizers.cadamw import CAdamW
from mmopt_plugin.optimizers.came import CAME, CAME8BitWrapper, CAMEWrapper, CautiousCAME
from mmopt_plugin.optimizers.dowg import DoWG, DoWG8bit
from mmopt_plugin.optimizers.lars import LARS, LARS8bit, LARS32bit, PytorchLARS
from mmopt_plugin.optimizers.lion import Lion, Lion8bit
from mmopt_plugin.optimizers.muon import CautiousMuon

__all__ = [  # noqa: RUF022 (by algorithm, as the tools print them)
    "CAMEWrapper",
    "CAME8BitWrapper",
    "CAME",
    "CautiousCAME",
    "CautiousMuon",
    "AdamW",
    "AdamW8bit",
    "Lion",
    "Lion8bit",
    "CAdamW",
    "DoWG",
    "DoWG8bit",
    "LARS",
    "LARS8bit",
    "LARS32bit",
    "PytorchLARS",
]

# In the registries these names are torch's and bitsandbytes', so ours answer only to "mmopt_plugin.NAME".
SCOPED_ONLY = ("AdamW", "AdamW8bit")
ALIASES = {"AdamW8bitWrapper": AdamW8bit}  # Sana's name
